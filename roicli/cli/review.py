"""`roicli review`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from roicli.choices import DINOV2, REVIEW_THRESHOLD
from roicli.cli import options as o
from roicli.cli.printing import print_results
from roicli.errors import UsageError


def review(
    data: o.Data,
    split: Annotated[
        str | None, o.option(help="A split's name, or a file that lists its images. Default: all.")
    ] = None,
    output: Annotated[
        Path | None,
        o.option(
            "--output", "-o", help="Write here: .html, .csv or .jsonl. With --apply, a directory."
        ),
    ] = None,
    output_format: Annotated[
        str | None,
        o.option(
            "--format",
            metavar="NAME",
            help=(
                "jsonl, json, table, csv or html. Default: by the suffix of -o, a table on a "
                "terminal, else jsonl."
            ),
        ),
    ] = None,
    apply: Annotated[
        Path | None,
        o.option(help="Write a copy of the labels with these findings mended.", metavar="FINDINGS"),
    ] = None,
    threshold: Annotated[
        float, o.option(help="Least confidence of a finding.", min=0, max=1)
    ] = REVIEW_THRESHOLD,
    box_format: o.BoxFormatOption = None,
    weights: Annotated[str, o.option(help="dinov2, or weights trained from it.")] = DINOV2,
    backbone: o.Backbone = None,
    size: o.Size = None,
    cache: Annotated[
        bool, o.option("--cache/--no-cache", help="Keep what was seen in each image on disk.")
    ] = True,
    device: o.Device = "auto",
    precision: o.PrecisionOption = "auto",
    jobs: o.Jobs = None,
) -> None:
    """Find the wrong labels in a dataset, and correct them.

    Example: roicli review cells/ -o report.html
    """
    from roicli.reviewing.documents import FORMATS, choose_format
    from roicli.reviewing.review import apply_findings, find_mistakes

    output = o.output_path(output)
    if apply:
        if output_format:
            raise UsageError("--apply keeps the dataset's own format; leave out --format")
        apply_findings(data, apply, output, split, box_format)
        return
    for_a_person = not output and sys.stdout.isatty()
    name = choose_format(output_format or ("table" if for_a_person else None), output)
    found = find_mistakes(
        data, split, output, name, threshold, box_format, weights, backbone, cache, jobs,
        size=size, device=device, precision=precision,
    )  # fmt: skip
    if not output:
        print_results(FORMATS[name](found))
    raise typer.Exit(int(bool(found.failed)))
