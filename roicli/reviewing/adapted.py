"""A second stage for this dataset alone: its own classes, and its own way of drawing boxes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from roicli.ops.boxes import deltas_between, iou, paired_overlaps, sizes
from roicli.reviewing.evidence import Regions, moved_by
from roicli.reviewing.images import BACKGROUND_IOU, ReviewedImage
from roicli.reviewing.ridge import FoldedRidge, Lessons

# How much the mean, fc7, the box's size and the head's deltas count in the distance of two regions.
_FOR_CLASSES = (0.89, 0.45, 0.15, 0.0)
_FOR_BOXES = (0.5, 0.5, 0.7, 1.5)
_BACKGROUND_CANDIDATES = 2  # from each image
_FEW_BOXES = 8  # a class with this many has its scores about doubled, as the penalty shrinks them
_USUAL_IOU = 0.5


class Scored(NamedTuple):
    """R regions, as the adapted head sees them."""

    regions: Regions
    points: Tensor  # (R,D), near each other for regions that look alike
    scores: Tensor  # (R,K), near 1 for the right class
    placed: Tensor  # (R,4), the box that this dataset would draw there
    fit: Tensor  # (R,), the IoU that a region is expected to have with its nearest label

    def where(self, rows: Tensor | slice) -> "Scored":
        return Scored(self.regions.where(rows), *(column[rows] for column in self[1:]))


class AdaptedHead:
    """Of `class_count` classes, the first of which is the background."""

    def __init__(self, images: list[ReviewedImage], class_count: int) -> None:
        first = images[0].evidence.regions
        means, fc7s = (torch.zeros(class_count, own.shape[1]) for own in (first.mean, first.fc7))
        for image in images:
            labelled = image.evidence.regions.where(image.evidence.parts()[0])
            means.index_add_(0, image.labels, labelled.mean.float())
            fc7s.index_add_(0, image.labels, labelled.fc7.float())
        counts = torch.bincount(torch.cat([own.labels for own in images]), minlength=class_count)
        self._centres = means.sum(0) / counts.sum(), fc7s.sum(0) / counts.sum()
        looks = functional.normalize(means / counts.clamp(min=1)[:, None] - self._centres[0])
        self.likeness = looks @ looks.T  # (K,K), of the classes
        self._counts = torch.cat([counts.sum()[None], counts[1:]])
        self._classifier = FoldedRidge(images, self._class_lessons, landmarks=2048, penalty=0.3)
        self._regressor = FoldedRidge(images, self._box_lessons, landmarks=1024, penalty=1)

    def score(self, image: ReviewedImage) -> Scored:
        """All of an image's regions, by what the other folds hold."""
        regions, image_hw = image.evidence.regions, (image.example.height, image.example.width)
        points = self._points(regions, _FOR_CLASSES)
        scores = self._classifier.predict(points, image.fold) * (
            1 + _FEW_BOXES / (self._counts + 2)
        )
        answers = self._regressor.predict(self._points(regions, _FOR_BOXES), image.fold)
        placed = moved_by(regions.boxes, _head_deltas(regions) + answers[:, :4], image_hw)
        return Scored(regions, points, scores, placed, _USUAL_IOU + answers[:, 4])

    def _points(self, regions: Regions, weights: tuple[float, ...]) -> Tensor:
        parts = (
            functional.normalize(regions.mean - self._centres[0]),
            functional.normalize(regions.fc7 - self._centres[1]),
            (sizes(regions.boxes).clamp(min=1) / 100).log(),
            _head_deltas(regions),
        )
        return torch.cat([weight * own for weight, own in zip(weights, parts, strict=True)], 1)

    def _class_lessons(self, image: ReviewedImage) -> Lessons:
        """The labelled boxes, and as background the strayed ones and the best other candidates."""
        regions, (single, _, strayed, candidates) = image.evidence.regions, _rows(image)
        clear = image.clear_of_labels(regions.boxes, BACKGROUND_IOU)
        unlabelled = candidates[clear[candidates]][:_BACKGROUND_CANDIDATES]
        chosen = regions.where(torch.cat([single, strayed[clear[strayed]], unlabelled]))
        labels = functional.pad(image.labels[single], (0, len(chosen.boxes) - len(single)))
        targets = functional.one_hot(labels, len(self._counts)).float()
        return Lessons(self._points(chosen, _FOR_CLASSES), targets, self._counts[labels].sqrt())

    def _box_lessons(self, image: ReviewedImage) -> Lessons:
        """For labels, shaken boxes and some candidates: what the deltas lack, and the IoU."""
        regions, (single, shaken, _, candidates) = image.evidence.regions, _rows(image)
        some = candidates[:: len(candidates) // (len(single) + 2) + 1]
        objects = functional.pad(image.boxes[single], (0, 0, 0, 1))  # so that there is a nearest
        nearest = objects[iou(regions.boxes[some], objects).argmax(1)]
        chosen = regions.where(torch.cat([single, shaken[single], some]))
        truths = torch.cat([objects[:-1], objects[:-1], nearest])
        overlaps = paired_overlaps(chosen.boxes, truths)[0][:, None]
        lacking = deltas_between(chosen.boxes, truths) - _head_deltas(chosen)
        targets = torch.cat(
            [lacking.where(overlaps >= BACKGROUND_IOU, 0), overlaps - _USUAL_IOU], 1
        )
        return Lessons(self._points(chosen, _FOR_BOXES), targets, torch.ones(len(targets)))


def _rows(image: ReviewedImage) -> list[Tensor]:
    """Those of the evidence's four parts. The labelled ones leave out the crowds."""
    rows = torch.arange(len(image.evidence.regions.boxes))
    labelled, *rest = (rows[part] for part in image.evidence.parts())
    return [labelled[torch.from_numpy(~image.example.crowd)], *rest]


def _head_deltas(regions: Regions) -> Tensor:
    """A box with no area has none."""
    return deltas_between(regions.boxes, regions.moved).nan_to_num(0, 0, 0).clamp(-2, 2)
