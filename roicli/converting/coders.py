"""The box rules of the classic checkpoints, which a converted model has to keep.

Each overrides `BoxCoder` where its families differ from roicli's own rules.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from roicli.model.coder import BoxCoder
from roicli.model.spec import Spec
from roicli.ops.boxes import clip, decode, sizes
from roicli.ops.devices import constant


def coder_for(
    spec: Spec,
    stride: int,
    input_hw: tuple[int, int],
    photo_hw: tuple[int, int] | None = None,
    scale: tuple[float, float] = (1.0, 1.0),
) -> BoxCoder:
    """The rules that these weights were trained with, for one image."""
    geometry = (input_hw, photo_hw or input_hw, scale)
    quirks = {
        InclusiveCoder: spec.coding.inclusive,
        WholeCellCoder: spec.coding.whole_cells,
        StretchedCoder: spec.pooling.stretch_to_map,
        ClassicCoder: spec.rpn and (spec.rpn.nms_extra_width or spec.rpn.min_size_in_photo_pixels),
    }
    classic = next((coder for coder, needed in quirks.items() if needed), None)
    return classic(*geometry, spec, stride) if classic else BoxCoder(*geometry)


@dataclass(frozen=True)
class ClassicCoder(BoxCoder):
    """The RPN's filters as the families have them: some add 1 to sizes, or measure in the photo."""

    spec: Spec
    stride: int

    def is_large(self, proposals: Tensor, least_side: float) -> Tensor:
        assert self.spec.rpn is not None
        zoom = self.scale[0] if self.spec.rpn.min_size_in_photo_pixels else 1
        return super().is_large(
            _widened(proposals, self.spec.coding.extra_width), least_side * zoom
        )

    def for_nms(self, proposals: Tensor) -> Tensor:
        assert self.spec.rpn is not None
        return _widened(proposals, self.spec.rpn.nms_extra_width)


class InclusiveCoder(ClassicCoder):
    """Caffe's and its heirs': x2 is the last pixel inside, and a width is x2 - x1 + extra_width."""

    def to_input(self, boxes: Tensor) -> Tensor:
        return super().to_input(_widened(boxes, -1))

    def to_photo(self, boxes: Tensor) -> Tensor:
        return _widened(super().to_photo(boxes), 1)

    def decode(self, boxes: Tensor, deltas: Tensor) -> Tensor:
        moved = decode(_widened(boxes, self.spec.coding.extra_width - 1), deltas.to(boxes.dtype))
        return _widened(clip(moved, _last_pixel(self.photo_hw)), 1)

    def clip_proposals(self, boxes: Tensor) -> Tensor:
        return clip(boxes, _last_pixel(self.input_hw))


class WholeCellCoder(ClassicCoder):
    """keras-frcnn's: x, y, width and height are rounded to whole cells of the feature map."""

    def to_input(self, boxes: Tensor) -> Tensor:
        return self._snapped(super().to_input(boxes), least_cells=1)

    def decode(self, boxes: Tensor, deltas: Tensor) -> Tensor:
        moved = self._snapped(decode(self.to_input(boxes), deltas.to(boxes.dtype)), least_cells=0)
        return clip(self.to_photo(moved), self.photo_hw)

    def clip_proposals(self, boxes: Tensor) -> Tensor:
        bottom, right = ((side // self.stride - 1) * self.stride for side in self.input_hw)
        return clip(self._snapped(boxes, least_cells=1), (bottom, right))

    def _snapped(self, boxes: Tensor, least_cells: int) -> Tensor:
        corner = (boxes[..., :2] / self.stride).round()
        extent = (sizes(boxes) / self.stride).round().clamp(min=least_cells)
        return torch.cat([corner, corner + extent], -1) * self.stride


class StretchedCoder(ClassicCoder):
    """bubbliiiing's: the map is taken to span the whole input, though it ends at a whole cell."""

    def to_input(self, boxes: Tensor) -> Tensor:
        height, width = (side // self.stride * self.stride / side for side in self.input_hw)
        return super().to_input(boxes) * constant((width, height) * 2, boxes)


def _widened(boxes: Tensor, pixels: float) -> Tensor:
    return boxes + constant((0, 0, pixels, pixels), boxes)


def _last_pixel(hw: tuple[int, int]) -> tuple[int, int]:
    return hw[0] - 1, hw[1] - 1
