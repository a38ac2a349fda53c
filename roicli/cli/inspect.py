"""`roicli info` and `roicli explain`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from roicli.cli import options as o
from roicli.errors import InputError, UsageError
from roicli.files import Protected, check_output_file, replacing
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
    from roicli.model.hardware import choose_device, choose_precision
    from roicli.model.imagenet import HUB_REPOSITORY
    from roicli.model.storage import FORMAT_VERSION, load_weights, shipped_weights

    model, chosen = load_weights(weights, backbone), choose_device(device)
    facts: dict[str, Any] = {
        "file": str(weights or shipped_weights()),
        "format_version": FORMAT_VERSION,
        "device": str(chosen),
        "precision": choose_precision(precision, chosen, model),
        "backbone": "VGG16, "
        + (f"with layers from {HUB_REPOSITORY}" if model.borrowed else "in this file"),
        **asdict(model.spec),
        "layers": {
            name: [list(factor.weight.shape) for factor in layer]
            for name, layer in model.layers.items()
        },
    }
    if output_format == "json":
        print(json.dumps(facts))
        return
    factorised = [name for name, layer in facts.pop("layers").items() if len(layer) > 1]
    facts["factorised"] = factorised
    if facts["rpn"]:
        facts["rpn"]["anchors"] = len(facts["rpn"]["anchors"])
    steps = [(step.pop("step", "step"), step) for step in facts.pop("history")]
    for name, value in (*facts.items(), *steps):
        print(printable(f"{name.replace('_', ' '):<15}{_plain(value)}"))


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name.replace('_', ' ')} {_plain(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_plain, value)) or "none"
    return (
        {None: "none", True: "yes", False: "no"}[value]
        if value is None or isinstance(value, bool)
        else str(value)
    )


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
    if len(corners) != 4 or corners[2] <= corners[0] or corners[3] <= corners[1]:
        raise UsageError(f"--box {box}: expected x1,y1,x2,y2 with x1 < x2 and y1 < y2")
    if output:
        if output.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            raise UsageError(f"-o {output}: the name must end in .png or .jpg")
        check_output_file(output)

    import torch

    from roicli.detector import Detector
    from roicli.model.encoded import EncodedImage, pooling_rule
    from roicli.ops.pooling import bin_cells
    from roicli.running.model import warn_if_untrained_mode
    from roicli.writing.drawing import encode_picture
    from roicli.writing.explanation import Explanation

    if output:
        Protected([image, weights, backbone]).check(output)
    detector = Detector(
        weights, backbone=backbone, device=device, precision=precision, pool=pool, size=size
    )
    warn_if_untrained_mode(detector.spec, detector.pool)
    try:
        photo = detector.read(image)
    except InputError as error:
        raise InputError(f"{image}: {error}") from error
    scene = detector.encode(photo)
    result = scene.detect([corners], "xyxy")
    if result.proposals.skipped[0]:
        raise UsageError(f"--box {box} lies outside the {photo.width}x{photo.height} image")
    encoded, rule = scene.encoded, pooling_rule(detector.spec, detector.pool)
    assert isinstance(encoded, EncodedImage)
    cells = encoded.cells(torch.from_numpy(result.proposals.boxes))[0].tolist()
    rows, columns = (
        bin_cells(rule, cells[1 - axis], cells[3 - axis], encoded.map_hw[axis]) for axis in (0, 1)
    )
    explanation = Explanation(
        result, detector.pool, cells, rows, columns, encoded.maps[0].float().mean(0).cpu().numpy()
    )
    print("\n".join(explanation.lines()))
    if output:
        with replacing(output) as temporary:
            temporary.write_bytes(encode_picture(explanation.picture(photo.pixels), output.suffix))
