"""How boxes pass between a photo and the network, and how deltas move them."""

from dataclasses import dataclass

from torch import Tensor

from roicli.ops.boxes import clip, decode, sizes
from roicli.ops.devices import constant


@dataclass(frozen=True)
class BoxCoder:
    """The box rules for one image. Its input is the photo times `scale`, which is (x, y).

    The classic checkpoints' own rules are subclasses, in `converting/coders.py`.
    """

    input_hw: tuple[int, int]
    photo_hw: tuple[int, int]
    scale: tuple[float, float]

    def to_input(self, boxes: Tensor) -> Tensor:
        return boxes * constant(self.scale * 2, boxes)

    def to_photo(self, boxes: Tensor) -> Tensor:
        return boxes / constant(self.scale * 2, boxes)

    def decode(self, boxes: Tensor, deltas: Tensor) -> Tensor:
        """Boxes in the photo, moved by the head's deltas."""
        return clip(decode(boxes, deltas.to(boxes.dtype)), self.photo_hw)

    def clip_proposals(self, boxes: Tensor) -> Tensor:
        return clip(boxes, self.input_hw)

    def is_large(self, proposals: Tensor, least_side: float) -> Tensor:
        return (sizes(proposals) >= least_side).all(1)

    def for_nms(self, proposals: Tensor) -> Tensor:
        return proposals
