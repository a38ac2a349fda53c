"""Candidates for detection: pairs of a region and a class."""

from typing import NamedTuple

import torch
from torch import Tensor

from roicli.model.coder import BoxCoder
from roicli.ops.boxes import sizes

DROPPED = -1.0  # the score of a candidate that is only kept to save a GPU's host a wait
_LEAST_SIDE = 0.02  # so that a box still has an area when it is written


class Candidates(NamedTuple):
    """Each one's row among the regions, its class, its score and its box."""

    rows: Tensor
    classes: Tensor
    scores: Tensor
    boxes: Tensor

    def take(self, which: Tensor | slice) -> "Candidates":
        return Candidates(*(column[which] for column in self))

    def where(self, wanted: Tensor) -> "Candidates":
        """Without the others. Counting them would wait for a GPU, so there they are only marked."""
        if wanted.is_cpu:
            return self.take(wanted)
        return self._replace(scores=torch.where(wanted, self.scores, DROPPED))

    def with_area(self) -> "Candidates":
        return self.where(~(sizes(self.boxes) < _LEAST_SIDE).any(1))  # an overflow stays in sight

    def best_first(self) -> "Candidates":
        return self.take(self.scores.argsort(descending=True, stable=True))


def joined(*groups: Candidates) -> Candidates:
    return Candidates(*(torch.cat(column) for column in zip(*groups, strict=True)))


def candidates(
    proposals: Tensor, scores: Tensor, deltas: Tensor, coder: BoxCoder, wanted: Tensor, room: int
) -> Candidates:
    """The `wanted` pairs of (R,K) `scores`, with their boxes. A GPU takes the best `room`."""
    if wanted.is_cpu:
        rows, classes = wanted.nonzero().unbind(1)
    else:
        best = torch.where(wanted, scores, DROPPED).flatten().topk(min(room, wanted.numel()))
        pairs = best.indices.sort().values
        rows, classes = pairs // scores.shape[1], pairs % scores.shape[1]
    boxes = coder.decode(proposals[rows], deltas[rows, classes])
    found = Candidates(rows, classes, scores[rows, classes], boxes)
    return found.where(wanted[rows, classes]).with_area()
