"""`roicli eval`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from roicli.choices import EVALUATION_THRESHOLD
from roicli.cli import options as o
from roicli.errors import InputError, UsageError
from roicli.extras import require
from roicli.files import Protected, check_output_file
from roicli.writing.tables import table
from roicli.writing.terminal import progress, warn

if TYPE_CHECKING:
    from roicli.detector import Detector
    from roicli.evaluating.metrics import Predictions
    from roicli.reading.examples import Dataset, Example
    from roicli.results.types import Array


def evaluate(
    data: o.Data,
    split: o.Split = None,
    weights: o.WeightsFile = None,
    detections: Annotated[
        Path | None, o.option(help="Score this file or directory of detections, and run no model.")
    ] = None,
    output_format: Annotated[
        Literal["table", "json"], o.option("--format", help="json gives fractions.")
    ] = "table",
    plot: Annotated[
        Path | None, o.option(help="Draw precision-recall curves to this .png, .svg or .pdf.")
    ] = None,
    proposals: o.Proposals = None,
    box_format: o.BoxFormatOption = None,
    threshold: o.Threshold = EVALUATION_THRESHOLD,
    nms: o.Nms = None,
    max_detections: o.MaxDetections = None,
    max_proposals: o.MaxProposals = None,
    refine: o.Refine = None,
    pool: o.Pool = None,
    size: o.Size = None,
    tile: o.Tile = False,
    backbone: o.Backbone = None,
    device: o.Device = "auto",
    precision: o.PrecisionOption = "auto",
    jobs: o.Jobs = None,
) -> None:
    """Measure mAP on a labelled dataset.

    Example: roicli eval cells/ --split test --weights cells.safetensors
    """
    of_a_model = {
        "weights": weights, "proposals": proposals, "refine": refine, "pool": pool, "size": size,
        "nms": nms, "max-detections": max_detections, "max-proposals": max_proposals,
        "threshold": threshold != EVALUATION_THRESHOLD or None, "tile": tile or None,
    }  # fmt: skip
    if detections and (given := [name for name, value in of_a_model.items() if value is not None]):
        raise UsageError(f"--detections are scored as they are: leave out --{given[0]}")
    if plot:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError(f"--plot {plot}: the name must end in .png, .svg or .pdf")
        check_output_file(plot)
        require("matplotlib", "plots")

    from roicli.reading.datasets.load import VALIDATION_SPLITS, load_dataset, with_proposals

    dataset = load_dataset(data, split, VALIDATION_SPLITS)

    from roicli.detector import Detector
    from roicli.evaluating.plots import plot_curves
    from roicli.evaluating.report import Evaluation, coco_ap, proposal_recall
    from roicli.evaluating.stored import stored_detections
    from roicli.running.model import warn_if_untrained_mode

    if plot:
        Protected(dataset.photos).check(plot)
    more = {}
    if detections:
        found = stored_detections(dataset, detections, box_format, warn)
    else:
        dataset = with_proposals(dataset, proposals, box_format) if proposals else dataset
        detector = Detector(
            weights, backbone=backbone, device=device, precision=precision, pool=pool, size=size,
            threshold=threshold, nms=nms, max_detections=max_detections,
            max_proposals=max_proposals, refine=refine, tile=tile,
        )  # fmt: skip
        warn_if_untrained_mode(detector.spec, detector.pool)
        found, proposed = _detect(detector, dataset, jobs)
    evaluation = Evaluation.of(dataset, found)
    if not detections:
        more["proposal_recall"] = proposal_recall(dataset, proposed)
    report = {"images": len(found), "map": coco_ap(dataset, found), **evaluation.report(), **more}
    sys.stdout.write(json.dumps(report) + "\n" if output_format == "json" else _as_table(report))
    if plot:
        plot_curves(evaluation.curves, plot)


def _detect(
    detector: "Detector", dataset: "Dataset", jobs: int | None
) -> "tuple[list[Predictions], list[Array]]":
    from roicli.evaluating.report import as_predictions, class_translation

    translation = class_translation(detector.classes, dataset, warn)

    def work(example: "Example") -> "tuple[Predictions, Array]":
        try:
            result = detector.detect(example.path, example.proposals, "xyxy")
        except InputError as error:
            raise InputError(f"{example.path}: {error}") from error
        return as_predictions(result, translation), result.proposals.boxes

    found, proposed = [], []
    with progress("Images", len(dataset.examples)) as advance:
        for detections, boxes in detector.map(work, dataset.examples, jobs):
            found.append(detections)
            proposed.append(boxes)
            advance()
    return found, proposed


def _as_table(report: dict[str, Any]) -> str:
    def percent(value: float) -> str:
        return f"{100 * value:.1f}"

    rows = [
        (name, count, percent(report["per_class"][name]), percent(report["per_class_voc07"][name]))
        for name, count in report["objects"].items()
    ]
    rows.append(("mean", "", percent(report["map50"]), percent(report["map50_voc07"])))
    lines = [
        f"COCO AP (IoU 0.5 to 0.95): {percent(report['map'])}",
        f"At score 0.5: precision {percent(report['precision'])}, recall "
        f"{percent(report['recall'])}",
        *(
            f"Proposal recall at IoU {level}: {percent(value)}"
            for level, value in report.get("proposal_recall", {}).items()
        ),
    ]
    return table(rows, ("class", "objects", "AP@0.5", "VOC07 AP")) + "\n" + "\n".join(lines) + "\n"
