"""`roicli convert`, `compress`, `average` and `export`: one model file from others."""

from pathlib import Path
from typing import Annotated

from roicli.cli import options as o
from roicli.errors import UsageError

Rank = Annotated[
    str | None, o.option(help="Ranks for fc6 and fc7, such as 1024,256.", metavar="FC6,FC7")
]


def convert(
    checkpoint: Annotated[
        Path, o.argument("CHECKPOINT", help="A .caffemodel, .ckpt, .hdf5 or .pth file.")
    ],
    output: o.WeightsOutput,
    family: Annotated[
        str | None,
        o.option("--from", help="The family, where the keys do not tell.", metavar="NAME"),
    ] = None,
    class_names: Annotated[
        str | None,
        o.option(help="Names as in cat,dog, or a file with one a line.", metavar="NAMES"),
    ] = None,
    config: Annotated[
        Path | None,
        o.option(help="keras-frcnn's config. Default: config.pickle beside the checkpoint."),
    ] = None,
    anchor_sizes: Annotated[
        str | None, o.option(help="In pixels, if not 128,256,512.", metavar="SIZES")
    ] = None,
    anchor_ratios: Annotated[
        str | None,
        o.option(
            help="keras-frcnn's anchor_box_ratios, as in 1:1,1:2,2:1, if it has no config.",
            metavar="RATIOS",
        ),
    ] = None,
    calibrate: Annotated[
        Path | None,
        o.option(help="Photos like yours, to set up int8 and guide --rank.", metavar="DIR"),
    ] = None,
    rank: Rank = None,
) -> None:
    """Import a classic checkpoint.

    Example: roicli convert VGG16_faster_rcnn_final.caffemodel -o classic.safetensors
    """
    from roicli.tools.convert import convert

    convert(
        checkpoint, output, family=family, class_names=class_names or None, config=config,
        anchor_sizes=_numbers(anchor_sizes, "--anchor-sizes"), anchor_ratios=_ratios(anchor_ratios),
        calibrate=calibrate, rank=_numbers(rank, "--rank"),
    )  # fmt: skip


def compress(
    photos: Annotated[
        Path, o.argument("PHOTOS", help="A directory of photos, or with --split a dataset.")
    ],
    output: o.WeightsOutput,
    weights: Annotated[Path, o.option(help="The weights file to compress, or imagenet.")] = Path(
        "imagenet"
    ),
    split: o.Split = None,
    rank: Rank = "512,256",
    speed: Annotated[
        float | None,
        o.option(help="Also prune the backbone, to this many times fewer multiplications."),
    ] = None,
    steps: Annotated[
        int, o.option(help="Steps in which the smaller backbone imitates the old one.", min=0)
    ] = 1600,
    backbone: o.Backbone = None,
    device: o.Device = "auto",
) -> None:
    """Factorise and prune a model so that it runs faster.

    Example: roicli compress photos/ --weights classic.safetensors -o quick.safetensors
    """
    from roicli.tools.compress import compress

    compress(
        photos, output, weights=weights, split=split, rank=_numbers(rank, "--rank"), speed=speed,
        steps=steps, backbone=backbone, device=device,
    )  # fmt: skip


def average(
    first: Annotated[Path, o.argument("FIRST", help="A weights file.")],
    second: Annotated[Path, o.argument("SECOND", help="One that was trained on from it.")],
    output: o.WeightsOutput,
    calibrate: Annotated[
        Path, o.option(help="Photos to set up int8, or with --split a dataset.", metavar="DIR")
    ],
    split: o.Split = None,
    backbone: o.Backbone = None,
) -> None:
    """Average the weights of two stages of training.

    Example: roicli average one.safetensors two.safetensors --calibrate photos/ -o m.safetensors
    """
    from roicli.tools.average import average

    average(first, second, output, calibrate, split, backbone)


def export(
    output: Annotated[Path, o.option("--output", "-o", help="The .onnx file to write.")],
    whole: Annotated[
        bool, o.option("--whole", help="From a photo to its detections, not only the second stage.")
    ] = False,
    threshold: Annotated[
        float | None, o.option(help="Least score of a detection. Default: 0.5.", min=0, max=1)
    ] = None,
    nms: o.Nms = None,
    max_detections: o.MaxDetections = None,
    classes: o.Classes = None,
    max_proposals: o.MaxProposals = None,
    refine: o.Refine = None,
    pool: o.Pool = None,
    size: o.Size = None,
    weights: o.WeightsFile = None,
    backbone: o.Backbone = None,
) -> None:
    """Write the model as ONNX, to run it without torch.

    Example: roicli export --whole -o detector.onnx
    """
    from roicli.exporting.export import export

    export(
        output, whole=whole, weights=weights, backbone=backbone, pool=pool, size=size,
        threshold=threshold, nms=nms, max_detections=max_detections, max_proposals=max_proposals,
        classes=o.split_names(classes), refine=refine,
    )  # fmt: skip


def _numbers(text: str | None, flag: str) -> list[float] | None:
    return o.parse_numbers(text, flag) if text else None


def _ratios(text: str | None) -> list[float | list[float]] | None:
    if not text:
        return None
    parts = (part.replace(":", " ").replace("x", " ") for part in text.split(","))
    ratios = [o.parse_numbers(part, "--anchor-ratios") for part in parts]
    if any(len(ratio) > 2 or min(ratio) <= 0 for ratio in ratios):
        raise UsageError(f"--anchor-ratios {text}: expected width:height pairs, as in 1:1,1:2,2:1")
    return [ratio if len(ratio) == 2 else ratio[0] for ratio in ratios]
