"""From a user's choices and a dataset to a recipe and its starting weights."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from roicli.choices import POOL_MODES
from roicli.model.imagenet import imagenet_layers
from roicli.model.resizing import at_size
from roicli.model.spec import CONVS, FCS, Spec
from roicli.model.storage import load_weights
from roicli.model.weights import Weights, multiplied_out
from roicli.reading.examples import Dataset
from roicli.training.calibrate import with_ranges
from roicli.training.compress import HEAD_RANKS, Track, compress_head
from roicli.training.start import adapt

IMAGENET = Path("imagenet")
_VIEWS, _LEAST_EPOCHS, _MOST_EPOCHS = 2400, 6, 40


def default_epochs(dataset: Dataset) -> int:
    """A small dataset is gone through often enough to make up a fixed number of steps."""
    return min(max(round(_VIEWS / len(dataset.examples)), _LEAST_EPOCHS), _MOST_EPOCHS)


def source_weights(path: Path | None, backbone: Path | None) -> Weights:
    if path == IMAGENET:
        return Weights(Spec(), imagenet_layers(CONVS + FCS, backbone), borrowed=frozenset(CONVS))
    return load_weights(path, backbone)


def starting_weights(
    source: Weights,
    dataset: Dataset,
    seed: int,
    head: str | None,
    pool: str | None,
    size: int | None,
    device: torch.device,
    track: Track,
) -> Weights:
    """With no `head`, a detector keeps its own and ImageNet's is made low-rank."""
    if head == "full":
        source = source.with_layers({name: multiplied_out(source.layers[name]) for name in FCS})
    elif (head or not source.spec.classes) and len(source.layers["fc6"]) == 1:
        source, _ = compress_head(source, dataset.photos, HEAD_RANKS, device, track)
    mode = source.spec.pooling.mode if pool in (None, "all") else str(pool)
    pooling = replace(
        source.spec.pooling, mode=mode, trained_modes=POOL_MODES if pool == "all" else (mode,)
    )
    spec = replace(
        source.spec, pooling=pooling, preprocessing=at_size(source.spec.preprocessing, size)
    )
    return with_ranges(adapt(replace(source, spec=spec), dataset, seed), dataset.photos)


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
