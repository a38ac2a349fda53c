"""`roicli train`, `background` and `roicli cache`."""

from pathlib import Path
from typing import Annotated, Literal

from roicli.choices import PoolMode
from roicli.cli import options as o


def train(
    data: o.Data,
    output: o.WeightsOutput,
    split: o.Split = None,
    val_split: Annotated[
        str | None, o.option(help="Score this split each epoch and keep the best weights.")
    ] = None,
    epochs: Annotated[
        int | None,
        o.option(help="Default: by the dataset's size. 0 fits only dinov2's classifier.", min=0),
    ] = None,
    seed: Annotated[
        int, o.option(help="On a CPU, the same seed gives the same weights.", min=0, max=2**32)
    ] = 0,
    resume: o.Resume = False,
    weights: Annotated[
        Path | None,
        o.option(help="Start from a file, dinov2, imagenet or dinov2-backbone. Default: VGG16."),
    ] = None,
    backbone: o.Backbone = None,
    tune_from: Annotated[
        str | None,
        o.option(
            help="The backbone's first layer to train (see `roicli info`), or none.",
            metavar="LAYER",
        ),
    ] = None,
    head: Annotated[
        Literal["low-rank", "full"] | None, o.option(help="full is the classic fc6 and fc7.")
    ] = None,
    pool: Annotated[
        Literal[PoolMode, "all"] | None,
        o.option(
            help="A pooling mode, or all for one head that serves every mode.", metavar="MODE"
        ),
    ] = None,
    proposals: o.Proposals = None,
    box_format: o.BoxFormatOption = None,
    size: o.Size = None,
    batch_size: Annotated[
        int | None,
        o.option(
            help="Images a step, over all processes. Default: 2, or 8 with dinov2 or a teacher.",
            min=1,
        ),
    ] = None,
    rate: Annotated[
        float | None,
        o.option(
            help="Multiplies every learning rate. Default: 0.5 to 5, by model and length.", min=0
        ),
    ] = None,
    hard_examples: Annotated[
        bool,
        o.option("--hard-examples", help="Learn most from background that looks like an object."),
    ] = False,
    other_objects: Annotated[
        Path | None,
        o.option(help="Boxes of things that the labels leave out, to teach dinov2's proposals."),
    ] = None,
    teacher: Annotated[
        Path | None, o.option(help="A more accurate model of the same classes, to learn from too.")
    ] = None,
    unlabelled: Annotated[
        Path | None, o.option(help="More photos, which the teacher labels.", metavar="DIR")
    ] = None,
    use_cache: Annotated[
        bool, o.option("--cache/--no-cache", help="Keep a frozen backbone's maps on disk.")
    ] = True,
    device: o.Device = "auto",
    precision: Annotated[
        Literal["auto", "fp32", "bf16"],
        o.option(help="auto uses int8 and bf16 where they are quick."),
    ] = "auto",
) -> None:
    """Train a detector for your own classes.

    Example: roicli train cells/ --split train --val-split val -o cells.safetensors
    """
    from roicli.training.train import train

    train(
        data, output, split=split, val_split=val_split, epochs=epochs, seed=seed, resume=resume,
        weights=weights, backbone=backbone, tune_from=tune_from, head=head, pool=pool,
        proposals=proposals, box_format=box_format, size=size, batch_size=batch_size, rate=rate,
        hard_examples=hard_examples, other_objects=other_objects, teacher=teacher,
        unlabelled=unlabelled, cache=use_cache, device=device, precision=precision,
    )  # fmt: skip


def background(
    photos: Annotated[
        Path, o.argument("PHOTOS", help="A directory of photos, or with --split a dataset.")
    ],
    output: o.WeightsOutput,
    weights: o.WeightsFile = None,
    split: o.Split = None,
    backbone: o.Backbone = None,
    device: o.Device = "auto",
) -> None:
    """Store ordinary regions in weights, against false alarms.

    Example: roicli background empty-shelves/ --weights dinov2 -o start.safetensors
    """
    from roicli.tools.background import background

    background(photos, output, weights=weights, split=split, backbone=backbone, device=device)


def cache(
    clear: Annotated[bool, o.option("--clear", help="Delete all that is cached.")] = False,
) -> None:
    """Show or clear what train, review and --prompt keep on disk.

    Example: roicli cache --clear
    """
    from roicli.cache import clear_cache, describe_cache

    if clear:
        clear_cache()
    print(describe_cache())
