"""`roicli detect` and `roicli propose`."""

import sys
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from roicli.choices import OutputFormat
from roicli.cli import options as o
from roicli.errors import UsageError
from roicli.files import check_writable

if TYPE_CHECKING:
    from roicli.cli.batch import Batch
    from roicli.reading.sources import Sources
    from roicli.writing.journal import Render

_FORMAT_BY_SUFFIX = {".json": "json", ".csv": "csv"}
Output = Annotated[
    Path | None, o.option("--output", "-o", help="Write here, not to standard output.")
]


def detect(
    source: o.Sources,
    proposals: o.Proposals = None,
    box_format: o.BoxFormatOption = None,
    raw: Annotated[
        bool, o.option("--raw", help="Add every proposal's scores, deltas and boxes.")
    ] = False,
    output: Output = None,
    output_format: Annotated[
        OutputFormat | None,
        o.option(
            "--format",
            metavar="NAME",
            help=(
                "jsonl, json, table, coco, csv, voc or yolo. Default: by the suffix of -o, a "
                "table on a terminal, else jsonl."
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
    device: o.Device = "auto",
    precision: o.PrecisionOption = "auto",
    resume: o.Resume = False,
    shard: o.Shard = None,
    jobs: o.Jobs = None,
    ray: o.Ray = None,
) -> None:
    """Score proposals and write detections.

    Example: roicli detect photos/ --draw drawn/ -o found.jsonl
    """
    output = None if output == Path("-") else output
    name = _format_name(output_format or ("coco" if coco_ids else None), output, raw)
    share = o.parse_shard(shard)
    sources = o.open_sources(source, output, resume, proposals, box_format, every)
    per_image = name in ("voc", "yolo")
    if per_image and not output and sources.image_count != 1:
        raise UsageError(f"--format {name} writes a file for each image: give a directory with -o")
    if name == "coco" and sources.has_video:
        raise UsageError("--format coco cannot hold video frames; use jsonl or csv")
    for directory in filter(None, (draw, crops)):
        check_writable(directory)

    from roicli.cli.batch import Batch, Destination, results_directory
    from roicli.reading.names import CLASS_LIST
    from roicli.running.side_files import SideFiles
    from roicli.running.tasks import DetectTask
    from roicli.writing.directories import LabelTree, PictureTree
    from roicli.writing.labels import LABEL_SUFFIXES

    options = {
        "device": device, "precision": precision, "pool": pool, "size": size, "tile": tile,
        "threshold": threshold, "nms": nms, "max_detections": max_detections, "refine": refine,
        "max_proposals": max_proposals, "classes": o.split_names(classes),
    }  # fmt: skip
    batch = Batch(sources, weights, backbone, options, ray, [coco_ids])
    drawings, cut_outs = (
        PictureTree(root, batch.protected, sources.directories) if root else None
        for root in (draw, crops)
    )
    if per_image and output:
        labels = LabelTree(output, batch.protected, taken=[CLASS_LIST])
        files = SideFiles(labels, LABEL_SUFFIXES[name], drawings, cut_outs, share[0])
        if name == "yolo":
            files.common[PurePath(CLASS_LIST)] = _class_list(
                output / CLASS_LIST, batch.detector.classes
            )
        destination = Destination(results_directory(output, sources, share), name)
    else:
        files = SideFiles(drawings=drawings, crops=cut_outs)
        destination = Destination(output, name, _render(name, batch, sources, coco_ids), per_image)
    task = DetectTask(raw, bool(draw), bool(crops), name if per_image else None)
    raise typer.Exit(batch.run(task, destination, files, resume, share, jobs))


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
    """Write the built-in RPN's boxes.

    Example: roicli propose photos/ | roicli detect -
    """
    output = None if output == Path("-") else output
    name = _format_name(output_format, output, raw=False) if output or output_format else "jsonl"
    if name == "csv":
        raise UsageError(f"{output}: propose writes .jsonl or .json")
    share = o.parse_shard(shard)
    sources = o.open_sources(source, output, resume, every=every, find_boxes=False)

    from roicli.cli.batch import Batch, Destination
    from roicli.running.side_files import SideFiles
    from roicli.running.tasks import ProposeTask

    options = {
        "device": device,
        "precision": precision,
        "size": size,
        "tile": tile,
        "max_proposals": max_proposals,
    }
    batch = Batch(sources, weights, backbone, options, ray)
    destination = Destination(output, name, _render(name, batch, sources, None))
    raise typer.Exit(batch.run(ProposeTask(), destination, SideFiles(), resume, share, jobs))


def _class_list(path: Path, classes: tuple[str, ...]) -> bytes:
    content = "".join(f"{label}\n" for label in classes[1:]).encode()
    is_own = any(path.parent.glob("*.roicli*.jsonl*"))
    if path.is_file() and not is_own and path.read_bytes().split() != content.split():
        raise UsageError(f"{path} lists other classes than these weights; choose another --output")
    return content


def _format_name(chosen: str | None, output: Path | None, raw: bool) -> str:
    from roicli.reading.names import is_image_name

    if output and is_image_name(output.name):
        raise UsageError(f"-o {output}: records are text; for a drawn image use --draw DIR")
    if chosen is None and output:
        chosen = _FORMAT_BY_SUFFIX.get(output.suffix.lower(), "jsonl")
    name = chosen or ("table" if sys.stdout.isatty() and not raw else "jsonl")
    if raw and name not in ("jsonl", "json"):
        raise UsageError(f"--raw needs --format jsonl or json, not {name}")
    return name


def _render(
    name: str, batch: "Batch", sources: "Sources", coco_ids: Path | None
) -> "Render | None":
    from roicli.writing import formats, terminal

    if name == "coco":
        from roicli.writing.coco_ids import CocoIds

        ids = CocoIds(batch.detector, coco_ids, sources)
        return partial(formats.coco_results, id_of_image=ids.of_image, category_ids=ids.categories)
    return {
        "json": formats.json_array,
        "csv": formats.csv_table,
        "table": terminal.detection_tables,
    }.get(name)
