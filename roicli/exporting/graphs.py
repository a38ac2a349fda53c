"""The two things that can be exported, as modules that call the model as `detect` does.

A graph learns an image's size only when it runs. So where `detect` hands the box coder numbers,
these hand it tensors of one value, which take the same arithmetic.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from roicli.detector import Detector
from roicli.exporting.resizing import scale_pixels
from roicli.inference.encoded import EncodedImage
from roicli.inference.selection import select
from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.resizing import ScaledPhoto
from roicli.ops.boxes import clip
from roicli.ops.devices import constant

PRODUCER = "roicli"  # in every file, which is how `export` knows its own
Shape = tuple[int | str, ...]  # a name stands for a size that is free


class Input(NamedTuple):
    """One input of a graph. With a `default`, it may be left out."""

    shape: Shape
    dtype: torch.dtype = torch.float32
    default: tuple[float, ...] | None = None


class Graph(nn.Module):
    """A module with the names and shapes that its ONNX file declares."""

    name: str
    inputs: dict[str, Input]
    outputs: dict[str, Shape]


class SecondStage(Graph):
    """A normalised image and proposals give every class's score, deltas and box."""

    name = "second_stage"

    def __init__(self, model: FasterRCNN, detector: Detector) -> None:
        super().__init__()
        self.model = model
        self.inputs = {
            "image": Input((1, 3, "height", "width")),
            "proposals": Input(("regions", 4)),
        }
        if detector.spec.coding.inclusive:  # its "one pixel" is the photo's, not the input's
            self.inputs["geometry"] = Input((4,), default=(1, 1, 0, 0))
        pairs = ("regions", len(detector.classes))
        self.outputs = {"scores": pairs, "deltas": (*pairs, 4), "boxes": (*pairs, 4)}

    def forward(
        self, image: Tensor, proposals: Tensor, geometry: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        pixels = image[0].permute(1, 2, 0)
        scaled = ScaledPhoto(pixels, (1.0, 1.0), (pixels.shape[0], pixels.shape[1]))
        if geometry is not None:
            given_hw = geometry[2:].flip(0)
            photo_hw = torch.where(given_hw > 0, given_hw, constant(scaled.input_hw, geometry))
            scaled = ScaledPhoto(pixels, _pair(geometry[:2]), _pair(photo_hw))
        encoded = EncodedImage(self.model, scaled, self.model.backbone(image), image.device)
        proposals = clip(proposals, scaled.photo_hw)
        logits, deltas, _ = encoded.score(proposals)
        return logits.softmax(1), deltas, encoded.coder.decode(proposals[:, None], deltas)


class WholeDetector(Graph):
    """A photo gives its detections, best first."""

    name = "detector"

    def __init__(self, model: FasterRCNN, detector: Detector) -> None:
        super().__init__()
        self.model, self.normalise = model, detector.normalise
        self.preprocessing, self.stride = detector.preprocessing, detector.stride
        self.selection, self.max_proposals = detector.selection, detector.max_proposals
        self.inputs = {"image": Input(("height", "width", 3), torch.uint8)}
        each = ("detections",)
        self.outputs = {"boxes": (*each, 4), "scores": each, "labels": each}

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pixels, scale = scale_pixels(image, self.preprocessing, self.stride)
        scaled = ScaledPhoto(pixels, _pair(scale), (image.shape[0], image.shape[1]))
        encoded = EncodedImage.of(scaled, self.normalise, self.model, image.device)
        proposals, _ = encoded.propose(self.max_proposals)
        found, _ = select(encoded, proposals, encoded.score(proposals), self.selection, room=0)
        return found.boxes.float(), found.scores, found.classes


def _pair(values: Tensor) -> tuple[Any, Any]:
    return values[0], values[1]
