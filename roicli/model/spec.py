"""Everything about a model but its tensors. A weights file stores this as JSON."""

from dataclasses import dataclass, field
from typing import Any, Literal

from roicli.choices import POOL_MODES
from roicli.errors import UsageError, check_choice

POOLED_SIZE = 7
BACKGROUND_LAYER = "background"  # no part of the model: see training/background.py
FCS = ("fc6", "fc7")
RPN_LAYERS = ("rpn_conv", "rpn_score", "rpn_delta")
CLASS_LAYERS = ("cls_score", "cls_mean")  # the second only in a `FitHead`
# These have no ReLU, and are never quantised.
OUTPUT_LAYERS = ("rpn_score", "rpn_delta", *CLASS_LAYERS, "bbox_pred", "fit_score")


@dataclass(frozen=True)
class Preprocessing:
    """The network sees (pixel - mean) / std, with pixels in 0-255 and in `channel_order`."""

    channel_order: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    std: tuple[float, float, float] = (58.395, 57.12, 57.375)
    short_side: int = 600
    long_side_cap: int | None = 1000
    resize: str = "antialiased"
    ceil_pooling: bool = False
    side_multiple: int = 1


@dataclass(frozen=True)
class Pooling:
    """The default pooling `mode`, and all that the head has learnt to read."""

    mode: str = "pool"
    trained_modes: tuple[str, ...] = ("pool",)
    align_variant: str = "align"
    stretch_to_map: bool = False  # cells are input size / map size wide, not a stride

    def rule(self, mode: str | None = None) -> str:
        """What a mode means for these weights, as `ops/pooling.py` names it."""
        check_choice("pool", mode := mode or self.mode, POOL_MODES)
        return self.align_variant if mode == "align" else mode


@dataclass(frozen=True)
class BoxCoding:
    """The head's outputs times `delta_scales` are deltas.

    The other fields choose a classic family's rules from `converting/coders.py`.
    """

    delta_scales: tuple[float, ...] = (0.1, 0.1, 0.2, 0.2)
    inclusive: bool = False
    extra_width: float = 0.0
    whole_cells: bool = False


@dataclass(frozen=True)
class RpnSettings:
    """How the RPN chooses boxes. `anchors` are the top left cell's, in input pixels."""

    anchors: tuple[tuple[float, ...], ...]
    before_nms: int = 2000
    after_nms: int = 300
    nms: float = 0.7
    nms_extra_width: float = 0.0
    min_size: float = 4.0
    min_size_in_photo_pixels: bool = False


@dataclass(frozen=True)
class Spec:
    """A model's settings. One with no `classes` is a starting point for training."""

    classes: tuple[str, ...] = ()
    category_ids: tuple[int, ...] = ()
    preprocessing: Preprocessing = Preprocessing()
    pooling: Pooling = Pooling()
    coding: BoxCoding = BoxCoding()
    rpn: RpnSettings | None = None
    nms: float = 0.3
    refine: bool = False
    int8_error: float | None = None
    backbone: str = "vgg16"
    head: Literal["classic", "fit"] = "classic"
    history: tuple[dict[str, Any], ...] = field(default=(), compare=False)

    def require_trained(self) -> None:
        if not self.classes:
            raise UsageError("these weights are only a starting point: `roicli train` them first")
