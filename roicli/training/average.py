"""The mean of a model and one trained on from it, which is often better than either."""

from dataclasses import replace

from roicli.model.weights import Factor, Weights


def averaged(one: Weights, other: Weights) -> Weights:
    """Raises ValueError for two models whose values do not correspond."""
    earlier, later = sorted((one, other), key=lambda weights: len(weights.spec.history))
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
    return replace(later.with_layers(layers), spec=spec, ranges={})


def _shapes(weights: Weights) -> dict[str, list[tuple[int, ...]]]:
    return {name: [tuple(f.weight.shape) for f in layer] for name, layer in weights.layers.items()}


def _mean(one: Factor, other: Factor) -> Factor:
    bias = None if one.bias is None or other.bias is None else (one.bias + other.bias) / 2
    return Factor((one.float_weight() + other.float_weight()) / 2, bias)
