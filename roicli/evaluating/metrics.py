"""PASCAL VOC's average precision, and the recall of proposals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from roicli.ops.boxes import iou
from roicli.reading.examples import Example
from roicli.results.types import Array


class Predictions(NamedTuple):
    """One image's detections; `labels` count from 1, as the dataset's do."""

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
    return iou(torch.from_numpy(rows).double(), torch.from_numpy(columns).double()).numpy()


def class_curves(
    examples: Sequence[Example], found: Sequence[Predictions], class_count: int
) -> list[Curve]:
    matched = [
        _match(example, detections) for example, detections in zip(examples, found, strict=True)
    ]
    labels, scores, hits = (np.concatenate(column) for column in zip(*matched, strict=True))
    objects = np.bincount(
        np.concatenate([e.labels[~e.difficult] for e in examples]), minlength=class_count + 1
    )
    order = np.argsort(-scores, kind="stable")
    rows_by_class = (order[labels[order] == label] for label in range(1, class_count + 1))
    return [
        Curve(int(count), scores[rows], hits[rows])
        for count, rows in zip(objects[1:], rows_by_class, strict=True)
    ]


def _match(example: Example, found: Predictions) -> tuple[Array, Array, Array]:
    """Labels, scores and hits of the detections that count: those on difficult objects do not."""
    order = np.argsort(-found.scores, kind="stable")
    boxes, labels, scores = (column[order] for column in found)
    hits, counts = np.zeros(len(boxes), bool), np.ones(len(boxes), bool)
    if len(example.boxes) and len(boxes):
        shares = overlaps(boxes, example.boxes) * (labels[:, None] == example.labels)
        nearest = shares.argmax(1)
        close = np.flatnonzero(shares.max(1) > 0.5)
        counts[close] = ~example.difficult[nearest[close]]
        hits[close[np.unique(nearest[close], return_index=True)[1]]] = True  # the first claim wins
    return labels[counts], scores[counts], hits[counts]


def best_overlaps(example: Example, proposals: Array) -> Array:
    """For each object that is not difficult, its IoU with the nearest proposal."""
    return np.asarray(overlaps(example.boxes[~example.difficult], proposals).max(1, initial=0))
