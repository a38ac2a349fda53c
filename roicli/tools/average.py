"""The mean of a model and one trained on from it, which is often better than either."""

from dataclasses import replace
from pathlib import Path

from roicli.errors import UsageError
from roicli.files import Protected
from roicli.model.storage import load_weights, save_weights, weights_file, weights_output
from roicli.model.weights import Factor, Weights
from roicli.reading.datasets.load import photos_of
from roicli.reporting import note
from roicli.speed.threads import within_allowed_cores
from roicli.tools.shrinking import ready_for_int8


@within_allowed_cores()
def average(
    first: Path,
    second: Path,
    output: Path,
    calibrate: Path,
    split: str | None = None,
    backbone: Path | None = None,
) -> None:
    photos = photos_of(calibrate, split)
    read = Protected([*map(weights_file, (first, second)), backbone, calibrate, split, *photos])
    with weights_output(output, read):
        try:
            mean = averaged(load_weights(first, backbone), load_weights(second, backbone))
        except ValueError as error:
            raise UsageError(f"{first} and {second} cannot be averaged: {error}") from error
        save_weights(ready_for_int8(mean.quantised().with_history(step="average"), photos), output)
    note(f"wrote {output}")


def averaged(one: Weights, other: Weights) -> Weights:
    """Raises ValueError for two models whose values do not correspond."""
    earlier, later = sorted((one, other), key=lambda weights: len(weights.spec.history))
    earlier, later = earlier.without_background(), later.without_background()
    history = earlier.spec.history
    if (
        not history
        or later.spec.history[: len(history)] != history
        or later.spec.history == history
    ):
        raise ValueError("neither was trained from the other")
    spec = replace(later.spec, int8_error=None)
    if replace(earlier.spec, int8_error=None) != spec or _shapes(earlier) != _shapes(later):
        raise ValueError("their classes, layers or settings differ; see `roicli info`")
    layers = {
        name: tuple(map(_mean, earlier.layers[name], layer))
        for name, layer in later.layers.items()
        if name not in later.borrowed
    }
    return later.with_layers(layers).uncalibrated()


def _shapes(weights: Weights) -> dict[str, list[tuple[int, ...]]]:
    return {name: [tuple(f.weight.shape) for f in layer] for name, layer in weights.layers.items()}


def _mean(one: Factor, other: Factor) -> Factor:
    bias = None if one.bias is None or other.bias is None else (one.bias + other.bias) / 2
    return Factor((one.float_weight() + other.float_weight()) / 2, bias)
