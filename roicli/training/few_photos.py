"""What `train` does differently with a small dataset: it learns less, against stored regions."""

from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from roicli.detector import Detector
from roicli.model.spec import BACKGROUND_LAYER
from roicli.model.weights import Factor, Weights
from roicli.ops.boxes import iou
from roicli.reading.examples import Dataset, Example
from roicli.reporting import note
from roicli.scene import Scene
from roicli.speed.calibrate import spread
from roicli.training.background import background_unlike, likely_objects, region_rows
from roicli.training.targets import best_truth

_FEW_PHOTOS = 150
# A backbone that learns from so few photos sees their class in every other animal too.
_TOO_FEW_TO_TUNE = 30
_TRIED_PHOTOS = 8
_LEAST_FOUND = 0.75  # everyday objects are over 0.9, and blood cells at 0.5


class FirstLook:
    """The starting model on a dataset. Photos that are tried keep their scenes for learning."""

    def __init__(
        self, source: Weights, dataset: Dataset, device: torch.device, precision: str
    ) -> None:
        self.source, self.dataset = source, dataset
        self.detector_of = partial(Detector, device=device, precision=precision)
        self._tried: dict[Path, tuple[Scene, Tensor]] = {}

    @cached_property
    def detector(self) -> Detector:
        return self.detector_of(self.source)

    def scene(self, example: Example) -> Scene:
        tried = self._tried.get(example.path)
        return tried[0] if tried else self.detector.encode(example.path)

    def at(self, example: Example) -> tuple[Scene, Tensor]:
        """The photo's scene, and the boxes of its likely objects."""
        if tried := self._tried.get(example.path):
            return tried
        scene = self.scene(example)
        return scene, likely_objects(scene)

    @cached_property
    def share_found(self) -> float:
        """The share of the objects in some of the photos that get a box."""
        examples, found = spread(self.dataset.with_objects, _TRIED_PHOTOS), []
        for example, seen in zip(examples, self.detector.map(self.at, examples), strict=True):
            self._tried[example.path] = seen
            truths = torch.from_numpy(example.boxes[~example.crowd])
            found.append(best_truth(iou(seen[1], truths))[0] >= 0.5)
        return float(torch.cat(found).float().mean())

    def finds_the_objects(self) -> bool:
        if (share := self.share_found) < _LEAST_FOUND:
            note(
                f"the model's boxes find only {share:.0%} of these objects, so more of it is "
                "trained"
            )
        return share >= _LEAST_FOUND


def is_small(dataset: Dataset) -> bool:
    return len(dataset.examples) <= _FEW_PHOTOS


def has_class_free_stages(source: Weights) -> bool:
    """Whether its proposals, regression and fit are trained, and serve any class."""
    return source.spec.head == "fit" and bool(source.spec.history)


def suits_classifier(look: FirstLook) -> bool:
    """Whether fitting only the classifier is the better recipe."""
    is_possible = has_class_free_stages(look.source) and is_small(look.dataset)
    return is_possible and look.finds_the_objects()


def suits_frozen_backbone(look: FirstLook) -> bool:
    return _has_too_few_to_tune(look) and look.finds_the_objects()


def suits_old_anchors(look: FirstLook) -> bool:
    """Anchors that are fitted to a few photos miss the objects that are nearer or further."""
    return _has_too_few_to_tune(look) and look.share_found >= _LEAST_FOUND


def with_suitable_background(look: FirstLook) -> Weights:
    """A classic head keeps stored regions only for a small dataset, and only those unlike it."""
    source, examples = look.source, look.dataset.with_objects
    if not (_has_classic_background(source) and is_small(look.dataset)):
        return source.without_background()

    def rows_of(example: Example) -> Tensor:
        return region_rows(source, look.scene(example), example.boxes[~example.crowd])

    rows = torch.cat(list(look.detector.map(rows_of, examples)))
    labels = torch.cat([torch.from_numpy(own.labels[~own.crowd]) for own in examples])
    unlike = background_unlike(source, rows, labels)
    if not len(unlike):
        return source.without_background()
    return source.with_layers({BACKGROUND_LAYER: (Factor(unlike),)})


def _has_too_few_to_tune(look: FirstLook) -> bool:
    return len(look.dataset.examples) <= _TOO_FEW_TO_TUNE and _has_classic_background(look.source)


def _has_classic_background(source: Weights) -> bool:
    return BACKGROUND_LAYER in source.layers and source.spec.head == "classic"
