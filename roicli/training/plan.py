"""From a user's choices and a dataset to a recipe and its starting weights."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch

from roicli.choices import POOL_MODES
from roicli.errors import UsageError, check_choice
from roicli.files import Place
from roicli.model.backbones import backbone_of
from roicli.model.resizing import at_size
from roicli.model.spec import FCS, Spec
from roicli.model.storage import load_weights
from roicli.model.weights import Weights, multiplied_out
from roicli.reading.examples import Dataset
from roicli.speed.calibrate import with_ranges
from roicli.speed.compress import HEAD_RANKS, compress_head
from roicli.speed.hardware import fastest_training_float
from roicli.training.adapt import adapt
from roicli.training.few_photos import (
    FirstLook,
    has_class_free_stages,
    suits_classifier,
    suits_frozen_backbone,
    suits_old_anchors,
    with_suitable_background,
)
from roicli.training.fresh_head import on_published_dinov2, with_standard_taps
from roicli.training.options import Options
from roicli.training.processes import process_rank
from roicli.training.recipe import Recipe

IMAGENET, PUBLISHED_DINOV2 = "imagenet", "dinov2-backbone"
_LEAST_EPOCHS, _MOST_EPOCHS = 3, 40
_SHORT_RUN_IMAGES = 4000


def suited_to_few_photos(options: Options, look: FirstLook) -> Options:
    """Less is learnt from a small dataset, unless an option asks for more."""
    asks_for_epochs = options.rate or options.batch_size or options.other_objects or options.pool
    if options.epochs is None and not asks_for_epochs and suits_classifier(look):
        return replace(options, epochs=0)
    asks_for_tuning = options.tune_from or options.head or options.teacher
    if not asks_for_tuning and suits_frozen_backbone(look):
        return replace(options, tune_from="none")
    return options


def make_recipe(
    source: Weights, dataset: Dataset, device: torch.device, options: Options
) -> Recipe:
    """Fills in what the user left open."""
    epochs, tune_from, rate = options.epochs, options.tune_from, options.rate
    processes = process_rank()[1]
    by_muon = (
        source.spec.head == "fit" or options.teacher
    )  # its steps cost more, and gain from more
    batch_size = options.batch_size or processes * math.ceil((8 if by_muon else 2) / processes)
    if batch_size % processes:
        raise UsageError(
            f"`batch_size={batch_size}` cannot be shared evenly by {processes} processes"
        )
    backbone = backbone_of(source.spec)
    check_choice("tune_from", tune_from, ("none", *backbone.tunable))
    tune_from = tune_from or backbone.tuned_from.get(device.type, "none")
    if epochs == 0 and not has_class_free_stages(source):
        raise UsageError("`epochs=0` fits only a classifier, which needs `weights='dinov2'`")
    if epochs is None:
        epochs = round(_images_in_minutes(device, tune_from == "none") / len(dataset.examples))
        epochs = min(max(epochs, _LEAST_EPOCHS), _MOST_EPOCHS)
    if rate is None and source.spec.head == "fit":
        rate = 0.5 if source.spec.history else 1.0
    elif rate is None:
        short, long = (5.0, 1.5) if options.teacher else (2.0, 1.0)
        rate = short if epochs * len(dataset.examples) < _SHORT_RUN_IMAGES else long
    first_tuned = None if tune_from == "none" else tune_from
    return Recipe(
        epochs,
        options.seed,
        batch_size,
        first_tuned,
        rate,
        options.precision,
        options.hard_examples,
    )


def _images_in_minutes(device: torch.device, frozen: bool) -> int:
    """About what can be trained on in a few minutes."""
    if frozen or device.type == "cuda":
        return 2400
    return 1000 if fastest_training_float(device) == "bf16" else 600


def source_weights(weights: Place | None, backbone: Place | None, seed: int = 0) -> Weights:
    """A weights file, or a backbone as it was published, with no detector on it."""
    if str(weights) == PUBLISHED_DINOV2:
        return on_published_dinov2(Path(backbone) if backbone else None, seed)
    if str(weights) != IMAGENET:
        return load_weights(weights, backbone)
    kind = backbone_of(Spec())
    layers = kind.pretrained(kind.layer_names + FCS, Path(backbone) if backbone else None)
    return Weights(Spec(), layers, borrowed=frozenset(kind.layer_names))


def starting_weights(
    look: FirstLook, recipe: Recipe, head: str | None, device: torch.device
) -> Weights:
    """With no `head`, a detector keeps its own and ImageNet's is made low-rank."""
    dataset, keeps_fc6 = look.dataset, recipe.tune_from is None and head != "full"
    source = with_suitable_background(look) if keeps_fc6 else look.source.without_background()
    if source.spec.head == "fit":
        if not source.spec.classes:
            source = with_standard_taps(source, dataset.photos, device)
    elif head == "full":
        source = source.with_layers({name: multiplied_out(source.layers[name]) for name in FCS})
    elif (head or not source.spec.classes) and len(source.layers["fc6"]) == 1:
        source, _ = compress_head(source, dataset.photos, HEAD_RANKS, device)
    adapted = adapt(source, dataset, recipe.seed, keep_anchors=suits_old_anchors(look))
    return with_ranges(adapted, dataset.photos)


def with_input_rules(source: Weights, pool: str | None, size: int | None) -> Weights:
    mode = source.spec.pooling.mode if pool in (None, "all") else str(pool)
    pooling = replace(
        source.spec.pooling, mode=mode, trained_modes=POOL_MODES if pool == "all" else (mode,)
    )
    rules = at_size(source.spec.preprocessing, size)
    return replace(source, spec=replace(source.spec, pooling=pooling, preprocessing=rules))


def dataset_digest(dataset: Dataset, unlabelled: Collection[Path] = ()) -> str:
    """Changes with any label or proposal, and with an image's name or length in bytes.

    The `unlabelled` photos' labels are left out: a teacher's last digits differ between devices.
    """
    state = hashlib.sha256(repr(dataset.classes).encode())
    unlabelled = set(unlabelled)
    for example in dataset.examples:
        state.update(repr((example.path.name, example.path.stat().st_size)).encode())
        if example.path in unlabelled:
            continue
        for array in (
            example.boxes,
            example.labels,
            example.difficult,
            example.crowd,
            example.proposals,
        ):
            state.update(b"" if array is None else array.tobytes())
    return state.hexdigest()[:16]
