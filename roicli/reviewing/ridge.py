"""A regression that never predicts for an image that it was fitted to.

It is kernel ridge regression on a fixed number of landmarks (Williams and Seeger 2001). Its sums
grow row by row, so time is linear, and leaving a fold out is only a subtraction.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from roicli.reporting import track
from roicli.reviewing.images import FOLDS, ReviewedImage

_BATCH_ROWS = 2048


class Lessons(NamedTuple):
    """R points and what to predict for them. A `common` one is less often made a landmark."""

    points: Tensor  # (R,D)
    targets: Tensor  # (R,T)
    common: Tensor  # (R,)


class FoldedRidge:
    """Fitted to each image's `lessons`, with the kernel exp(-distance² / 2)."""

    def __init__(
        self,
        images: list[ReviewedImage],
        lessons: Callable[[ReviewedImage], Lessons],
        landmarks: int,
        penalty: float,
    ) -> None:
        self._lessons = lessons
        self._landmarks = self._sampled(images, landmarks)
        self._halves = self._landmarks.square().sum(1) / 2
        self._weights = self._fitted(images, penalty)

    def predict(self, points: Tensor, fold: int) -> Tensor:
        """(R,T), by what the other folds hold."""
        return self._kernel(points) @ self._weights[fold]

    def _kernel(self, points: Tensor) -> Tensor:
        products = torch.addmm(-self._halves, points, self._landmarks.T)
        return products.sub_(points.square().sum(1, keepdim=True) / 2).exp_()

    def _batches(self, images: list[ReviewedImage]) -> Iterator[Lessons]:
        batch, count = [], 0
        for image in images:
            batch.append(self._lessons(image))
            if (count := count + len(batch[-1].points)) >= _BATCH_ROWS or image is images[-1]:
                yield Lessons(*map(torch.cat, zip(*batch, strict=True)))
                batch, count = [], 0

    def _sampled(self, images: list[ReviewedImage], count: int) -> Tensor:
        random = torch.Generator().manual_seed(0)
        kept, keys = torch.zeros(0), torch.zeros(0)
        for points, _, common in self._batches(images):
            keys = torch.cat([keys, torch.rand(len(points), generator=random) * common])
            lowest = keys.argsort()[:count]
            kept, keys = torch.cat([kept, points])[lowest], keys[lowest]
        return kept

    def _fitted(self, images: list[ReviewedImage], penalty: float) -> list[Tensor]:
        """For each fold, the landmarks' (M,T) weights as all the other folds give them."""
        count, width = len(self._landmarks), self._lessons(images[0]).targets.shape[1]
        among = self._kernel(self._landmarks).double() + 1e-3 * torch.eye(count)
        root = torch.linalg.cholesky(among).float()
        grams, sums = torch.zeros(FOLDS, count, count), torch.zeros(FOLDS, count, width)
        for fold in track(range(FOLDS), "Fitting"):
            for points, targets, _ in self._batches([own for own in images if own.fold == fold]):
                # In these coordinates the penalty is plain, and float32 is exact enough.
                inputs = torch.linalg.solve_triangular(root, self._kernel(points).T, upper=False)
                grams[fold].addmm_(inputs, inputs.T)
                sums[fold].addmm_(inputs, targets)
        all_grams, all_sums = grams.sum(0) + penalty * torch.eye(count), sums.sum(0)
        solutions = (
            torch.cholesky_solve(all_sums - own, torch.linalg.cholesky(all_grams - gram))
            for gram, own in zip(grams, sums, strict=True)
        )
        return [torch.linalg.solve_triangular(root.T, own, upper=True) for own in solutions]
