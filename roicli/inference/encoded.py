"""One photo after the backbone, ready to be asked about boxes many times."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor

from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.head import Scores
from roicli.model.resizing import ScaledPhoto
from roicli.ops.boxes import MAX_LOG_GROWTH, as_rois, clip, has_area
from roicli.ops.devices import to_device
from roicli.ops.tf32 import without_tf32


def backbone_maps(
    images: Sequence[Tensor],
    normalise: Callable[[Tensor], Tensor],
    model: FasterRCNN,
    device: torch.device,
) -> Tensor:
    """(N,C,h,w) maps, from N scaled photos of one size."""
    inputs = normalise(torch.stack([to_device(pixels, device) for pixels in images]))
    with _exactly(inputs, device):
        maps: Tensor = model.backbone(inputs)
    if getattr(maps, "dtype", None) == torch.float16:
        # RoIPool's kernel passes over a NaN, which would hide an overflow. It keeps an infinity.
        maps.nan_to_num_(math.inf, math.inf, math.inf)
    return maps


class EncodedImage:
    """A photo's feature map, and the model that reads it.

    Boxes go in and come out as float64 in the photo's pixels, and stay on `device`.
    """

    def __init__(
        self, model: FasterRCNN, scaled: ScaledPhoto, maps: Tensor, device: torch.device
    ) -> None:
        self.model, self.maps, self.device, self.photo_hw = model, maps, device, scaled.photo_hw
        self.coder = model.coder(scaled.input_hw, scaled.photo_hw, scaled.scale)

    @classmethod
    def of(
        cls,
        scaled: ScaledPhoto,
        normalise: Callable[[Tensor], Tensor],
        model: FasterRCNN,
        device: torch.device,
    ) -> Self:
        """Runs the backbone."""
        return cls(model, scaled, backbone_maps([scaled.pixels], normalise, model, device), device)

    def propose(self, count: int) -> tuple[Tensor, Tensor]:
        """The RPN's boxes and scores, rounded as when written, so that piping changes nothing.

        Any with no area come last, for the caller to drop once they are on the host.
        """
        with _exactly(self.maps, self.device):
            ((boxes, scores),) = self.model.propose(self.maps, self.coder, count)
        boxes = clip(self.coder.to_photo(boxes.double()), self.photo_hw).round(decimals=2)
        order = has_area(boxes).argsort(descending=True, stable=True)
        return boxes[order], scores[order]

    def rois(self, boxes: Tensor) -> Tensor:
        return as_rois([self.coder.to_input(boxes)])

    def score(self, boxes: Tensor) -> Scores:
        with _exactly(self.maps, self.device):
            scores = self.model.score(self.maps, self.rois(boxes))
        # So that the plain formula gives our boxes.
        scores.deltas[..., 2:].clamp_(max=MAX_LOG_GROWTH)
        return scores

    def classify(self, boxes: Tensor) -> Scores:
        """As `score`, for boxes that will stay where they are."""
        return self.score(boxes)

    def features(self, boxes: Tensor, layer: str) -> Tensor:
        with _exactly(self.maps, self.device):
            return self.model.features(self.maps, self.rois(boxes), layer).contiguous()

    def through_head(self, boxes: Tensor) -> tuple[Any, Tensor, Scores]:
        """From one pass over a few boxes: what is pooled, fc7, and the head's answer."""
        with _exactly(self.maps, self.device):
            pooled = self.model.pool(self.maps, self.rois(boxes))
            fc7 = self.model.head.features(pooled, "fc7")
            return pooled, fc7, self.model.head.outputs(pooled, fc7)


def _exactly(values: Tensor, device: torch.device) -> AbstractContextManager[None]:
    return without_tf32(device.type == "cuda" and values.dtype == torch.float32)
