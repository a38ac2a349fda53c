"""`roicli eval`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

from roicli.choices import EVALUATION_THRESHOLD
from roicli.cli import options as o


def evaluate(
    data: o.Data,
    split: o.Split = None,
    weights: o.WeightsFile = None,
    prompt: o.PromptOption = None,
    detections: Annotated[
        Path | None, o.option(help="Score this file or directory of detections, and run no model.")
    ] = None,
    class_map: o.ClassMap = None,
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
    siglip: o.Siglip = None,
    device: o.Device = "auto",
    precision: o.PrecisionOption = "auto",
    jobs: o.Jobs = None,
) -> None:
    """Measure how well detections fit the labels, as mAP.

    Example: roicli eval cells/ --split test --weights cells.safetensors
    """
    from roicli.evaluating.evaluate import evaluate
    from roicli.evaluating.report import as_table

    report = evaluate(
        data, split=split, weights=weights, detections=detections, plot=plot, proposals=proposals,
        class_map=o.parse_class_map(class_map), box_format=box_format, threshold=threshold, nms=nms,
        max_detections=max_detections, max_proposals=max_proposals, refine=refine, pool=pool,
        size=size, tile=tile, backbone=backbone, device=device, precision=precision, jobs=jobs,
        prompt=o.joined_prompt(prompt), siglip=siglip,
    )  # fmt: skip
    sys.stdout.write(json.dumps(report) + "\n" if output_format == "json" else as_table(report))
