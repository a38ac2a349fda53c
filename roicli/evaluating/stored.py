"""Detections read back from a file or directory, to be scored."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from roicli.choices import VOC_CLASSES
from roicli.errors import InputError, UsageError
from roicli.evaluating.metrics import Predictions
from roicli.evaluating.report import label_numbers
from roicli.reading.boxes.rows import BoxRows
from roicli.reading.datasets.listing import listed_names
from roicli.reading.datasets.load import rows_by_example
from roicli.reading.examples import Dataset
from roicli.reading.names import CLASS_LIST


def stored_detections(
    dataset: Dataset, path: Path, box_format: str | None, warn: Callable[[str], None]
) -> list[Predictions]:
    class_list = path / CLASS_LIST
    if class_list.is_file():
        box_format = box_format or "yolo"
    entries = rows_by_example(dataset, path, box_format)
    missing = [entry for entry in entries if isinstance(entry, InputError) or entry.failed]
    if len(missing) == len(entries):
        raise UsageError(
            f"{path} has detections for none of this split's images, such as {dataset.photos[0]}"
        )
    if missing:
        warn(
            f"{path} has no result for {len(missing)} of {len(entries)} images; their objects "
            "count as missed"
        )
    numbered = _numbered_classes(dataset, class_list, box_format)
    found, seen = [], set()
    for example, entry in zip(dataset.examples, entries, strict=True):
        rows = BoxRows(str(path)) if isinstance(entry, InputError) or entry.failed else entry
        try:
            boxes = rows.in_pixels(example.width, example.height)
        except InputError as error:
            raise UsageError(f"{example.path}: {error}") from error
        names, scores = [], []
        for row, extra in enumerate(rows.extras or [{}] * len(boxes)):
            if not {"label", "score"} <= set(extra):
                raise UsageError(f"{rows.place(row)} needs a label and a score to be a detection")
            label = extra["label"]
            # In YOLO and COCO a number is never a name, even if the classes are called 1 and 2.
            is_name = str(label) in dataset.classes and rows.box_format not in ("yolo", "xywh")
            if isinstance(label, int) and not (
                is_name or label in numbered or dataset.category_ids
            ):
                raise UsageError(
                    f"{rows.place(row)} has class {label}, but the classes are numbered from "
                    f"{min(numbered, default=0)} to {max(numbered, default=0)}; "
                    "give their names instead"
                )
            names.append(str(label) if is_name else numbered.get(label, str(label)))
            scores.append(extra["score"])
        seen.update(names)
        found.append(
            Predictions(
                boxes, label_numbers(names, dataset, "the detections"), np.array(scores, float)
            )
        )
    labels = np.concatenate([own.labels for own in found])
    if len(labels) and not labels.any():
        raise UsageError(
            f"{path}: no detection has one of the classes {', '.join(dataset.classes)}"
        )
    unknown, absent = seen - set(dataset.classes), set(dataset.classes) - seen
    if unknown and absent:
        warn(f"{path} has no {min(absent)!r}, and its {min(unknown)!r} is not among the labels")
    return found


def _numbered_classes(dataset: Dataset, class_list: Path, box_format: str | None) -> dict[int, str]:
    """What a number means as a label: YOLO counts from 0, COCO has ids, and VOC counts from 1."""
    if class_list.is_file():
        return dict(enumerate(listed_names(class_list)))
    # A small split may lack some of VOC's classes, which must not shift the others.
    is_voc = len(dataset.classes) > 5 and set(dataset.classes) <= set(VOC_CLASSES)
    names = (
        VOC_CLASSES
        if is_voc and list(dataset.classes) == sorted(dataset.classes)
        else dataset.classes
    )
    if box_format == "yolo":
        return dict(enumerate(names))
    return dict(zip(dataset.category_ids, dataset.classes, strict=False)) or dict(
        enumerate(names, start=dataset.first_number)
    )
