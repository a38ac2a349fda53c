"""`roicli info` and `roicli explain`."""

import json
from pathlib import Path
from typing import Annotated, Literal

from roicli.cli import options as o
from roicli.text import printable


def info(
    weights: Annotated[
        Path | None, o.argument("[WEIGHTS]", help="Default: the shipped VOC detector.")
    ] = None,
    output_format: Annotated[
        Literal["text", "json"], o.option("--format", help="json has every field.")
    ] = "text",
    backbone: o.Backbone = None,
    device: o.Device = "auto",
    precision: o.PrecisionOption = "auto",
) -> None:
    """Describe a weights file, and how it would run here.

    Example: roicli info cells.safetensors
    """
    from roicli.tools.info import as_lines, describe

    facts = describe(weights, backbone, device, precision)
    lines = [json.dumps(facts)] if output_format == "json" else as_lines(facts)
    print("\n".join(map(printable, lines)))


def explain(
    image: Annotated[Path, o.argument("IMAGE", help="One photo.")],
    box: Annotated[str, o.option(help="The box, in pixels.", metavar="X1,Y1,X2,Y2")],
    output: Annotated[
        Path | None, o.option("--output", "-o", help="A .png or .jpg picture to write.")
    ] = None,
    pool: o.Pool = None,
    size: o.Size = None,
    weights: o.WeightsFile = None,
    backbone: o.Backbone = None,
    device: o.Device = "auto",
    precision: o.PrecisionOption = "auto",
) -> None:
    """Show one box's cells, bins, scores and delta.

    Example: roicli explain photo.jpg --box 50,40,300,360 -o why.png
    """
    corners = o.parse_numbers(box, "--box")

    from roicli.tools.explain import explain

    explanation = explain(
        image, corners, output, weights=weights, backbone=backbone, device=device,
        precision=precision, pool=pool, size=size,
    )  # fmt: skip
    print("\n".join(explanation.lines()))
