"""A model's memory of everyday scenes, for datasets too small to show what their classes are not.

It is a stored layer with one row for each of some thousands of regions. A row is what the last,
cheap layers of the head read, so it can be learnt from without its photo.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from roicli.detector import Detector
from roicli.errors import UsageError
from roicli.inference.encoded import EncodedImage
from roicli.model.layers import as_module
from roicli.model.spec import BACKGROUND_LAYER
from roicli.model.weights import Factor, Weights
from roicli.ops.boxes import clip, has_area, nms
from roicli.reading.images import read_named_image
from roicli.reporting import track
from roicli.results.types import Array
from roicli.scene import Scene
from roicli.speed.calibrate import spread

_PHOTOS, _ROWS = 400, 4800
# The cosine from which a row may well show one of the user's classes, and so is no background.
_LIKENESS = {"fit": 0.35, "classic": 0.5}


def with_background(weights: Weights, photos: Sequence[Path], device: str) -> Weights:
    """The weights with rows for the most object-like regions of some of the photos."""
    if weights.spec.head == "classic" and len(weights.layers["fc6"]) == 1:
        raise UsageError("a whole fc6 is too wide to remember regions by; `roicli compress` it")
    detector, photos = Detector(weights, device=device, refine=False), spread(photos, _PHOTOS)

    def rows_of(path: Path) -> Tensor:
        scene = detector.encode(read_named_image(path))
        return region_rows(
            weights, scene, likely_objects(scene, overlap=0.3)[: _ROWS // len(photos)].numpy()
        )

    rows = list(track(detector.map(rows_of, photos), "Photos", len(photos)))
    return weights.with_layers({BACKGROUND_LAYER: (Factor(torch.cat(rows)).quantised(),)})


def likely_objects(scene: Scene, overlap: float = 0.8) -> Tensor:
    """The RPN's boxes where the head moves them, the most object-like first."""
    regions = scene.detect().regions
    best = regions.scores[:, 1:].argmax(1) + 1
    boxes = torch.from_numpy(regions.boxes[range(len(best)), best])
    merits = torch.from_numpy(1 - regions.scores[:, 0] if regions.fit is None else regions.fit)
    boxes, merits = boxes[has_area(boxes)], merits[has_area(boxes)]
    return boxes[nms(boxes, merits.double(), overlap)]


def region_rows(weights: Weights, scene: Scene, boxes: Array) -> Tensor:
    """A `FitHead`'s mean vector, fc7 and fit logit, or else what fc6's first factor gives."""
    if weights.spec.head == "classic":
        pooled = torch.from_numpy(scene.features(boxes, "xyxy", "pool5").features)
        rows: Tensor = as_module(weights.layers["fc6"][:1])(pooled.permute(0, 2, 3, 1).flatten(1))
        return rows
    image = scene.encoded
    assert isinstance(image, EncodedImage)
    with torch.inference_mode():
        clipped = clip(torch.from_numpy(boxes), image.photo_hw).to(image.device)
        region, fc7, scores = image.through_head(clipped)
    assert scores.fit is not None
    return torch.cat([region.mean.float(), fc7.float(), scores.fit[:, None]], 1).cpu()


def background_unlike(weights: Weights, rows: Tensor, labels: Tensor) -> Tensor:
    """The stored rows that resemble no class of these labelled `rows`."""
    if BACKGROUND_LAYER not in weights.layers:
        return rows[:0]
    stored = weights.layers[BACKGROUND_LAYER][0].float_weight()

    def directions(values: Tensor) -> Tensor:
        if weights.spec.head == "fit":
            return functional.normalize(values[:, : weights.layers["cls_mean"][0].weight.shape[1]])
        fc6 = as_module(weights.layers["fc6"][1:])(values).relu()
        return functional.normalize(as_module(weights.layers["fc7"])(fc6).relu())

    own = directions(rows)
    means = torch.stack([own[labels == label].mean(0) for label in labels.unique()])
    likeness = (directions(stored) @ functional.normalize(means).T).amax(1)
    return stored[likeness < _LIKENESS[weights.spec.head]]
