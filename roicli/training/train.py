"""`roicli.train`: from a dataset and a user's choices to a weights file."""

from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from roicli.cache import cache_directory, describe_cache
from roicli.choices import BACKGROUND, POOL_MODES
from roicli.environment import import_without_trace
from roicli.errors import UsageError, check_choice, check_range
from roicli.evaluating.evaluate import check_classes
from roicli.files import Protected
from roicli.model.backbones import backbone_of
from roicli.model.spec import Spec
from roicli.model.storage import Place, load_weights, weights_file, weights_output
from roicli.ops.tf32 import without_tf32
from roicli.reading.datasets.load import (
    TRAINING_SPLITS,
    VALIDATION_SPLITS,
    load_dataset,
    with_proposals,
)
from roicli.reading.examples import Dataset
from roicli.reading.images import check_readable
from roicli.reporting import note, warn
from roicli.speed.hardware import choose_device
from roicli.speed.threads import within_allowed_cores
from roicli.text import counted
from roicli.training import plan
from roicli.training.checkpoint import Checkpoint
from roicli.training.classifier import fit_classifier
from roicli.training.few_photos import is_small, suits_classifier, suits_frozen_backbone
from roicli.training.fit import best_path, checkpoint_path, fit
from roicli.training.other_objects import with_other_objects
from roicli.training.processes import joined, process_rank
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
    cache: bool = True,
    device: str = "auto",
    precision: str = "auto",
) -> Path:
    """Trains a detector and writes it to `output`. Keywords are the options of `roicli train`."""
    check_choice("head", head, ("low-rank", "full"))
    check_choice("pool", pool, (*POOL_MODES, "all"))
    check_choice("precision", precision, ("auto", "fp32", "bf16"))
    check_range("epochs", epochs, 0, 10**6)
    check_range("batch_size", batch_size, 1, 10**4)
    check_range("seed", seed, 0, 2**32)
    check_range("size", size, 32, 3000)
    check_range("rate", rate, 0, float("inf"))
    output = Path(output)
    if backbone and not weights:
        warn("the shipped weights have their own backbone; see `weights='imagenet'`")

    with (
        joined(choose_device(str(device))) as own_device,
        without_tf32(own_device.type == "cuda" and precision == "fp32"),
    ):
        dataset = _load(data, split, TRAINING_SPLITS, proposals, box_format)
        validation = None
        if val_split:
            validation = _load(data, val_split, VALIDATION_SPLITS, proposals, box_format)
            _warn_of_overlap(dataset, validation)
        read = Protected([data, weights_file(weights), backbone, proposals, split, val_split])
        read.add(other_objects)
        for part in filter(None, (dataset, validation)):
            read.add_all([*part.photos, *part.label_files])
        if validation:
            read.check(best_path(output))

        with nullcontext() if process_rank()[0] else weights_output(output, read):
            checkpoint = _unfinished_run(output, resume, backbone)
            check_readable(dataset.photos + (validation.photos if validation else []))
            source = (
                checkpoint.start if checkpoint else plan.source_weights(weights, backbone, seed)
            )
            _check_options_suit(source.spec, head, hard_examples, pool, other_objects)
            if other_objects:
                dataset = with_other_objects(dataset, Path(other_objects))
            if checkpoint:
                tune_from = tune_from or checkpoint.settings.get("tune_from") or "none"
            else:
                source = plan.with_input_rules(source, pool, size)
                if epochs is None and not (rate or batch_size or other_objects or pool):
                    epochs = 0 if suits_classifier(source, dataset, own_device) else None
                if not (tune_from or head) and suits_frozen_backbone(source, dataset, own_device):
                    tune_from = "none"
            recipe = plan.make_recipe(
                source, dataset, own_device, epochs, seed, batch_size, tune_from, rate, precision,
                hard_examples,
            )  # fmt: skip
            settings = asdict(recipe) | {
                "start": weights and Path(weights).name,
                "head": head, "pool": pool, "size": size, "images": len(dataset.examples),
                "data": plan.dataset_digest(dataset),
                "val_data": validation and plan.dataset_digest(validation),
            }  # fmt: skip
            if checkpoint:
                _check_same(checkpoint.settings, settings, checkpoint_path(output))
            elif resume and output.exists():
                _check_finished(output, backbone, settings)
                note(f"{output} is already finished")
                return output
            if validation:
                check_classes(validation, (BACKGROUND, *dataset.classes))  # not an epoch later
            length = counted(recipe.epochs, "epoch") if recipe.epochs else "only the classifier"
            note(
                f"{counted(len(dataset.examples), 'image')}, "
                f"{counted(len(dataset.classes), 'class')}, {length} on {own_device}"
            )
            if not weights and is_small(dataset):
                note("with so few photos, `weights='dinov2'` usually learns better and sooner")
            if recipe.epochs:
                import_without_trace("torch._dynamo")  # torch's optimisers would import it
                checkpoint = checkpoint or Checkpoint(
                    plan.starting_weights(source, dataset, recipe, head, own_device), settings, {}
                )
                maps = cache_directory() if cache and recipe.tune_from is None else None
                trainer = Trainer(checkpoint.start, dataset, recipe, own_device, maps)
                fit(trainer, checkpoint, validation, output, backbone)
                if maps:
                    note(f"cache at {describe_cache()}; `roicli cache --clear` empties it")
            elif not process_rank()[0]:
                running = {"device": own_device, "precision": precision}
                fit_classifier(source, dataset, validation, settings, running, output)
        note(f"wrote {output}")
    return output


def _load(
    data: Place,
    split: Place | None,
    defaults: tuple[str, ...],
    proposals: Place | None,
    box_format: str | None,
) -> Dataset:
    name = str(split) if split else None
    dataset = load_dataset(Path(data), name, defaults, box_format=None if proposals else box_format)
    if all(example.crowd.all() for example in dataset.examples):
        raise UsageError(f"{data}: the split {name or defaults[0]} has no labelled objects")
    return with_proposals(dataset, Path(proposals), box_format) if proposals else dataset


def _check_options_suit(
    spec: Spec, head: str | None, hard_examples: bool, pool: str | None, other_objects: Place | None
) -> None:
    classic = {"head=": head, "hard_examples=True": hard_examples, "pool='all'": pool == "all"}
    for option, given in (
        classic if spec.head == "fit" else {"other_objects=": other_objects}
    ).items():
        if given:
            raise UsageError(f"`{option}` is not for weights on {backbone_of(spec).title}")


def _warn_of_overlap(dataset: Dataset, validation: Dataset) -> None:
    trained_on, scored = ({path.resolve() for path in d.photos} for d in (dataset, validation))
    if shared := trained_on & scored:
        warn(
            f"{len(shared)} validation images are also trained on, so the validation mAP is "
            "too high"
        )


def _unfinished_run(output: Path, resume: bool, backbone: Place | None) -> Checkpoint | None:
    if not (path := checkpoint_path(output)).exists():
        return None
    if not resume:
        raise UsageError(f"{path} holds an unfinished run: pass `resume=True`, or delete it")
    return Checkpoint.load(path, backbone)


def _check_same(stored: dict[str, Any], settings: dict[str, Any], path: Path) -> None:
    if changed := [
        f"{name} was {value}, now {settings[name]}"
        for name, value in stored.items()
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
