"""A trained model that another learns from: its labels for photos, and its answers for views."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roicli.errors import UsageError
from roicli.inference.encoded import EncodedImage
from roicli.inference.selection import Selection
from roicli.model.backbones import backbone_of
from roicli.model.backbones.base import Backbone
from roicli.model.fit_head import Region
from roicli.model.resizing import scale_photo
from roicli.model.shapes import ShapeCheck
from roicli.model.weights import Weights, digest
from roicli.ops.boxes import clip, iou
from roicli.reading.examples import Example
from roicli.reading.images import read_named_image
from roicli.reporting import track
from roicli.results.class_names import class_numbers
from roicli.scene import Scene
from roicli.speed.accelerate import accelerate
from roicli.speed.lanes import map_in_lanes
from roicli.training.frozen import FrozenLayers
from roicli.training.targets import best_truth
from roicli.training.views import View

# A detection between these scores may or may not be an object, so nothing is learnt there.
_UNSURE_SCORE, _SURE_SCORE = 0.2, 0.5
_APART_IOU = 0.1


class Lesson(NamedTuple):
    """What the teacher makes of R regions of a view, and of the student's h x w cells on it."""

    logits: Tensor  # (R,K), for the student's classes
    boxes: Tensor  # (R,4) in the view, of each region's likeliest class
    vectors: Tensor  # (R,V), from its head
    maps: Tensor  # (1,M,h,w)


class Teacher:
    """It looks at whole photos, at its own scale. So one cached map serves every view of a photo.

    Its classes that are not among the student's `classes` count as background.
    """

    def __init__(
        self,
        weights: Weights,
        classes: Sequence[str],
        precision: str,
        device: torch.device,
        cache: Path | None,
    ) -> None:
        weights.spec.require_trained()
        self._spec, self._device = weights.spec, device
        self.digest = digest(weights.layers["cls_score"])
        self._columns = [0, *class_numbers(classes, weights.spec.classes)]
        if not all(self._columns[1:]):
            unknown = classes[self._columns[1:].index(0)]
            raise UsageError(f"the teacher does not know the class {unknown!r}; train it first")
        self._frozen = FrozenLayers(weights, None, precision, device, cache)
        self._model = accelerate(weights, self._frozen.precision, device)[1]
        assert isinstance(self._model.backbone, Backbone)
        self._model.backbone = self._model.backbone.split(None)[1]
        if weights.spec.head == "fit":  # its semantic channels, and their mean over a region
            self.map_width = self.vector_width = weights.layers["cls_mean"][0].weight.shape[1]
        else:
            self.map_width = backbone_of(weights.spec).channels(ShapeCheck(weights.layers))
            self.vector_width = len(weights.layers["fc7"][-1].weight)

    @torch.no_grad()
    def lesson(self, view: View, regions: Tensor, cells: torch.Size) -> Lesson:
        with torch.autocast(self._device.type, enabled=False):
            image = self._encode(view.example.path)
            boxes = view.window.to_photo(regions).to(self._device, torch.float64)
            pooled, fc7, scores = image.through_head(boxes)
            logits = scores.logits[:, self._columns]
            others = scores.logits.index_fill(1, self._on_device(self._columns[1:]), -torch.inf)
            logits[:, 0] = others.logsumexp(1)
            best = self._on_device(self._columns[1:])[logits[:, 1:].argmax(1)]
            moved = image.coder.decode(
                boxes, scores.deltas.take_along_dim(best[:, None, None], 1)[:, 0]
            )
            return Lesson(
                logits,
                clip(view.window.to_view(moved.float()), view.hw),
                pooled.mean if isinstance(pooled, Region) else fc7,
                self._under(view, cells, image),
            )

    def labelled(self, photos: Sequence[Path]) -> list[Example]:
        """The photos as examples, with the teacher's detections for labels."""
        if not self._spec.rpn:
            raise UsageError("the teacher has no RPN, so it cannot label photos")
        done = map_in_lanes(self._example, photos, self._device)
        return list(track(done, "Labelling", len(photos)))

    @torch.no_grad()
    def _example(self, path: Path) -> Example:
        spec, image = self._spec, self._encode(path)
        assert spec.rpn is not None
        rules = Selection(_UNSURE_SCORE, spec.nms, None, tuple(self._columns[1:]), spec.refine)
        found = Scene(image, spec.classes, rules, spec.rpn.after_nms).detect().detections
        # An unsure box on a sure one is most likely a bad box of the same object.
        sure = torch.from_numpy(found.scores >= _SURE_SCORE)
        boxes = torch.from_numpy(found.boxes)
        found = found[(sure | (best_truth(iou(boxes[sure], boxes))[0] < _APART_IOU)).numpy()]
        labels = np.array([self._columns.index(number) for number in found.class_ids], np.int64)
        unsure, (height, width) = found.scores < _SURE_SCORE, image.photo_hw
        return Example(path, width, height, found.boxes, labels, unsure, unsure)

    def _encode(self, path: Path) -> EncodedImage:
        rules = self._spec.preprocessing
        photo = read_named_image(path, rules.short_side)
        scaled = scale_photo(photo, rules, backbone_of(self._spec).stride)
        maps = self._model.backbone(self._frozen(scaled.pixels))
        return EncodedImage(self._model, scaled, maps, self._device)

    def _under(self, view: View, cells: torch.Size, image: EncodedImage) -> Tensor:
        """The teacher's map at the middle of each of the student's cells."""
        maps = image.maps[:, -self.map_width :].float()
        y, x = ((torch.arange(n) + 0.5) * side / n for n, side in zip(cells, view.hw, strict=True))
        middles = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
        in_photo = view.window.to_photo(middles.repeat(1, 1, 2))[..., :2]
        grid = in_photo / torch.tensor(image.photo_hw[::-1]) * 2 - 1
        return functional.grid_sample(
            maps,
            grid[None].to(self._device, non_blocking=True),
            padding_mode="border",
            align_corners=False,
        )

    def _on_device(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers).to(self._device, non_blocking=True)
