"""The entry points of evaluation."""

from collections.abc import Iterable, Sequence

from roicli.evaluating.report import Evaluation, as_predictions, class_translation, label_numbers
from roicli.reading.examples import Dataset
from roicli.reporting import warn
from roicli.results.types import Result


def check_classes(dataset: Dataset, classes: Sequence[str]) -> None:
    """Raises if a model's `classes` cannot be scored on `dataset`, and warns of any it lacks."""
    class_translation(classes, dataset, warn)


def mean_ap50(dataset: Dataset, results: Iterable[Result]) -> float:
    """The all-point mAP at IoU 0.5 of one result for each example, in the dataset's order."""
    predictions = [
        as_predictions(result, label_numbers(result.classes, dataset, "the weights"))
        for result in results
    ]
    return Evaluation.of(dataset, predictions).map50
