"""How wide each layer of a backbone may stay, for the backbone to be so many times cheaper."""

from collections.abc import Mapping

from roicli.errors import UsageError
from roicli.model.backbones import backbone_of
from roicli.model.backbones.base import Width
from roicli.model.weights import Layer, Weights

_BLOCK = 16  # int8 kernels work on this many channels at a time
_SLOW_RANKS = 192  # at multiples of this, oneDNN picks a kernel that is up to five times slower
_WORTH_SPLITTING = 0.75  # two kernels are slower than one that does as many multiplications
_STEPS, _MOST_STEPS = 100, 160  # to the backbone's `slim` widths, and past them


def widths_for(weights: Weights, speed: float | None) -> dict[str, Width]:
    """Without a `speed`, every channel stays and the `factorisable` layers get half rank.

    With one, all widths move from there towards the backbone's `slim` ones until it is reached.
    """
    backbone, present = backbone_of(weights.spec), present_widths(weights)
    halved = present | {
        name: Width(present[name].channels, max(present[name].channels // 2, 1))
        for name in backbone.factorisable
        if present[name].rank is None
    }
    if speed is None:
        return halved
    before = multiplications(present, backbone.strides)
    for step in range(_MOST_STEPS + 1):
        widths = _between(halved, backbone.slim, step / _STEPS)
        if (reached := before / multiplications(widths, backbone.strides)) >= speed:
            return widths
    raise UsageError(f"`speed={speed:g}` would leave too little: the most is {reached - 0.05:.1f}")


def present_widths(weights: Weights) -> dict[str, Width]:
    return {name: width_of(weights.layers[name]) for name in backbone_of(weights.spec).layer_names}


def width_of(layer: Layer) -> Width:
    return Width(len(layer[-1].weight), len(layer[0].weight) if len(layer) > 1 else None)


def multiplications(widths: Mapping[str, Width], strides: Mapping[str, int]) -> float:
    """For each pixel of the image."""
    inputs = (3, *(width.channels for width in widths.values()))
    return sum(
        _cost(channels, width) / strides[name] ** 2
        for channels, (name, width) in zip(inputs, widths.items(), strict=False)
    )


def _cost(inputs: int, width: Width) -> int:
    return 3 * width.rank * (inputs + width.channels) if width.rank else 9 * inputs * width.channels


def _between(wide: Mapping[str, Width], slim: Mapping[str, Width], far: float) -> dict[str, Width]:
    def narrowed(start: int, goal: int) -> int:
        exact = start * (goal / start) ** far
        return min(max(round(exact / _BLOCK), 1) * _BLOCK, start)

    widths, inputs = {}, 3
    for name, width in wide.items():
        whole = Width(narrowed(width.channels, slim[name].channels), None)
        rank = narrowed(width.rank or width.channels, slim[name].rank or whole.channels)
        split = Width(whole.channels, rank - _BLOCK * (rank % _SLOW_RANKS == 0))
        is_worth = _cost(inputs, split) <= _WORTH_SPLITTING * _cost(inputs, whole)
        widths[name] = split if is_worth and (width.rank or slim[name].rank) else whole
        inputs = whole.channels
    return widths
