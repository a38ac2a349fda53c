"""PASCAL VOC's average precision, and the recall of proposals.

It is all NumPy, so that scoring stored detections does not wait for torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roicli.reading.examples import Example
from roicli.results.types import Array

_TINY = 1e-12  # keeps two boxes without area from dividing by zero


class Predictions(NamedTuple):
    """One image's detections; `labels` are the dataset's numbers from 1, or 0 for none."""

    boxes: Array
    labels: Array
    scores: Array


@dataclass(frozen=True)
class Curve:
    """One class's detections, best first. `objects` counts those that are not difficult."""

    objects: int
    scores: Array
    hits: Array

    @property
    def recall(self) -> Array:
        return np.asarray(np.cumsum(self.hits) / max(self.objects, 1))

    @property
    def precision(self) -> Array:
        return np.asarray(np.cumsum(self.hits) / np.arange(1, len(self.hits) + 1))

    @property
    def all_point_ap(self) -> float:
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        return float(np.diff(self.recall, prepend=0) @ envelope)

    @property
    def voc07_ap(self) -> float:
        # The float steps are py-faster-rcnn's: .3, .6 and .7 lie just above those values.
        recall, precision = self.recall, self.precision
        return float(
            np.mean([precision[recall >= step].max(initial=0) for step in np.arange(0, 1.1, 0.1)])
        )


def overlaps(rows: Array, columns: Array) -> Array:
    """IoU. VOC adds 1 to its inclusive widths; our boxes are continuous, so they need none."""
    shared = _shared_areas(rows, columns)
    return np.asarray(shared / np.maximum(_areas(rows)[:, None] + _areas(columns) - shared, _TINY))


def _shared_areas(rows: Array, columns: Array) -> Array:
    one, other = rows.astype(float)[:, None], columns.astype(float)
    sides = np.minimum(one[..., 2:], other[:, 2:]) - np.maximum(one[..., :2], other[:, :2])
    return np.asarray(sides.clip(0).prod(-1))


def _areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:].astype(float) - boxes[:, :2]).prod(1))


def rows_by_class(labels: Array, class_count: int) -> list[Array]:
    """For each class from 1 on, the rows that have it, in their order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.searchsorted(labels[order], np.arange(1, class_count + 1)))[1:]


def class_curves(
    examples: Sequence[Example], predictions: Sequence[Predictions], class_count: int
) -> list[Curve]:
    matched = [_match(*pair) for pair in zip(examples, predictions, strict=True)]
    labels, scores, hits = (np.concatenate(column) for column in zip(*matched, strict=True))
    objects = np.bincount(
        np.concatenate([e.labels[~e.difficult] for e in examples]), minlength=class_count + 1
    )
    order = np.argsort(-scores, kind="stable")
    return [
        Curve(int(count), scores[order[rows]], hits[order[rows]])
        for count, rows in zip(objects[1:], rows_by_class(labels[order], class_count), strict=True)
    ]


def _match(example: Example, predictions: Predictions) -> tuple[Array, Array, Array]:
    """Labels, scores and hits of the detections that count.

    One on a difficult object does not, nor a miss that lies mostly inside a crowd of its class.
    """
    order = np.argsort(-predictions.scores, kind="stable")
    boxes, labels, scores = (column[order] for column in predictions)
    hits, counts = np.zeros(len(boxes), bool), np.ones(len(boxes), bool)
    if len(example.boxes) and len(boxes):
        same_class, crowd = labels[:, None] == example.labels, example.crowd
        shares = overlaps(boxes, example.boxes) * (same_class & ~crowd)
        nearest = shares.argmax(1)
        close = np.flatnonzero(shares.max(1) > 0.5)
        counts[close] = ~example.difficult[nearest[close]]
        hits[close[np.unique(nearest[close], return_index=True)[1]]] = True  # the first claim wins
        inside = _shared_areas(boxes, example.boxes[crowd]) > _areas(boxes)[:, None] / 2
        counts &= hits | ~(inside & same_class[:, crowd]).any(1)
    return labels[counts], scores[counts], hits[counts]


def best_overlaps(example: Example, proposals: Array) -> Array:
    """For each object that is not difficult, its IoU with the nearest proposal."""
    return np.asarray(overlaps(example.boxes[~example.difficult], proposals).max(1, initial=0))
