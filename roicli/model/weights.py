"""A model in memory: its spec, and each layer as one linear map or a chain of them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from roicli.model.spec import BACKGROUND_LAYER, OUTPUT_LAYERS, Spec


@dataclass(frozen=True)
class Factor:
    """A convolution (out, in, h, w), a matrix (out, in) or a LayerNorm (out,).

    An int8 weight has a scale for each row. fc6 reads its input in height, width, channel order.
    """

    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None

    def float_weight(self) -> Tensor:
        if self.scale is None:
            return self.weight.float()
        return self.weight.float().mul_(_per_row(self.scale, self.weight))

    def quantised(self, limit: int = 127) -> Self:
        """This factor with integer weights in -limit..limit."""
        if self.weight.ndim == 1 or (self.scale is not None and limit == 127):
            return self
        weight = self.float_weight()
        scale = weight.flatten(1).abs().amax(1).clamp(min=1e-20) / limit
        integers = (weight / _per_row(scale, weight)).round_().to(torch.int8)
        return replace(self, weight=integers, scale=scale)


Layer = tuple[Factor, ...]


@dataclass(frozen=True)
class Weights:
    """A model's settings and values, as a weights file holds them.

    `ranges` has, for each layer, the largest magnitude expected out of each factor. `borrowed`
    layers are the pretrained backbone's own: a file records their digest and not their tensors.
    """

    spec: Spec
    layers: dict[str, Layer]
    ranges: dict[str, list[float]] = field(default_factory=dict)
    borrowed: frozenset[str] = frozenset()

    def with_layers(self, changed: Mapping[str, Layer]) -> Self:
        layers = self.layers | dict(changed)
        return replace(self, layers=layers, borrowed=self.borrowed - set(changed))

    def without_background(self) -> Self:
        """For when the layers that the stored regions came from have changed."""
        layers = {name: layer for name, layer in self.layers.items() if name != BACKGROUND_LAYER}
        return replace(self, layers=layers)

    def quantised(self) -> Self:
        """A quarter of the size. The small output layers and the borrowed ones stay as they are."""
        names = [name for name in self.layers if name not in (*OUTPUT_LAYERS, *self.borrowed)]
        return self.with_layers(
            {name: tuple(f.quantised() for f in self.layers[name]) for name in names}
        )

    def uncalibrated(self) -> Self:
        """After a change of values. Only a frozen, borrowed transformer's ranges still hold."""
        ranges = self.ranges if set(self.ranges) <= self.borrowed else {}
        return replace(self, ranges=ranges, spec=replace(self.spec, int8_error=None))

    def with_history(self, **step: object) -> Self:
        return replace(self, spec=replace(self.spec, history=(*self.spec.history, step)))


def multiplied_out(layer: Layer) -> Layer:
    """A chain of matrices, or a 3x1 and a 1x3 convolution, as one."""
    whole = Factor(layer[0].float_weight(), layer[0].bias)
    for factor in layer[1:]:
        weight = factor.float_weight()
        if weight.ndim == 4:  # not exact at a map's left and right edge, where the first is padded
            product, weight = (
                torch.einsum("orax,riyb->oiyx", weight, whole.weight),
                weight.sum((2, 3)),
            )
        else:
            product = weight @ whole.weight
        biases = [
            bias
            for bias in (factor.bias, None if whole.bias is None else weight @ whole.bias)
            if bias is not None
        ]
        whole = Factor(product, torch.stack(biases).sum(0) if biases else None)
    return (whole,)


def digest(*layers: Layer) -> str:
    """Tells layers apart by their values."""
    state = hashlib.sha256()
    for factor in (factor for layer in layers for factor in layer):
        for tensor in (factor.weight, factor.bias, factor.scale):
            if tensor is not None:
                state.update(raw_bytes(tensor))
    return state.hexdigest()[:16]


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().flatten().view(torch.uint8).numpy().data


def _per_row(values: Tensor, weight: Tensor) -> Tensor:
    return values.view(-1, *[1] * (weight.ndim - 1))
