"""Detections read back from a file or directory, to be scored."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from roicli.choices import VOC_CLASSES
from roicli.errors import InputError, UsageError, naming
from roicli.evaluating.classes import ClassMatch
from roicli.evaluating.metrics import Predictions
from roicli.evaluating.shifts import check_class_numbers, check_image_ids
from roicli.reading.boxes import BoxRows
from roicli.reading.datasets.listing import listed_names
from roicli.reading.datasets.load import rows_by_example
from roicli.reading.examples import Dataset, Example
from roicli.reading.names import CLASS_LIST
from roicli.reporting import warn
from roicli.results.types import Array


class _Stored(NamedTuple):
    """One image's detections, best first. A class is a name, or a number yet to be looked up."""

    boxes: Array
    classes: list[str | int]
    scores: Array
    is_yolo: bool


def stored_detections(
    dataset: Dataset, path: Path, box_format: str | None, class_map: Mapping[str, str]
) -> tuple[Dataset, list[Predictions]]:
    """The dataset with `class_map` applied, and the detections of each of its images."""
    class_list = path / CLASS_LIST
    listed = listed_names(class_list) if class_list.is_file() else []
    images = _read(dataset, path, box_format)
    boxes = [image.boxes for image in images]
    check_image_ids(path, dataset, boxes)

    is_yolo = any(image.is_yolo for image in images)
    meaning = dict(enumerate(listed)) or _numbered_classes(dataset, is_yolo)
    numbered = {old for old in class_map if old.isdecimal() and old not in dataset.classes}
    meaning |= {int(old): class_map[old] for old in numbered}
    if not (listed or numbered):
        numbers = [[c if isinstance(c, int) else None for c in image.classes] for image in images]
        check_class_numbers(path, dataset, boxes, numbers, meaning)
    seen = {stored for image in images for stored in image.classes}
    # A COCO split may lack categories that its detector knows; other numberings have no gaps.
    unlisted = {stored for stored in seen if isinstance(stored, int)} - meaning.keys()
    if unlisted and not dataset.category_ids:
        raise UsageError(
            f"{path} has class {min(unlisted)}, but the classes are numbered from "
            f"{min(meaning, default=0)} to {max(meaning, default=0)}; give their names instead"
        )
    names = {c: meaning.get(c, str(c)) if isinstance(c, int) else c for c in seen}

    # The detector may know a class that the map names, and have found none of it.
    renames = {old: new for old, new in class_map.items() if old not in numbered}
    predicted = {*names.values(), *renames}
    match = ClassMatch.of(predicted, dataset, renames, "the detections")
    if seen and not any(match.numbers[name] for name in names.values()):
        raise UsageError(
            f"{path}: no detection has one of the classes {', '.join(dataset.classes)}; match "
            "the names with `class_map=`"
        )
    if match.lacking and (strange := [name for name in predicted if not match.numbers[name]]):
        warn(
            f"{path} has no {match.lacking[0]!r}, and its {min(strange)!r} is not among the labels"
        )
    return match.dataset, [
        Predictions(image.boxes, match.labels([names[c] for c in image.classes]), image.scores)
        for image in images
    ]


def _read(dataset: Dataset, path: Path, box_format: str | None) -> list[_Stored]:
    entries = [
        None if isinstance(entry, InputError) or entry.failed else entry
        for entry in rows_by_example(dataset, path, box_format)
    ]
    missing = sum(entry is None for entry in entries)
    if missing == len(entries):
        raise UsageError(
            f"{path} has detections for none of this split's images, such as {dataset.photos[0]}"
        )
    if missing:
        warn(
            f"{path} has no result for {missing} of {len(entries)} images; their objects count "
            "as missed"
        )
    class_names = set(dataset.classes)
    return [
        _of_image(example, rows or BoxRows(str(path)), class_names)
        for example, rows in zip(dataset.examples, entries, strict=True)
    ]


def _of_image(example: Example, rows: BoxRows, class_names: set[str]) -> _Stored:
    with naming(example.path, UsageError):
        boxes = rows.in_pixels(example.width, example.height)
    is_yolo = rows.box_format == "yolo"
    # In YOLO and COCO a number is never a name, even if the classes are called 1 and 2.
    numbers_may_be_names = rows.box_format not in ("yolo", "xywh")
    classes: list[str | int] = []
    for row, extra in enumerate(extras := rows.extras or [{}] * len(boxes)):
        if "label" not in extra or "score" not in extra:
            raise UsageError(f"{rows.place(row)} needs a label and a score to be a detection")
        label = extra["label"]
        is_name = numbers_may_be_names and str(label) in class_names
        classes.append(label if isinstance(label, int) and not is_name else str(label))
    scores = np.array([extra["score"] for extra in extras], float)
    order = np.argsort(-scores, kind="stable")
    return _Stored(boxes[order], [classes[row] for row in order], scores[order], is_yolo)


def _numbered_classes(dataset: Dataset, is_yolo: bool) -> dict[int, str]:
    """What a number means as a label: YOLO counts from 0, COCO has ids, and VOC counts from 1."""
    # A small split may lack some of VOC's classes, which must not shift the others.
    is_voc = len(dataset.classes) > 5 and set(dataset.classes) <= set(VOC_CLASSES)
    is_sorted = list(dataset.classes) == sorted(dataset.classes)
    names = VOC_CLASSES if is_voc and is_sorted else dataset.classes
    if is_yolo:
        return dict(enumerate(names))
    return dict(zip(dataset.category_ids, dataset.classes, strict=False)) or dict(
        enumerate(names, start=dataset.first_number)
    )
