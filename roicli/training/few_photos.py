"""What `train` does differently with a small dataset: it learns less, against stored regions."""

import torch
from torch import Tensor

from roicli.detector import Detector
from roicli.model.spec import BACKGROUND_LAYER
from roicli.model.weights import Factor, Weights
from roicli.ops.boxes import iou
from roicli.reading.examples import Dataset, Example
from roicli.reporting import note
from roicli.speed.calibrate import spread
from roicli.training.background import background_unlike, likely_objects, region_rows
from roicli.training.targets import best_truth

_FEW_PHOTOS = 150
# A backbone that learns from so few photos sees their class in every other animal too.
_TOO_FEW_TO_TUNE = 30
_TRIED_PHOTOS = 8
_LEAST_FOUND = 0.75  # everyday objects are over 0.9, and blood cells at 0.5


def is_small(dataset: Dataset) -> bool:
    return len(dataset.examples) <= _FEW_PHOTOS


def has_class_free_stages(source: Weights) -> bool:
    """Whether its proposals, regression and fit are trained, and serve any class."""
    return source.spec.head == "fit" and bool(source.spec.history)


def suits_classifier(source: Weights, dataset: Dataset, device: torch.device) -> bool:
    """Whether fitting only the classifier is the better recipe."""
    is_possible = has_class_free_stages(source) and is_small(dataset)
    return is_possible and _finds_the_objects(source, dataset, device)


def suits_frozen_backbone(source: Weights, dataset: Dataset, device: torch.device) -> bool:
    is_possible = _has_classic_background(source) and len(dataset.examples) <= _TOO_FEW_TO_TUNE
    return is_possible and _finds_the_objects(source, dataset, device)


def with_suitable_background(source: Weights, dataset: Dataset, device: torch.device) -> Weights:
    """A classic head keeps stored regions only for a small dataset, and only those unlike it."""
    if not (_has_classic_background(source) and is_small(dataset)):
        return source.without_background()
    detector, rows, labels = Detector(source, device=device), [], []
    for example in _with_objects(dataset):
        scene, objects = detector.encode(example.path), ~example.crowd
        rows.append(region_rows(source, scene, example.boxes[objects]))
        labels.append(torch.from_numpy(example.labels[objects]))
    unlike = background_unlike(source, torch.cat(rows), torch.cat(labels))
    if not len(unlike):
        return source.without_background()
    return source.with_layers({BACKGROUND_LAYER: (Factor(unlike),)})


def _has_classic_background(source: Weights) -> bool:
    return BACKGROUND_LAYER in source.layers and source.spec.head == "classic"


def _with_objects(dataset: Dataset) -> list[Example]:
    return [example for example in dataset.examples if not example.crowd.all()]


def _finds_the_objects(source: Weights, dataset: Dataset, device: torch.device) -> bool:
    """Whether most objects in some of the photos get a box, before anything is learnt."""
    detector = Detector(source, device=device)

    def found(example: Example) -> Tensor:
        truths = torch.from_numpy(example.boxes[~example.crowd])
        return best_truth(iou(likely_objects(detector.encode(example.path)), truths))[0] >= 0.5

    tried = detector.map(found, spread(_with_objects(dataset), _TRIED_PHOTOS))
    if (share := float(torch.cat(list(tried)).float().mean())) < _LEAST_FOUND:
        note(f"the model's boxes find only {share:.0%} of these objects, so more of it is trained")
    return share >= _LEAST_FOUND
