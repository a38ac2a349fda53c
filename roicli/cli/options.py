"""Options that several commands share. Nothing here imports torch."""

import math
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roicli.choices import BoxFormat, PoolMode, Precision
from roicli.errors import UsageError

if TYPE_CHECKING:
    from roicli.reading import sources


def option(*names: str, help: str, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, case_sensitive=False, **more)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help)


Sources = Annotated[
    list[str], argument("SOURCE...", help="Images, videos, directories, or - for standard input.")
]
Data = Annotated[Path, argument("DATA", help="A VOC, COCO, YOLO or keras-frcnn dataset.")]
Split = Annotated[str | None, option(help="A split's name, or a file that lists its images.")]
Proposals = Annotated[
    Path | None, option("--proposals", "-p", help="Your boxes: a file, or a directory of files.")
]
BoxFormatOption = Annotated[
    BoxFormat | None,
    option(
        help=(
            "What bare numbers mean: xyxy (default), xywh, cxcywh, yxyx, xyxy-norm, xywh-norm, "
            "yxyx-norm, yolo, matlab, voc, inclusive, edgeboxes, rois, mot, class-score-xyxy or "
            "class-score-yolo."
        ),
        metavar="NAME",
    ),
]
WeightsFile = Annotated[
    Path | None,
    option("--weights", help="dinov2, or a weights file. Default: the shipped VGG16."),
]
Backbone = Annotated[
    Path | None, option(help="A local copy of the pretrained backbone that the weights build on.")
]
PromptOption = Annotated[
    list[str] | None,
    option(
        help='Your own classes, as in "zebra,fire hydrant", or a file with one on each line.',
        metavar="NAMES",
    ),
]
Siglip = Annotated[
    Path | None, option(help="A local copy of the SigLIP that --prompt uses.", metavar="DIR")
]
Device = Annotated[str, option(help="auto, cpu, cuda or cuda:N.")]
PrecisionOption = Annotated[
    Precision, option(help="auto is the fastest accurate one; fp32 the reference.")
]
Pool = Annotated[
    PoolMode | None,
    option(
        help="pool, align, avg, crop, keras-max or keras-resize. Default: the weights' own.",
        metavar="MODE",
    ),
]
Size = Annotated[
    int | None,
    option(help="Short side in pixels. Default: the weights' own, usually 600.", min=32, max=3000),
]
Threshold = Annotated[float, option(help="Least score of a detection.", min=0, max=1)]
Nms = Annotated[
    float | None, option(help="Overlap (IoU) above which the weaker box goes.", min=0, max=1)
]
MaxDetections = Annotated[int | None, option(help="Most detections in one image.", min=1)]
MaxProposals = Annotated[
    int | None, option(help="Most boxes that the model proposes. Default: 300.", min=1, max=20_000)
]
Classes = Annotated[
    list[str] | None, option(help="Only these classes, as in dog,cat.", metavar="NAMES")
]
ClassMap = Annotated[
    list[str] | None,
    option(help="Classes that mean the same, as in person=pedestrian,bus=car.", metavar="OLD=NEW"),
]
Refine = Annotated[
    bool | None,
    option("--refine/--no-refine", help="Score boxes a second time and let neighbours vote."),
]
Tile = Annotated[bool, option("--tile", help="Look at large images in full-resolution tiles.")]
Every = Annotated[int, option(help="Take every Nth frame of a video.", min=1, metavar="N")]
Resume = Annotated[bool, option("--resume", help="Go on with an interrupted --output.")]
Shard = Annotated[str | None, option(help="Do only share I of N, counted from 0.", metavar="I/N")]
Ray = Annotated[str | None, option(help="A Ray cluster's HOST:PORT, or local.", metavar="ADDRESS")]
Jobs = Annotated[
    int | None, option(help="Images at a time; 1 answers a single image soonest.", min=1, max=256)
]
WeightsOutput = Annotated[Path, option("--output", "-o", help="The weights file to write.")]


def output_path(output: Path | None) -> Path | None:
    """None for standard output, which `-o -` asks for."""
    return None if output == Path("-") else output


def split_names(values: list[str] | None) -> list[str] | None:
    return (
        [name.strip() for value in values for name in value.split(",") if name.strip()]
        if values
        else None
    )


def joined_prompt(values: list[str] | None) -> str | None:
    return ",".join(values) if values else None


def parse_class_map(values: list[str] | None) -> dict[str, str]:
    class_map: dict[str, str] = {}
    for pair in split_names(values) or ():
        old, _, new = map(str.strip, pair.partition("="))
        if not (old and new) or class_map.setdefault(old, new) != new:
            raise UsageError(f"--class-map {pair}: expected OLD=NEW, with each OLD only once")
    return class_map


def open_sources(
    arguments: list[str],
    output: Path | None,
    resume: bool,
    proposals: Path | None = None,
    box_format: str | None = None,
    every: int = 1,
    find_boxes: bool = True,
) -> "sources.Sources":
    """Everything that can be checked before torch is imported."""
    if resume and not output:
        raise UsageError("--resume needs -o, the output to go on with")
    if proposals and not proposals.exists():
        raise UsageError(f"{proposals}: no such file or directory of boxes")
    from roicli.reading import sources

    stdin = sys.stdin.buffer if sys.stdin else None
    return sources.Sources(arguments, stdin, proposals, box_format, every, find_boxes)


def parse_numbers(text: str, name: str) -> list[float]:
    try:
        numbers = [float(part) for part in re.split(r"[,;\s]+", text.strip("[]() "))]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise UsageError(f"{name} {text}: expected numbers with commas between them")
    return numbers


def parse_shard(text: str | None) -> tuple[int, int]:
    index, _, count = (text or "0/1").partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise UsageError(f"--shard {text}: expected I/N with I from 0 to N-1, such as 0/4")
    return int(index), int(count)
