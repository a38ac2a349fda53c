"""`roicli.train`: from a dataset and a user's choices to a weights file."""

from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from roicli.cache import cache_directory, describe_cache
from roicli.choices import BACKGROUND
from roicli.environment import import_without_trace
from roicli.errors import UsageError
from roicli.evaluating.evaluate import check_classes
from roicli.files import Place, Protected
from roicli.model.storage import load_weights, weights_file, weights_output
from roicli.ops.tf32 import without_tf32
from roicli.reading.examples import Dataset
from roicli.reading.images import check_readable
from roicli.reporting import note, warn
from roicli.speed.hardware import choose_device
from roicli.speed.threads import within_allowed_cores
from roicli.text import counted
from roicli.training import plan
from roicli.training.checkpoint import Checkpoint
from roicli.training.classifier import fit_classifier
from roicli.training.few_photos import FirstLook, is_small
from roicli.training.fit import best_path, checkpoint_path, fit
from roicli.training.material import Material, load_material
from roicli.training.options import Options
from roicli.training.processes import joined, process_rank
from roicli.training.recipe import Recipe
from roicli.training.trainer import Trainer


@within_allowed_cores()
@torch.enable_grad()
def train(
    data: Place,
    output: Place,
    *,
    split: Place | None = None,
    val_split: Place | None = None,
    epochs: int | None = None,
    seed: int = 0,
    resume: bool = False,
    weights: Place | None = None,
    backbone: Place | None = None,
    tune_from: str | None = None,
    head: str | None = None,
    pool: str | None = None,
    proposals: Place | None = None,
    box_format: str | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    rate: float | None = None,
    hard_examples: bool = False,
    other_objects: Place | None = None,
    teacher: Place | None = None,
    unlabelled: Place | None = None,
    cache: bool = True,
    device: str = "auto",
    precision: str = "auto",
) -> Path:
    """Trains a detector and writes it to `output`. Keywords are the options of `roicli train`."""
    options = Options(
        split=split, val_split=val_split, epochs=epochs, seed=seed, resume=resume, weights=weights,
        backbone=backbone, tune_from=tune_from, head=head, pool=pool, proposals=proposals,
        box_format=box_format, size=size, batch_size=batch_size, rate=rate,
        hard_examples=hard_examples, other_objects=other_objects, teacher=teacher,
        unlabelled=unlabelled, cache=cache, precision=precision,
    )  # fmt: skip
    output = Path(output)
    if backbone and not (weights or teacher):
        warn("the shipped weights have their own backbone; see `weights='imagenet'`")
    with (
        joined(choose_device(str(device))) as own_device,
        without_tf32(own_device.type == "cuda" and precision == "fp32"),
    ):
        material = load_material(data, options, own_device)
        read = Protected([data, weights_file(weights), backbone, proposals, split, val_split])
        read.add_all([other_objects, teacher and weights_file(teacher)])
        read.add_all([*material.photos, *material.label_files])
        if material.validation:
            read.check(best_path(output))
        with nullcontext() if process_rank()[0] else weights_output(output, read):
            _run(material, options, own_device, output)
    return output


def _run(material: Material, options: Options, device: torch.device, output: Path) -> None:
    backbone, validation = options.backbone, material.validation
    checkpoint = _unfinished_run(output, options.resume, backbone)
    check_readable(material.photos)
    source = (
        checkpoint.start
        if checkpoint
        else plan.source_weights(options.weights, backbone, options.seed)
    )
    options.check_they_suit(source.spec)
    dataset = material.dataset(options)
    if checkpoint:
        options = replace(
            options, tune_from=options.tune_from or checkpoint.settings.get("tune_from") or "none"
        )
    else:
        source = plan.with_input_rules(source, options.pool, options.size)
    look = FirstLook(source, dataset, device, options.precision)
    options = options if checkpoint else plan.suited_to_few_photos(options, look)
    recipe = plan.make_recipe(source, dataset, device, options)
    settings = _settings(recipe, options, dataset, material)
    if checkpoint:
        _check_same(checkpoint.settings, settings, checkpoint_path(output))
    elif options.resume and output.exists():
        _check_finished(output, backbone, settings)
        note(f"{output} is already finished")
        return
    if validation:
        check_classes(validation, (BACKGROUND, *dataset.classes))  # not an epoch later
    length = counted(recipe.epochs, "epoch") if recipe.epochs else "only the classifier"
    note(
        f"{counted(len(dataset.examples), 'image')}, "
        f"{counted(len(dataset.classes), 'class')}, {length} on {device}"
    )
    if not (options.weights or options.teacher) and is_small(dataset):
        note("with so few photos, `weights='dinov2'` usually learns better and sooner")
    if recipe.epochs:
        checkpoint = checkpoint or Checkpoint(
            plan.starting_weights(look, recipe, options.head, device), settings, {}
        )
        del look  # its model would only take up memory
        import_without_trace("torch._dynamo")  # torch's optimisers would import it
        maps = cache_directory() if options.cache and recipe.tune_from is None else None
        trainer = Trainer(checkpoint.start, dataset, recipe, device, maps, material.teacher)
        fit(trainer, checkpoint, validation, output, backbone)
        if maps or (options.cache and options.teacher):
            note(f"cache at {describe_cache()}; `roicli cache --clear` empties it")
    elif not process_rank()[0]:
        fit_classifier(look, validation, settings, output)
    note(f"wrote {output}")


def _settings(
    recipe: Recipe, options: Options, dataset: Dataset, material: Material
) -> dict[str, Any]:
    """What makes two runs the same one. The weights file records it."""
    return asdict(recipe) | {
        "start": options.weights and Path(options.weights).name,
        "teacher": options.teacher and Path(options.teacher).name,
        "teacher_digest": material.teacher and material.teacher.digest,
        "head": options.head, "pool": options.pool, "size": options.size,
        "images": len(dataset.examples),
        "data": plan.dataset_digest(dataset, material.unlabelled),
        "val_data": material.validation and plan.dataset_digest(material.validation),
    }  # fmt: skip


def _unfinished_run(output: Path, resume: bool, backbone: Place | None) -> Checkpoint | None:
    if not (path := checkpoint_path(output)).exists():
        return None
    if not resume:
        raise UsageError(f"{path} holds an unfinished run: pass `resume=True`, or delete it")
    return Checkpoint.load(path, backbone)


def _check_same(stored: dict[str, Any], settings: dict[str, Any], path: Path) -> None:
    if changed := [
        f"{name} was {value}, now {settings[name]}"
        for name, value in ({"teacher": None} | stored).items()
        if settings[name] != value
    ]:
        raise UsageError(
            f"{path} is from another run ({'; '.join(changed)}); delete it to start again"
        )


def _check_finished(output: Path, backbone: Place | None, settings: dict[str, Any]) -> None:
    last = (load_weights(output, backbone).spec.history or [{}])[-1]
    if last.get("step") != "train" or any(last.get(k, v) != v for k, v in settings.items()):
        raise UsageError(
            f"{output} is from another run and has no checkpoint; drop `resume=True` to replace it"
        )
