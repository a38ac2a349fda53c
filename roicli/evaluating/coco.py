"""COCO's average precision, over IoU 0.5 to 0.95."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from roicli.environment import import_without_trace
from roicli.evaluating.metrics import Predictions, rows_by_class
from roicli.reading.examples import Dataset
from roicli.reporting import note
from roicli.results.types import Array

_USUAL_CAP = 100  # detections that COCO counts for each image and class


def coco_aps(dataset: Dataset, predictions: Sequence[Predictions]) -> dict[str, float]:
    """The AP of each class that has objects. Difficult objects are ignored as crowds are.

    Classes are scored one at a time: together, the scorer keeps a table of every image by every
    class, which takes gigabytes for a large vocabulary.
    """
    examples, class_count = dataset.examples, len(dataset.classes)
    truths = _table([(example.boxes, example.difficult) for example in examples])
    detections = _table([(own.boxes, own.scores) for own in predictions])
    true_rows = rows_by_class(np.concatenate([e.labels for e in examples]), class_count)
    found_rows = rows_by_class(np.concatenate([own.labels for own in predictions]), class_count)
    cap, most = _USUAL_CAP, max(np.bincount(e.labels).max(initial=0) for e in examples)
    if most > _USUAL_CAP:
        cap = max(cap, *(len(own.scores) for own in predictions))
        note(
            f"an image has {most:,} objects of one class, so COCO's AP counts every detection "
            f"here, not its usual {_USUAL_CAP} for each image and class"
        )
    return {
        name: _class_ap(truths[true], detections[found], cap) if len(found) else 0.0
        for name, true, found in zip(dataset.classes, true_rows, found_rows, strict=True)
        if not truths[true, -1].all()
    }


def _table(images: list[tuple[Array, Array]]) -> Array:
    """Rows of image number, x, y, width, height and one more value."""
    numbers = np.repeat(np.arange(1, len(images) + 1), [len(boxes) for boxes, _ in images])
    boxes, values = (np.concatenate(column) for column in zip(*images, strict=True))
    return np.column_stack([numbers, boxes[:, :2], boxes[:, 2:] - boxes[:, :2], values])


def _class_ap(truths: Array, detections: Array, cap: int) -> float:
    import_without_trace("faster_coco_eval")  # it imports OpenCV, which sets LD_LIBRARY_PATH
    from faster_coco_eval import COCO, COCOeval_faster

    def entries(rows: Array, field: str, kind: type) -> list[dict[str, Any]]:
        return [
            {"id": number, "image_id": int(image), "category_id": 1}
            | {"bbox": box, "area": box[2] * box[3], field: kind(value)}
            for number, (image, *box, value) in enumerate(rows.tolist(), start=1)
        ]

    images = np.union1d(truths[:, 0], detections[:, 0]).astype(int).tolist()
    labels = COCO(
        {
            "images": [{"id": image} for image in images],
            "categories": [{"id": 1}],
            "annotations": entries(truths, "iscrowd", int),
        }
    )
    found = labels.loadRes(entries(detections, "score", float))
    scorer = COCOeval_faster(
        labels, found, "bbox", print_function=logging.getLogger("faster_coco_eval").debug
    )
    scorer.params.maxDets, scorer.params.areaRng = [cap], [[0, float("inf")]]
    scorer.evaluate()
    scorer.accumulate()
    return float(np.mean(scorer.eval["precision"]))
