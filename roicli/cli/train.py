"""`roicli train` and `roicli cache`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from roicli.choices import PoolMode
from roicli.cli import options as o
from roicli.errors import UsageError
from roicli.files import Protected, check_output_file
from roicli.model.spec import CONVS
from roicli.training.cache import cache_directory, cached_maps, describe_cache
from roicli.writing.terminal import say, track, warn

if TYPE_CHECKING:
    from roicli.reading.examples import Dataset


def train(
    data: o.Data,
    output: o.WeightsOutput,
    split: o.Split = None,
    val_split: Annotated[
        str | None, o.option(help="Score this split each epoch and keep the best weights.")
    ] = None,
    epochs: Annotated[
        int | None, o.option(help="Default: 3 to 40, by the dataset's size.", min=1)
    ] = None,
    seed: Annotated[
        int, o.option(help="On a CPU, the same seed gives the same weights.", min=0, max=2**32)
    ] = 0,
    resume: o.Resume = False,
    weights: Annotated[
        Path | None,
        o.option(help="Start from this file, or from `imagenet`. Default: the shipped weights."),
    ] = None,
    backbone: o.Backbone = None,
    tune_from: Annotated[
        str | None,
        o.option(
            help="First convolution to train, or none. Default: conv4_1, or conv3_1 on a GPU.",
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
        int | None, o.option(help="Images a step, over all processes. Default: 2.", min=1)
    ] = None,
    rate: Annotated[
        float | None,
        o.option(help="Multiplies every learning rate. Default: 1, or 2 in a short run.", min=0),
    ] = None,
    hard_examples: Annotated[
        bool,
        o.option("--hard-examples", help="Learn most from background that looks like an object."),
    ] = False,
    use_cache: Annotated[
        bool, o.option("--cache/--no-cache", help="Keep a frozen backbone's maps on disk.")
    ] = True,
    device: o.Device = "auto",
    precision: Annotated[
        Literal["auto", "fp32", "bf16"],
        o.option(help="auto uses int8 and bf16 where they are quick."),
    ] = "auto",
) -> None:
    """Train the RPN and head on a labelled dataset.

    Example: roicli train cells/ --split train --val-split val -o cells.safetensors
    """
    if tune_from not in (None, "none", *CONVS):
        raise UsageError(
            f"--tune-from {tune_from}: expected none, or a layer from conv1_1 to conv5_3"
        )
    check_output_file(output)
    if backbone and not weights:
        warn("the shipped weights have their own backbone; see --weights imagenet")

    from roicli.evaluating.evaluate import check_classes
    from roicli.model.hardware import choose_device
    from roicli.model.storage import shipped_weights
    from roicli.training import plan
    from roicli.training.checkpoint import Checkpoint
    from roicli.training.fit import best_path, checkpoint_path, fit
    from roicli.training.processes import joined, process_rank
    from roicli.training.trainer import Trainer

    with joined(choose_device(device)) as own_device:
        rank, _ = process_rank()
        dataset, validation = _datasets(
            data, split, val_split, proposals, box_format, quiet=rank > 0
        )
        read = Protected(
            [data, weights or shipped_weights(), backbone, proposals, split, val_split]
        )
        for part in filter(None, (dataset, validation)):
            read.add_all([*part.photos, *part.label_files])
        for path in (output, *([best_path(output)] if validation else [])):
            read.check(path)
        recipe = plan.make_recipe(
            dataset, own_device, epochs, seed, batch_size, tune_from, rate, precision, hard_examples
        )
        settings = asdict(recipe) | {
            "start": weights and weights.name,
            "head": head, "pool": pool, "size": size, "images": len(dataset.examples),
            "data": plan.dataset_digest(dataset),
            "val_data": validation and plan.dataset_digest(validation),
        }  # fmt: skip
        if checkpoint_path(output).exists():
            if not resume:
                raise UsageError(
                    f"{checkpoint_path(output)} holds an unfinished run: pass --resume, or delete "
                    "it"
                )
            checkpoint = Checkpoint.load(checkpoint_path(output), backbone)
            _check_same(checkpoint.settings, settings, checkpoint_path(output))
        elif resume and output.exists() and _is_finished(output, backbone, settings):
            say(f"{output} is already finished")
            return
        else:
            source = plan.source_weights(weights, backbone)
            start = plan.starting_weights(
                source, dataset, seed, head, pool, size, own_device, track
            )
            checkpoint = Checkpoint(start, settings, {})
        if validation:
            check_classes(validation, checkpoint.start.spec.classes)  # now, not an epoch later
        cached = use_cache and recipe.tune_from is None
        trainer = Trainer(
            checkpoint.start, dataset, recipe, own_device, cache_directory() if cached else None
        )
        if not rank:
            say(
                f"{len(dataset.examples):,} images, {len(dataset.classes)} classes, "
                f"{recipe.epochs} epochs on {own_device}"
            )
        fit(trainer, checkpoint, validation, output, backbone)
        if not rank:
            if cached:
                say(f"cache at {describe_cache()}; `roicli cache --clear` empties it")
            say(f"wrote {output}")


def _datasets(
    data: Path,
    split: str | None,
    val_split: str | None,
    proposals: Path | None,
    box_format: str | None,
    quiet: bool,
) -> "tuple[Dataset, Dataset | None]":
    from roicli.reading.datasets.load import (
        TRAINING_SPLITS,
        VALIDATION_SPLITS,
        load_dataset,
        with_proposals,
    )

    def load(name: str | None, defaults: tuple[str, ...]) -> "Dataset":
        dataset = load_dataset(data, name, defaults, box_format=None if proposals else box_format)
        if not any(len(example.boxes) for example in dataset.examples):
            raise UsageError(f"{data}: the split {name or defaults[0]} has no labelled objects")
        return with_proposals(dataset, proposals, box_format) if proposals else dataset

    dataset = load(split, TRAINING_SPLITS)
    validation = load(val_split, VALIDATION_SPLITS) if val_split else None
    if validation and not quiet:
        shared = {path.resolve() for path in dataset.photos} & {
            path.resolve() for path in validation.photos
        }
        if shared:
            warn(
                f"{len(shared)} validation images are also trained on, so the validation mAP is "
                "too high"
            )
    return dataset, validation


def _check_same(stored: dict[str, Any], settings: dict[str, Any], path: Path) -> None:
    if changed := [
        f"{name} was {value}, now {settings[name]}"
        for name, value in stored.items()
        if settings[name] != value
    ]:
        raise UsageError(
            f"{path} is from another run ({'; '.join(changed)}); delete it to start again"
        )


def _is_finished(output: Path, backbone: Path | None, settings: dict[str, Any]) -> bool:
    from roicli.model.storage import load_weights

    history = load_weights(output, backbone).spec.history
    if not history or not settings.items() <= history[-1].items():
        raise UsageError(
            f"{output} is from another run and has no checkpoint; drop --resume to replace it"
        )
    return True


def cache(
    clear: Annotated[bool, o.option("--clear", help="Delete the cached maps.")] = False,
) -> None:
    """Show or clear the feature maps that training keeps.

    Example: roicli cache --clear
    """
    for path in cached_maps() if clear else ():
        path.unlink(missing_ok=True)
    print(describe_cache())
