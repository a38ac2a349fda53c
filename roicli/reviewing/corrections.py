"""From findings to the changes that they ask for, once they are seen to fit the dataset."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any, TypeVar

import numpy as np

from roicli.errors import UsageError
from roicli.reading.examples import Dataset, Example, Origin
from roicli.reviewing.findings import Box, Finding, as_box, labels_checksum

Value = TypeVar("Value")
_ROUNDING = 0.51  # pixels: VOC's boxes are whole, and a finding may have been typed


@dataclass
class Corrections:
    """The changes to one image's labels, by the rows of its file. Classes count from 0."""

    example: Example
    origin: Origin
    removed: set[int] = field(default_factory=set)
    relabelled: dict[int, int] = field(default_factory=dict)
    moved: dict[int, Box] = field(default_factory=dict)
    added: dict[Box, int] = field(default_factory=dict)


def corrections_for(dataset: Dataset, findings: Iterable[tuple[str, Finding]]) -> list[Corrections]:
    """`findings` come with their places. One that does not fit the labels refuses them all."""
    images, by_image = _Images(dataset), dict[int, Corrections]()
    numbers = {name: number for number, name in enumerate(dataset.classes)}
    checksums: dict[int, str] = {}
    for place, finding in findings:
        example = dataset.examples[index := images.index(finding.image, place)]
        if index not in by_image:
            assert example.origin
            by_image[index] = Corrections(example, example.origin)
            checksums[index] = labels_checksum(example, dataset.classes)
        if finding.checksum not in (None, checksums[index]):
            raise _other_labels(place, f"those of {example.path} are different now")
        _add(finding, by_image[index], numbers, place)
    return [by_image[index] for index in sorted(by_image)]


def _add(finding: Finding, changes: Corrections, numbers: dict[str, int], place: str) -> None:
    example = changes.example

    def suggested_class() -> int:
        if finding.suggested_label not in numbers:
            raise UsageError(f"{place}: the dataset has no class {finding.suggested_label!r}")
        return numbers[finding.suggested_label]

    def suggested_box() -> Box:
        box = as_box(np.clip(finding.suggested_box or (), 0, (example.width, example.height) * 2))
        if not (box[0] < box[2] and box[1] < box[3]):
            raise UsageError(f"{place}: its suggested_box has no area inside the image")
        return box

    if finding.kind == "missing":
        if _boxes_like(example, suggested_box(), suggested_class()):
            raise _other_labels(place, f"{example.path} has that {finding.suggested_label} already")
        _set_once(changes.added, suggested_box(), suggested_class(), place)
        return
    alike = _boxes_like(example, finding.box, numbers.get(finding.label or "", -1))
    rows = [changes.origin.rows[own] for own in alike if changes.origin.ids[own] == finding.id]
    if not rows:
        raise _other_labels(
            place, f"{example.path} has no such {finding.label} with the id {finding.id}"
        )
    if finding.kind == "wrong-label":
        _set_once(changes.relabelled, rows[0], suggested_class(), place)
    elif finding.kind == "loose":
        _set_once(changes.moved, rows[0], suggested_box(), place)
    else:
        changes.removed.add(rows[-1])


def _boxes_like(example: Example, box: Box | None, number: int) -> list[int]:
    is_near = (np.abs(example.boxes - np.array(box)) <= _ROUNDING).all(1)
    return [int(own) for own in np.flatnonzero(is_near & (example.labels == number + 1))]


def _set_once(changes: dict[Any, Value], key: object, value: Value, place: str) -> None:
    if changes.setdefault(key, value) != value:
        raise UsageError(f"{place} contradicts an earlier finding about the same box; keep one")


def _other_labels(place: str, reason: str) -> UsageError:
    return UsageError(f"{place} was made from other labels: {reason}; review the dataset again")


class _Images:
    """Finds a finding's image, also from another directory or after the dataset was moved."""

    def __init__(self, dataset: Dataset) -> None:
        self._by_path = {os.path.abspath(path): index for index, path in enumerate(dataset.photos)}
        self._by_ending: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for path, index in self._by_path.items():
            for ending in _endings(path):
                self._by_ending[ending].append(index)

    def index(self, name: str, place: str) -> int:
        if (index := self._by_path.get(os.path.abspath(name))) is not None:
            return index
        found = next(filter(None, map(self._by_ending.get, _endings(name))), [])
        if not found:
            raise _other_labels(place, f"{name} is not among these images")
        if len(found) > 1:
            raise UsageError(f"{place}: {name} could mean {len(found)} images; give a longer path")
        return found[0]


def _endings(path: str) -> list[tuple[str, ...]]:
    """The longest first."""
    parts = PureWindowsPath(path).parts  # takes either kind of slash
    return [parts[start:] for start in range(len(parts))]
