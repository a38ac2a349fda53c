"""From a user's choices and a dataset to a recipe and its starting weights."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from roicli.choices import POOL_MODES
from roicli.detector import Detector
from roicli.errors import UsageError, check_choice
from roicli.model.backbones import backbone_of
from roicli.model.resizing import at_size
from roicli.model.spec import BACKGROUND_LAYER, FCS, Spec
from roicli.model.storage import Place, load_weights
from roicli.model.weights import Factor, Weights, multiplied_out
from roicli.reading.examples import Dataset
from roicli.reporting import note
from roicli.speed.calibrate import with_ranges
from roicli.speed.compress import HEAD_RANKS, compress_head
from roicli.speed.hardware import fastest_training_float
from roicli.training.adapt import adapt
from roicli.training.background import background_unlike, region_rows
from roicli.training.classifier import share_found
from roicli.training.fresh_head import on_published_dinov2, with_standard_taps
from roicli.training.processes import process_rank
from roicli.training.trainer import Recipe

IMAGENET, PUBLISHED_DINOV2 = "imagenet", "dinov2-backbone"
_LEAST_EPOCHS, _MOST_EPOCHS = 3, 40
_SHORT_RUN_IMAGES = 4000
_FEW_PHOTOS = 150
_LEAST_FOUND = 0.75  # everyday objects are over 0.9, and blood cells at 0.5


def make_recipe(
    source: Weights,
    dataset: Dataset,
    device: torch.device,
    epochs: int | None,
    seed: int,
    batch_size: int | None,
    tune_from: str | None,
    rate: float | None,
    precision: str,
    hard_examples: bool,
) -> Recipe:
    """Fills in what the user left open."""
    processes = process_rank()[1]
    batch_size = batch_size or max(processes, 8 if source.spec.head == "fit" else 2)
    if batch_size % processes:
        raise UsageError(
            f"`batch_size={batch_size}` cannot be shared evenly by {processes} processes"
        )
    backbone = backbone_of(source.spec)
    check_choice("tune_from", tune_from, ("none", *backbone.tunable))
    tune_from = tune_from or backbone.tuned_from.get(device.type, "none")
    if epochs == 0 and not _has_class_free_stages(source):
        raise UsageError("`epochs=0` fits only a classifier, which needs `weights='dinov2'`")
    if epochs is None:
        epochs = round(_images_in_minutes(device, tune_from == "none") / len(dataset.examples))
        epochs = min(max(epochs, _LEAST_EPOCHS), _MOST_EPOCHS)
    if rate is None and source.spec.head == "fit":
        rate = 0.5 if source.spec.history else 1.0
    elif rate is None:
        rate = 2.0 if epochs * len(dataset.examples) < _SHORT_RUN_IMAGES else 1.0
    return Recipe(
        epochs,
        seed,
        batch_size,
        None if tune_from == "none" else tune_from,
        rate,
        precision,
        hard_examples,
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
    source: Weights,
    dataset: Dataset,
    seed: int,
    head: str | None,
    device: torch.device,
) -> Weights:
    """With no `head`, a detector keeps its own and ImageNet's is made low-rank."""
    source = _with_suitable_background(source, dataset, head, device)
    if source.spec.head == "fit":
        if not source.spec.classes:
            source = with_standard_taps(source, dataset.photos, device)
    elif head == "full":
        source = source.with_layers({name: multiplied_out(source.layers[name]) for name in FCS})
    elif (head or not source.spec.classes) and len(source.layers["fc6"]) == 1:
        source, _ = compress_head(source, dataset.photos, HEAD_RANKS, device)
    return with_ranges(adapt(source, dataset, seed), dataset.photos)


def with_input_rules(source: Weights, pool: str | None, size: int | None) -> Weights:
    mode = source.spec.pooling.mode if pool in (None, "all") else str(pool)
    pooling = replace(
        source.spec.pooling, mode=mode, trained_modes=POOL_MODES if pool == "all" else (mode,)
    )
    rules = at_size(source.spec.preprocessing, size)
    return replace(source, spec=replace(source.spec, pooling=pooling, preprocessing=rules))


def _with_suitable_background(
    source: Weights, dataset: Dataset, head: str | None, device: torch.device
) -> Weights:
    """A classic head keeps stored regions only for a small dataset, and only those unlike it."""
    is_usable = BACKGROUND_LAYER in source.layers and source.spec.head == "classic"
    if not is_usable or head == "full" or not is_small(dataset):
        return source.without_background()
    detector = Detector(source, device=device)
    rows, labels = [], []
    for example in dataset.examples:
        if (objects := ~example.crowd).any():
            rows.append(region_rows(source, detector.encode(example.path), example.boxes[objects]))
            labels.append(torch.from_numpy(example.labels[objects]))
    unlike = background_unlike(source, torch.cat(rows), torch.cat(labels))
    if not len(unlike):
        return source.without_background()
    return source.with_layers({BACKGROUND_LAYER: (Factor(unlike),)})


def few_photo_epochs(
    source: Weights, dataset: Dataset, size: int | None, device: torch.device
) -> int | None:
    """0 where fitting only the classifier is the better recipe."""
    if not (_has_class_free_stages(source) and is_small(dataset)):
        return None
    found = share_found(Detector(source, size=size, device=device), dataset)
    if found >= _LEAST_FOUND:
        return 0
    note(f"the model's boxes find only {found:.0%} of these objects, so its whole head is trained")
    return None


def _has_class_free_stages(source: Weights) -> bool:
    return source.spec.head == "fit" and bool(source.spec.history)


def is_small(dataset: Dataset) -> bool:
    return len(dataset.examples) <= _FEW_PHOTOS


def dataset_digest(dataset: Dataset) -> str:
    """Changes with any label or proposal, and with an image's name or length in bytes."""
    state = hashlib.sha256(repr(dataset.classes).encode())
    for example in dataset.examples:
        state.update(repr((example.path.name, example.path.stat().st_size)).encode())
        for array in (
            example.boxes,
            example.labels,
            example.difficult,
            example.crowd,
            example.proposals,
        ):
            state.update(b"" if array is None else array.tobytes())
    return state.hexdigest()[:16]
