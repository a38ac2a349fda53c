"""Everything about a model but its tensors. A weights file stores this as JSON."""

from dataclasses import dataclass, field
from typing import Any, Self

from roicli.errors import UsageError

STRIDE = 16
POOLED_SIZE = 7
BLOCKS = tuple(
    tuple(f"conv{block}_{layer}" for layer in range(1, count + 1))
    for block, count in enumerate((2, 2, 3, 3, 3), start=1)
)
CONVS = tuple(name for block in BLOCKS for name in block)
POOLED_CONVS = tuple(block[-1] for block in BLOCKS[:-1])  # a 2x2 max-pool follows each of these
FCS = ("fc6", "fc7")
RPN_LAYERS = ("rpn_conv", "rpn_score", "rpn_delta")
OUTPUT_LAYERS = ("rpn_score", "rpn_delta", "cls_score", "bbox_pred")  # no ReLU, never quantised


@dataclass(frozen=True)
class Preprocessing:
    """The network sees (pixel - mean) / std, with pixels in 0-255 and in `channel_order`."""

    channel_order: str = "rgb"
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    std: tuple[float, ...] = (58.395, 57.12, 57.375)
    short_side: int = 600
    long_side_cap: int | None = 1000
    resize: str = "antialiased"
    ceil_pooling: bool = False


@dataclass(frozen=True)
class Pooling:
    mode: str = "pool"
    trained_modes: tuple[str, ...] = ("pool",)
    align_variant: str = "align"
    stretch_to_map: bool = False  # cells are input size / map size wide, not STRIDE


@dataclass(frozen=True)
class BoxCoding:
    """The head's outputs times `delta_scales` are deltas.

    An `inclusive` model's x2 and y2 name the last pixel inside, and it takes a box's width to be
    x2 - x1 + `extra_width`. A `whole_cells` model rounds its boxes to cells of the feature map.
    """

    delta_scales: tuple[float, ...] = (0.1, 0.1, 0.2, 0.2)
    inclusive: bool = False
    extra_width: float = 0.0
    whole_cells: bool = False


@dataclass(frozen=True)
class Rpn:
    """`anchors` are the boxes of the top left cell, in input pixels and in channel order."""

    anchors: tuple[tuple[float, ...], ...]
    before_nms: int = 2000
    after_nms: int = 300
    nms: float = 0.7
    nms_extra_width: float = 0.0
    min_size: float = 4.0
    min_size_in_photo_pixels: bool = False


@dataclass(frozen=True)
class Spec:
    """A file with no `classes` is a starting point for training, and cannot detect."""

    classes: tuple[str, ...] = ()
    category_ids: tuple[int, ...] = ()
    preprocessing: Preprocessing = Preprocessing()
    pooling: Pooling = Pooling()
    coding: BoxCoding = BoxCoding()
    rpn: Rpn | None = None
    nms: float = 0.3
    refine: bool = False
    int8_error: float | None = None
    history: tuple[dict[str, Any], ...] = field(default=(), compare=False)

    def require_trained(self) -> None:
        if not self.classes:
            raise UsageError("these weights are only a starting point: `roicli train` them first")

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        fields = _tuples(stored)
        parts = {
            "preprocessing": Preprocessing,
            "pooling": Pooling,
            "coding": BoxCoding,
            "rpn": Rpn,
        }
        for name, part in parts.items():
            if fields.get(name) is not None:
                fields[name] = part(**fields[name])
        return cls(**{**fields, "history": tuple(stored.get("history", ()))})


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
