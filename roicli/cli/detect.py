"""`roicli detect` and `roicli propose`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from roicli.cli import options as o
from roicli.cli.printing import exit_with_summary, print_results
from roicli.errors import UsageError

Output = Annotated[
    Path | None, o.option("--output", "-o", help="Write here, not to standard output.")
]


def detect(
    source: o.Sources,
    proposals: o.Proposals = None,
    box_format: o.BoxFormatOption = None,
    prompt: o.PromptOption = None,
    raw: Annotated[
        bool, o.option("--raw", help="Add every proposal's scores, deltas and boxes.")
    ] = False,
    output: Output = None,
    output_format: Annotated[
        str | None,
        o.option(
            "--format",
            metavar="NAME",
            help=(
                "jsonl, json, table, csv, coco, coco-dataset, label-studio, voc or yolo. Default: "
                "by the suffix of -o, a table on a terminal, else jsonl."
            ),
        ),
    ] = None,
    draw: Annotated[Path | None, o.option(help="Write drawn images here.", metavar="DIR")] = None,
    crops: Annotated[
        Path | None, o.option(help="Write each detection's cut-out here.", metavar="DIR")
    ] = None,
    coco_ids: Annotated[
        Path | None, o.option(help="COCO annotations whose ids --format coco should use.")
    ] = None,
    class_map: o.ClassMap = None,
    threshold: o.Threshold = 0.5,
    nms: o.Nms = None,
    max_detections: o.MaxDetections = None,
    classes: o.Classes = None,
    max_proposals: o.MaxProposals = None,
    refine: o.Refine = None,
    pool: o.Pool = None,
    size: o.Size = None,
    tile: o.Tile = False,
    every: o.Every = 1,
    weights: o.WeightsFile = None,
    backbone: o.Backbone = None,
    siglip: o.Siglip = None,
    device: o.Device = "auto",
    precision: o.PrecisionOption = "auto",
    resume: o.Resume = False,
    shard: o.Shard = None,
    jobs: o.Jobs = None,
    ray: o.Ray = None,
) -> None:
    """Find the objects in images or videos.

    Example: roicli detect photos/ --draw drawn/ -o found.jsonl
    """
    output = o.output_path(output)
    share = o.parse_shard(shard)
    sources = o.open_sources(source, output, resume, proposals, box_format, every)

    from roicli.running.outputs import Outputs
    from roicli.writing.formats import DETECTION_FORMATS, choose_format

    for_a_person = not output and not raw and sys.stdout.isatty()
    name = output_format or ("coco" if coco_ids else "table" if for_a_person else None)
    chosen = choose_format(DETECTION_FORMATS, name, output)
    if raw and not chosen.holds_raw:
        raise UsageError(f"--raw needs --format jsonl or json, not {chosen.name}")
    outputs = Outputs(
        chosen, output, resume, share, draw, crops, coco_ids, o.parse_class_map(class_map)
    )
    outputs.check(sources)

    from roicli.running.job import run_job
    from roicli.running.model import LoadedModel
    from roicli.running.tasks import DetectTask

    model = LoadedModel(
        weights, backbone, ray, device=device, precision=precision, pool=pool, size=size, tile=tile,
        threshold=threshold, nms=nms, max_detections=max_detections, refine=refine,
        max_proposals=max_proposals, classes=o.split_names(classes),
        prompt=o.joined_prompt(prompt), siglip=siglip,
    )  # fmt: skip
    task = DetectTask(chosen, raw, bool(draw), bool(crops))
    tally = run_job(task, sources, model, outputs, jobs, print_results)
    on_a_terminal = sys.stdout.isatty() or sys.stderr.isatty()
    exit_with_summary(tally, task.noun, model.limits() if on_a_terminal and not prompt else None)


def propose(
    source: o.Sources,
    output: Output = None,
    output_format: Annotated[
        Literal["jsonl", "json"] | None,
        o.option("--format", help="Default: by the suffix of -o, else jsonl."),
    ] = None,
    max_proposals: o.MaxProposals = None,
    size: o.Size = None,
    tile: o.Tile = False,
    every: o.Every = 1,
    weights: o.WeightsFile = None,
    backbone: o.Backbone = None,
    device: o.Device = "auto",
    precision: o.PrecisionOption = "auto",
    resume: o.Resume = False,
    shard: o.Shard = None,
    jobs: o.Jobs = None,
    ray: o.Ray = None,
) -> None:
    """Write the boxes that may hold an object, with no classes.

    Example: roicli propose photos/ | roicli detect -
    """
    output = o.output_path(output)
    share = o.parse_shard(shard)
    sources = o.open_sources(source, output, resume, every=every, find_boxes=False)

    from roicli.running.outputs import Outputs
    from roicli.writing.formats import DETECTION_FORMATS, choose_format

    outputs = Outputs(
        choose_format(DETECTION_FORMATS, output_format, output), output, resume, share
    )
    if not outputs.format.holds_raw:
        raise UsageError(f"{output}: propose writes .jsonl or .json")
    outputs.check(sources)

    from roicli.running.job import run_job
    from roicli.running.model import LoadedModel
    from roicli.running.tasks import ProposeTask

    model = LoadedModel(
        weights, backbone, ray, device=device, precision=precision, size=size, tile=tile,
        max_proposals=max_proposals,
    )  # fmt: skip
    task = ProposeTask()
    exit_with_summary(run_job(task, sources, model, outputs, jobs, print_results), task.noun)
