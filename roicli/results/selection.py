"""From every region's scores to the detections: a second look, NMS and box voting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from roicli.ops.boxes import iou, nms, sizes

# Fixed, so that a higher threshold only ever removes detections and never moves them.
_LEAST_VOTER = 0.01
_SECOND_LOOK_SHARE, _LEAST_SECOND_LOOKS = 1 / 8, 100
_VOTING_IOU = 0.5


@dataclass(frozen=True)
class Selection:
    threshold: float
    nms: float
    max_detections: int | None
    class_ids: tuple[int, ...]
    refine: bool


class Candidates(NamedTuple):
    """Pairs of a region and a class."""

    rows: Tensor
    classes: Tensor
    scores: Tensor
    boxes: Tensor

    def take(self, which: Tensor) -> "Candidates":
        return Candidates(*(column[which] for column in self))


Rescore = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def select(scores: Tensor, boxes: Tensor, rescore: Rescore, rules: Selection) -> Candidates:
    """(R,K) scores and (R,K,4) boxes. `rescore(boxes, classes)` gives new scores and boxes."""
    floor = min(rules.threshold, _LEAST_VOTER) if rules.refine else rules.threshold
    rows, classes = (scores[:, 1:] >= floor).nonzero().unbind(1)
    found = _with_area(
        Candidates(rows, classes + 1, scores[rows, classes + 1], boxes[rows, classes + 1])
    )
    if rules.refine:
        found = _second_look(
            found, rescore, max(int(len(scores) * _SECOND_LOOK_SHARE), _LEAST_SECOND_LOOKS)
        )
    present = set(found.classes[found.scores >= rules.threshold].tolist())
    kept = [
        _suppress(found.take(found.classes == c), rules) for c in rules.class_ids if c in present
    ]
    if not kept:
        return found.take(rows[:0])
    found = Candidates(*(torch.cat(column) for column in zip(*kept, strict=True)))
    return found.take(found.scores.argsort(descending=True, stable=True)[: rules.max_detections])


def _with_area(found: Candidates) -> Candidates:
    return found.take((sizes(found.boxes) >= 0.02).all(1))


def _second_look(found: Candidates, rescore: Rescore, limit: int) -> Candidates:
    """The best boxes are scored again where they landed (Gidaris and Komodakis 2015)."""
    best = found.scores.argsort(descending=True, stable=True)[:limit]
    best = best[found.scores[best] >= _LEAST_VOTER]
    scores, boxes = rescore(found.boxes[best], found.classes[best])
    found.scores[best] = (found.scores[best] + scores) / 2
    found.boxes[best] = boxes
    return _with_area(found)


def _suppress(found: Candidates, rules: Selection) -> Candidates:
    """One class's NMS. With `refine`, each survivor becomes the mean of the boxes around it."""
    above = found.take(found.scores >= rules.threshold)
    kept = above.take(nms(above.boxes, above.scores.double(), rules.nms))
    if not rules.refine or rules.nms >= 1:
        return kept
    voters = found.take(found.scores >= _LEAST_VOTER)
    for boxes in kept.boxes[: int((kept.scores >= _LEAST_VOTER).sum())].split(256):
        votes = (iou(boxes, voters.boxes) >= max(_VOTING_IOU, rules.nms)) * voters.scores.double()
        boxes.copy_(votes @ voters.boxes / votes.sum(1, keepdim=True))
    return kept
