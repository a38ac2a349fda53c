"""Noticing stored detections whose ids count differently from the dataset's.

Such a file is valid and would simply score near zero. Its boxes give it away: they sit on the
objects, and the ids fit those objects far better when they are read another way.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from roicli.errors import UsageError
from roicli.evaluating.metrics import overlaps
from roicli.reading.examples import Dataset, Example
from roicli.results.types import Array

_SAMPLE = 500  # images; enough to tell, and it bounds the cost
_TIMES_BETTER = 3


def check_class_numbers(
    path: Path,
    dataset: Dataset,
    boxes: Sequence[Array],
    numbers: Sequence[list[int | None]],
    meaning: dict[int, str],
) -> None:
    """`boxes` and their class `numbers` (None for a name) are each image's, best first."""
    pairs: Counter[tuple[int, str]] = Counter()  # a number, and the class of the object under it
    for index in _sample(len(dataset.examples)):
        example, own = dataset.examples[index], numbers[index]
        for label, row in zip(example.labels, _first_on_each(example, boxes[index]), strict=True):
            if row >= 0 and (number := own[row]) is not None:
                pairs[number, dataset.classes[label - 1]] += 1
    readings = {
        "are one too high": {number + 1: name for number, name in meaning.items()},
        "are one too low": {number - 1: name for number, name in meaning.items()},
        "count its classes from 0": dict(enumerate(meaning.values())),
        "count its classes from 1": dict(enumerate(meaning.values(), start=1)),
    }
    for fault, other in readings.items():
        disputed = [(n, name) for n, name in pairs.elements() if other.get(n) != meaning.get(n)]
        for_other = [(n, name) for n, name in disputed if other.get(n) == name]
        for_given = sum(meaning.get(n) == name for n, name in disputed)
        # One class taken for its neighbour may be an honest mistake; several are not.
        is_systematic = len(set(for_other)) > 1 or any(n not in meaning for n, _ in for_other)
        if is_systematic and len(for_other) > max(_TIMES_BETTER * for_given, len(disputed) / 2):
            number, name = for_other[0]
            raise UsageError(
                f"{path}: its class ids look shifted: for this dataset they {fault}. {number} is "
                f"on objects of {name!r}, but means {meaning.get(number, 'no class')!r}; correct "
                "the ids, or name each with `class_map=`"
            )


def check_image_ids(path: Path, dataset: Dataset, boxes: Sequence[Array]) -> None:
    """`boxes` are each image's, best first."""
    examples = dataset.examples
    by_id = {e.image_id: index for index, e in enumerate(examples) if isinstance(e.image_id, int)}
    ids = list(by_id)
    ids = [ids[index] for index in _sample(len(ids))]

    def objects_found(shift: int) -> int:
        pairs = ((examples[by_id[i]], boxes[by_id[i + shift]]) for i in ids if i + shift in by_id)
        # Only the best boxes: with enough of them, some would fit any image's objects.
        return sum(int((_first_on_each(e, own[: len(e.boxes)]) >= 0).sum()) for e, own in pairs)

    objects, as_given = sum(len(examples[by_id[i]].boxes) for i in ids), objects_found(0)
    for shift, fault in ((1, "high"), (-1, "low")):
        if objects_found(shift) > max(_TIMES_BETTER * as_given, objects / 4, 2):
            raise UsageError(
                f"{path}: its image ids look shifted: each image's boxes fit the objects of its "
                f"neighbour, as if the ids were one too {fault}; correct them"
            )


def _sample(count: int) -> range:
    return range(0, count, count // _SAMPLE + 1)


def _first_on_each(example: Example, boxes: Array) -> Array:
    """For each object, the row of the first box that sits on it, or -1."""
    if not len(boxes):
        return np.full(len(example.boxes), -1)
    sits_on = overlaps(example.boxes, boxes) > 0.5
    return np.where(sits_on.any(1), sits_on.argmax(1), -1)
