"""`roicli convert`, `compress`, `average` and `export`: one model file from others."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from roicli.cli import options as o
from roicli.errors import InputError, UsageError
from roicli.files import Protected, check_output_file, replacing
from roicli.writing.terminal import say, track, warn

if TYPE_CHECKING:
    import torch

    from roicli.model.weights import Weights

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
    calibrate: Annotated[
        Path | None,
        o.option(help="Photos like yours, to set up int8 and guide --rank.", metavar="DIR"),
    ] = None,
    rank: Rank = None,
) -> None:
    """Import a classic checkpoint.

    Example: roicli convert VGG16_faster_rcnn_final.caffemodel -o classic.safetensors
    """
    check_output_file(output)
    ranks = _ranks(rank)
    sizes = o.parse_numbers(anchor_sizes, "--anchor-sizes") if anchor_sizes else None
    if config and not config.is_file():
        raise UsageError(f"{config}: no such config file")
    photos = _photos(calibrate, None) if calibrate else []

    import torch

    from roicli.converting.containers import checkpoint_files
    from roicli.converting.convert import convert_checkpoint
    from roicli.model.storage import save_weights
    from roicli.training.calibrate import SAMPLES
    from roicli.training.compress import truncate_head

    Protected(
        [
            *checkpoint_files(checkpoint),
            config,
            checkpoint.with_name("config.pickle"),
            class_names,
            *photos,
        ]
    ).check(output)
    weights = convert_checkpoint(checkpoint, family, _class_names(class_names), config, sizes, say)
    samples = photos or sorted(SAMPLES.glob("*.jpg"))
    if ranks:
        smaller = (
            _compress_head(weights, photos, ranks, torch.device("cpu"))
            if photos
            else truncate_head(weights, ranks)
        )
        _report_change(weights, smaller, samples)
        weights = smaller.with_history(step="compress", ranks=ranks)
    save_weights(_calibrated(weights, samples), output)
    say(f"wrote {output}")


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
    steps: Annotated[
        int, o.option(help="Distillation steps after factorising the backbone.", min=0)
    ] = 1600,
    backbone: o.Backbone = None,
    device: o.Device = "auto",
) -> None:
    """Factorise a model so that it runs faster.

    Example: roicli compress photos/ --weights classic.safetensors -o quick.safetensors
    """
    check_output_file(output)
    ranks, paths = _ranks(rank), _photos(photos, split)

    from roicli.model.hardware import choose_device
    from roicli.model.storage import save_weights
    from roicli.training.compress import FACTORISED_CONVS, compress_backbone
    from roicli.training.plan import source_weights

    Protected([weights, backbone, photos, *paths]).check(output)
    before = after = source_weights(weights, backbone)
    chosen, notes = choose_device(device), {}
    if any(len(before.layers[name]) == 1 for name in FACTORISED_CONVS):
        after, error = compress_backbone(before, paths, steps, chosen, track)
        notes = {"distillation_steps": steps, "conv5_3_error": round(error, 4)}
        say(
            f"conv5_3 now differs by {error:.0%}; `roicli train --weights {output}` adapts the "
            "detector to that"
        )
    after = _compress_head(after, paths, ranks, chosen) if ranks else after
    after = after.with_layers(after.layers)  # the file carries ImageNet's layers too
    after = after.with_history(step="compress", photos=len(paths), **notes)
    if after.spec.classes:
        after = after.quantised()
        _report_change(before, after, paths)
        after = _calibrated(after, paths)
    save_weights(after, output)
    say(f"wrote {output}")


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
    check_output_file(output)
    photos = _photos(calibrate, split)

    from roicli.model.storage import load_weights, save_weights
    from roicli.training.average import averaged

    Protected([first, second, backbone, calibrate, split, *photos]).check(output)
    try:
        mean = averaged(load_weights(first, backbone), load_weights(second, backbone))
    except ValueError as error:
        raise UsageError(f"{first} and {second} cannot be averaged: {error}") from error
    save_weights(_calibrated(mean.quantised().with_history(step="average"), photos), output)
    say(f"wrote {output}")


def export(
    output: Annotated[Path, o.option("--output", "-o", help="The .onnx file to write.")],
    weights: o.WeightsFile = None,
    backbone: o.Backbone = None,
    pool: o.Pool = None,
) -> None:
    """Write the second stage as ONNX.

    Example: roicli export -o second-stage.onnx
    """
    check_output_file(output)

    from roicli.converting.export import export_onnx
    from roicli.model.storage import load_weights, shipped_weights
    from roicli.running.model import warn_if_untrained_mode

    Protected([weights or shipped_weights(), backbone]).check(output)
    model = load_weights(weights, backbone)
    model.spec.require_trained()
    mode = pool or model.spec.pooling.mode
    graph = export_onnx(model, mode)
    warn_if_untrained_mode(model.spec, mode)
    with replacing(output) as temporary:
        temporary.write_bytes(graph)
    say(f"wrote {output}")


def _ranks(text: str | None) -> list[int] | None:
    ranks = [int(number) for number in o.parse_numbers(text, "--rank")] if text else None
    if ranks and (len(ranks) > 2 or min(ranks) < 1):
        raise UsageError(f"--rank {text}: expected one positive number, or two as in 1024,256")
    return ranks and (ranks * 2)[:2]


def _class_names(text: str | None) -> list[str] | None:
    from roicli.reading.datasets.listing import listed_names

    if text and "," not in text and Path(text).is_file():
        return listed_names(Path(text))
    if text and text.lower().endswith((".txt", ".names")):
        raise UsageError(f"{text}: no such file of class names")
    return o.split_names([text]) if text else None


def _photos(place: Path, split: str | None) -> list[Path]:
    from roicli.reading.datasets.load import TRAINING_SPLITS, load_dataset
    from roicli.reading.images import image_size
    from roicli.reading.sources import images_under

    if split:
        return load_dataset(place, split, TRAINING_SPLITS).photos
    photos = []
    for path in images_under(place) if place.is_dir() else ():
        try:
            image_size(path)
            photos.append(path)
        except InputError as error:
            warn(f"{path} is left out: {error}")
    if not photos:
        raise UsageError(f"{place}: expected a directory with photos")
    return photos


def _compress_head(
    weights: "Weights", photos: list[Path], ranks: list[int], device: "torch.device"
) -> "Weights":
    from roicli.training.compress import compress_head

    smaller, error = compress_head(weights, photos, ranks, device, track)
    say(f"at ranks {ranks[0]} and {ranks[1]}, fc7's values differ by {error:.0%}")
    return smaller


def _report_change(before: "Weights", after: "Weights", photos: list[Path]) -> None:
    from roicli.model.network import Network
    from roicli.training.calibrate import score_change

    old, new = (
        sum(f.weight.numel() for layer in w.layers.values() for f in layer) / 1e6
        for w in (before, after)
    )
    change = score_change(Network(before), Network(after), photos)
    say(
        f"{old:.1f} million weights became {new:.1f} million; the most changed tenth of regions' "
        f"scores moved by {change:.3f}"
    )


def _calibrated(weights: "Weights", photos: list[Path]) -> "Weights":
    from roicli.model.hardware import MAX_INT8_ERROR
    from roicli.training.calibrate import calibrated

    weights = calibrated(weights, photos)
    if (error := weights.spec.int8_error) is not None:
        verdict = "will" if error <= MAX_INT8_ERROR else "will not"
        say(
            f"int8 moves the most changed tenth of scores by {error:.3f}, so --precision auto "
            f"{verdict} use it"
        )
    return weights
