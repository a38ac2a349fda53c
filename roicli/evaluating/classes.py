"""Putting a detector's classes and a dataset's on common terms."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from roicli.errors import UsageError
from roicli.reading.examples import Dataset
from roicli.results.class_names import match_classes
from roicli.results.types import Array


@dataclass(frozen=True)
class ClassMatch:
    """A `dataset` with the class map applied, and its number for each predicted class's name.

    The number is 0 where it has no such class. `lacking` are its classes that have objects and
    that nothing predicts.
    """

    dataset: Dataset
    numbers: dict[str, int]
    lacking: list[str]

    @classmethod
    def of(
        cls, predicted: Collection[str], dataset: Dataset, class_map: Mapping[str, str], whose: str
    ) -> "ClassMatch":
        of_predicted, of_labelled = match_classes(predicted, dataset.classes, class_map)
        dataset = _renamed(dataset, of_labelled)
        numbers = {name: number for number, name in enumerate(dataset.classes, start=1)}
        folded = {name.casefold(): name for name in numbers}
        for name in of_predicted.values():
            if name not in numbers and (label := folded.get(name.casefold())):
                raise UsageError(
                    f"{whose} say {name!r} where the labels say {label!r}; use one spelling, or "
                    "match them with `class_map=`"
                )
        used = np.unique(np.concatenate([example.labels for example in dataset.examples]))
        lacking = {dataset.classes[label - 1] for label in used} - set(of_predicted.values())
        numbers = {old: numbers.get(new, 0) for old, new in of_predicted.items()}
        return cls(dataset, numbers, sorted(lacking))

    def labels(self, names: Sequence[str]) -> Array:
        return np.array([self.numbers[name] for name in names], np.int64)


def _renamed(dataset: Dataset, new_names: dict[str, str]) -> Dataset:
    classes = tuple(dict.fromkeys(new_names.values()))
    if classes == dataset.classes:
        return dataset
    numbers = np.array([0, *(classes.index(name) + 1 for name in new_names.values())])
    examples = [replace(example, labels=numbers[example.labels]) for example in dataset.examples]
    return replace(dataset, classes=classes, examples=examples, category_ids=())
