"""`roicli.evaluate`, and the quicker score that training takes after each epoch."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roicli.choices import EVALUATION_THRESHOLD
from roicli.errors import UsageError, naming
from roicli.evaluating.classes import ClassMatch
from roicli.evaluating.metrics import Predictions
from roicli.evaluating.plots import check_plot_file, plot_curves
from roicli.evaluating.report import Evaluation, Report, proposal_recall
from roicli.evaluating.stored import stored_detections
from roicli.files import Place, locked
from roicli.reading.datasets.load import VALIDATION_SPLITS, load_dataset, with_proposals
from roicli.reading.examples import Dataset, Example
from roicli.reporting import track, warn
from roicli.results.types import Array, Result
from roicli.text import some

if TYPE_CHECKING:
    from roicli.detector import Detector


def evaluate(
    data: Place,
    *,
    split: str | None = None,
    weights: Place | None = None,
    prompt: Place | Sequence[str] | None = None,
    detections: Place | None = None,
    class_map: Mapping[str, str] | None = None,
    plot: Place | None = None,
    proposals: Place | None = None,
    box_format: str | None = None,
    threshold: float = EVALUATION_THRESHOLD,
    nms: float | None = None,
    max_detections: int | None = None,
    max_proposals: int | None = None,
    refine: bool | None = None,
    pool: str | None = None,
    size: int | None = None,
    tile: bool = False,
    backbone: Place | None = None,
    siglip: Place | None = None,
    device: str = "auto",
    precision: str = "auto",
    jobs: int | None = None,
) -> Report:
    """Measures `weights`, or stored `detections`, on a labelled dataset.

    The keywords are the options of `roicli eval`, and the result is the dict of `--format json`.
    """
    options: dict[str, Any] = {
        "threshold": threshold, "nms": nms, "max_detections": max_detections, "refine": refine,
        "max_proposals": max_proposals, "pool": pool, "size": size, "tile": tile,
        "prompt": prompt, "siglip": siglip,
    }  # fmt: skip
    if detections:
        defaults = {"threshold": EVALUATION_THRESHOLD, "tile": False}
        for name, value in (options | {"weights": weights, "proposals": proposals}).items():
            if value != defaults.get(name):
                raise UsageError(f"`detections=` are scored as they are: leave out `{name}=`")
    if plot:
        check_plot_file(Path(plot))
    renames = {str(old): str(new) for old, new in (class_map or {}).items()}

    with locked(Path(plot)) if plot else nullcontext():
        labels_format = None if detections or proposals else box_format
        dataset = load_dataset(
            Path(data),
            split,
            VALIDATION_SPLITS,
            need_images=not detections,
            box_format=labels_format,
        )
        if detections:
            stored = stored_detections(dataset, Path(detections), box_format, renames)
            evaluation = Evaluation(*stored)
            report = evaluation.report()
        else:
            from roicli.running.model import LoadedModel  # stored detections need no torch

            if proposals:
                dataset = with_proposals(dataset, Path(proposals), box_format)
            model = LoadedModel(weights, backbone, device=device, precision=precision, **options)
            evaluation, report = _of_model(model.detector, dataset, renames, jobs)
        if plot:
            plot_curves(evaluation.curves, Path(plot))
    return report


def check_classes(dataset: Dataset, classes: Sequence[str]) -> None:
    """Raises if a model's `classes` cannot be scored on `dataset`, and warns of any it lacks."""
    _checked_match(classes, dataset, {})


def mean_ap50(dataset: Dataset, results: Iterable[Result]) -> float:
    """The all-point mAP at IoU 0.5 of one result for each example, in the dataset's order."""
    match, predictions = None, []
    for result in results:
        match = match or ClassMatch.of(result.classes[1:], dataset, {}, "the weights")
        predictions.append(_as_predictions(result, match))
    return Evaluation(dataset, predictions).map50


def _of_model(
    detector: "Detector", dataset: Dataset, class_map: Mapping[str, str], jobs: int | None
) -> tuple[Evaluation, Report]:
    match = _checked_match(detector.classes, dataset, class_map, "; see `class_map=`")
    _warn_of_caps(detector, dataset)

    def detect(example: Example) -> tuple[Predictions, Array]:
        with naming(example.path):
            result = detector.detect(example.path, example.proposals, "xyxy")
        return _as_predictions(result, match), result.proposals.boxes

    done = track(detector.map(detect, dataset.examples, jobs), "Images", len(dataset.examples))
    predictions, proposed = zip(*done, strict=True)
    evaluation = Evaluation(match.dataset, predictions)
    recall = proposal_recall(dataset, proposed)
    return evaluation, evaluation.report(match.lacking) | {"proposal_recall": recall}


def _checked_match(
    classes: Sequence[str], dataset: Dataset, class_map: Mapping[str, str], mend: str = ""
) -> ClassMatch:
    match = ClassMatch.of(classes[1:], dataset, class_map, "the weights")
    if match.lacking:
        message = f"the weights know no {some(match.lacking)}"
        if not any(match.numbers.values()):
            raise UsageError(f"{message}; their classes are {some(classes[1:])}{mend}")
        warn(f"{message}, so the AP there is 0{mend}")
    return match


def _warn_of_caps(detector: "Detector", dataset: Dataset) -> None:
    fullest = max(dataset.examples, key=lambda example: len(example.boxes))
    is_capped = fullest.proposals is None and not detector.tile
    if is_capped and len(fullest.boxes) > detector.max_proposals > 0:
        warn(
            f"{fullest.path} has {len(fullest.boxes):,} objects, more than the "
            f"{detector.max_proposals} proposals that are scored; raise `max_proposals=`"
        )


def _as_predictions(result: Result, match: ClassMatch) -> Predictions:
    """Rounded as records are, so that scoring a written file gives the same figures."""
    found = result.detections
    labels = match.labels(found.labels.tolist())
    return Predictions(found.boxes.round(2), labels, found.scores.astype(float).round(6))
