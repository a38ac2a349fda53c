"""A dataset's detections, scored."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from roicli.errors import UsageError
from roicli.evaluating.metrics import Curve, Predictions, best_overlaps, class_curves
from roicli.reading.examples import Dataset
from roicli.results.types import Array, Result

_WORKING_THRESHOLD = 0.5  # `detect`'s default


@dataclass(frozen=True)
class Evaluation:
    """`curves` has the classes with at least one object. Means are over those."""

    curves: dict[str, Curve]
    stray_scores: Array  # of detections in the other classes

    @classmethod
    def of(cls, dataset: Dataset, found: Sequence[Predictions]) -> "Evaluation":
        curves = dict(
            zip(
                dataset.classes,
                class_curves(dataset.examples, found, len(dataset.classes)),
                strict=True,
            )
        )
        if not any(curve.objects for curve in curves.values()):
            raise UsageError("this split has no labelled objects to score against")
        stray = [curve.scores for curve in curves.values() if not curve.objects]
        return cls(
            {name: curve for name, curve in curves.items() if curve.objects},
            np.concatenate([[], *stray]),
        )

    @property
    def map50(self) -> float:
        return float(np.mean([curve.all_point_ap for curve in self.curves.values()]))

    def report(self) -> dict[str, Any]:
        curves = self.curves.values()
        hits = np.concatenate([curve.hits[curve.scores >= _WORKING_THRESHOLD] for curve in curves])
        shown = len(hits) + int((self.stray_scores >= _WORKING_THRESHOLD).sum())
        return {
            "map50": self.map50,
            "map50_voc07": float(np.mean([curve.voc07_ap for curve in curves])),
            "per_class": {name: curve.all_point_ap for name, curve in self.curves.items()},
            "per_class_voc07": {name: curve.voc07_ap for name, curve in self.curves.items()},
            "objects": {name: curve.objects for name, curve in self.curves.items()},
            "precision": float(hits.sum() / max(shown, 1)),
            "recall": float(hits.sum() / sum(curve.objects for curve in curves)),
        }


def label_numbers(names: Sequence[str], dataset: Dataset, whose: str) -> Array:
    """The dataset's number for each name, or 0 where it has no such class."""
    numbers = {name: number for number, name in enumerate(dataset.classes, start=1)}
    folded = {name.casefold(): name for name in numbers}
    for name in names:
        if name not in numbers and name.casefold() in folded:
            raise UsageError(
                f"{whose} say {name!r} where the labels say {folded[name.casefold()]!r}; use one "
                "spelling"
            )
    return np.array([numbers.get(name, 0) for name in names], np.int64)


def class_translation(
    classes: Sequence[str], dataset: Dataset, warn: Callable[[str], None]
) -> Array:
    """From a model's class ids to the dataset's numbers."""
    numbers = label_numbers(classes, dataset, "the weights")
    used = {dataset.classes[label - 1] for example in dataset.examples for label in example.labels}
    if unknown := sorted(used - set(classes)):
        message = f"the weights know no {', '.join(unknown)}"
        if not numbers.any():
            raise UsageError(f"{message}; their classes are {', '.join(classes[1:])}")
        warn(f"{message}, so the AP there is 0")
    return numbers


def as_predictions(result: Result, translation: Array) -> Predictions:
    """Rounded as records are, so that scoring a written file gives the same figures."""
    found = result.detections
    return Predictions(
        found.boxes.round(2), translation[found.class_ids], found.scores.astype(float).round(6)
    )


def proposal_recall(dataset: Dataset, proposals: Sequence[Array]) -> dict[str, float]:
    best = np.concatenate(
        [best_overlaps(*pair) for pair in zip(dataset.examples, proposals, strict=True)]
    )
    return {str(level): float((best >= level).mean()) for level in (0.5, 0.7)}


def coco_ap(dataset: Dataset, found: Sequence[Predictions]) -> float:
    """COCO's mean over IoU 0.5 to 0.95. Difficult objects are ignored as its crowds are."""
    from faster_coco_eval import COCO, COCOeval_faster

    def entries(
        image: int, boxes: Array, labels: Array, field: str, values: Array
    ) -> list[dict[str, Any]]:
        sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
        return [
            {
                "image_id": image,
                "category_id": label,
                "bbox": box,
                "area": box[2] * box[3],
                field: value,
            }
            for box, label, value in zip(sized, labels.tolist(), values.tolist(), strict=True)
            if label
        ]

    truths, detections = [], []
    for image, (example, own) in enumerate(zip(dataset.examples, found, strict=True), start=1):
        truths += entries(
            image, example.boxes, example.labels, "iscrowd", example.difficult.astype(int)
        )
        detections += entries(image, own.boxes, own.labels, "score", own.scores)
    if not detections:
        return 0.0
    labels = COCO(
        {
            "images": [{"id": image} for image in range(1, len(found) + 1)],
            "categories": [{"id": number} for number in range(1, len(dataset.classes) + 1)],
            "annotations": [truth | {"id": number} for number, truth in enumerate(truths, start=1)],
        }
    )
    scorer = COCOeval_faster(
        labels, labels.loadRes(detections), "bbox", print_function=logging.getLogger(__name__).debug
    )
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return float(scorer.stats[0])
