"""A classifier of a dataset's own regions that never scores an image it was fitted to.

It is kernel ridge regression on a fixed number of landmarks (Williams and Seeger 2001). Its sums
grow row by row, so time is linear, and leaving a fold out is only a subtraction.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from roicli.ops.boxes import sizes
from roicli.reporting import track
from roicli.reviewing.evidence import Regions
from roicli.reviewing.images import BACKGROUND_IOU, FOLDS, ReviewedImage

_LANDMARKS = 2048
_SHARPNESS, _PENALTY, _SIZE_WEIGHT = 1.5, 0.5, 0.1
_BACKGROUND_CANDIDATES = 2  # from each image
_BATCH_ROWS = 2048


class Scored(NamedTuple):
    """Regions as the classifier's points, and their (R,K) scores: near 1 for the right class."""

    regions: Regions
    points: Tensor
    scores: Tensor

    def where(self, rows: Tensor | slice) -> "Scored":
        return Scored(self.regions.where(rows), self.points[rows], self.scores[rows])


class Classifier:
    """Of `class_count` classes, the first of which is the background."""

    def __init__(self, images: list[ReviewedImage], class_count: int) -> None:
        sums = torch.zeros(class_count, images[0].evidence.regions.vectors.shape[1])
        for image in images:
            vectors = image.evidence.regions.vectors[: image.evidence.labelled]
            sums.index_add_(0, image.labels, vectors.float())
        counts = torch.bincount(torch.cat([own.labels for own in images]), minlength=class_count)
        self._centre = sums.sum(0) / counts.sum()
        means = functional.normalize(sums / counts.clamp(min=1)[:, None] - self._centre)
        self.likeness = means @ means.T  # (K,K), of the classes' looks
        self._landmarks = self._sampled(images, counts)
        self._weights = self._fitted(images, class_count)

    def score(self, image: ReviewedImage) -> Scored:
        """All of an image's regions, by what the other folds hold."""
        points = self._points(regions := image.evidence.regions)
        return Scored(regions, points, self._kernel(points) @ self._weights[image.fold])

    def _points(self, regions: Regions) -> Tensor:
        """What each region looks like, and its size."""
        looks = functional.normalize(regions.vectors.float() - self._centre)
        return torch.cat([looks, _SIZE_WEIGHT * (sizes(regions.boxes).clamp(min=1) / 100).log()], 1)

    def _kernel(self, points: Tensor) -> Tensor:
        return torch.cdist(points, self._landmarks).square_().mul_(-_SHARPNESS / 2).exp_()

    def _batches(self, images: list[ReviewedImage]) -> Iterator[tuple[Tensor, Tensor]]:
        """The points to learn from, and their classes."""
        points, labels, count = [], [], 0
        for image in images:
            rows, classes = _training_rows(image)
            points.append(self._points(image.evidence.regions.where(rows)))
            labels.append(classes)
            if (count := count + len(rows)) >= _BATCH_ROWS or image is images[-1]:
                yield torch.cat(points), torch.cat(labels)
                points, labels, count = [], [], 0

    def _sampled(self, images: list[ReviewedImage], counts: Tensor) -> Tensor:
        """Random points, more of them from rare classes, which would otherwise get none."""
        random = torch.Generator().manual_seed(0)
        commonness = torch.cat([counts.sum()[None], counts[1:]]).sqrt()
        kept, keys = torch.zeros(0), torch.zeros(0)
        for points, labels in self._batches(images):
            keys = torch.cat([keys, torch.rand(len(labels), generator=random) * commonness[labels]])
            lowest = keys.argsort()[:_LANDMARKS]
            kept, keys = torch.cat([kept, points])[lowest], keys[lowest]
        return kept

    def _fitted(self, images: list[ReviewedImage], class_count: int) -> list[Tensor]:
        """For each fold, the landmarks' (M,K) weights as all the other folds give them."""
        count = len(self._landmarks)
        among = self._kernel(self._landmarks).double() + 1e-3 * torch.eye(count)
        root = torch.linalg.cholesky(among).float()
        grams, targets = torch.zeros(FOLDS, count, count), torch.zeros(FOLDS, count, class_count)
        for fold in track(range(FOLDS), "Fitting"):
            for points, labels in self._batches([own for own in images if own.fold == fold]):
                # In these coordinates the penalty is plain, and float32 is exact enough.
                inputs = torch.linalg.solve_triangular(root, self._kernel(points).T, upper=False)
                grams[fold].addmm_(inputs, inputs.T)
                targets[fold].index_add_(1, labels, inputs)
        all_grams, all_targets = grams.sum(0) + _PENALTY * torch.eye(count), targets.sum(0)
        solutions = (
            torch.linalg.solve(all_grams - gram, all_targets - target)
            for gram, target in zip(grams, targets, strict=True)
        )
        return [torch.linalg.solve_triangular(root.T, own, upper=True) for own in solutions]


def _training_rows(image: ReviewedImage) -> tuple[Tensor, Tensor]:
    """The labelled boxes, and as background the strayed ones and the best unlabelled candidates."""
    boxes, (_, _, strayed, candidates) = image.evidence.regions.boxes, image.evidence.parts()
    rows, clear = torch.arange(len(boxes)), image.clear_of_labels(boxes, BACKGROUND_IOU)
    single = torch.from_numpy(~image.example.crowd).nonzero()[:, 0]
    unlabelled = rows[candidates][clear[candidates]][:_BACKGROUND_CANDIDATES]
    chosen = torch.cat([single, rows[strayed][clear[strayed]], unlabelled])
    return chosen, functional.pad(image.labels[single], (0, len(chosen) - len(single)))
