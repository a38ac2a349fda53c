"""Layers on oneDNN's int8 kernels, for x86 processors.

They pass each other `Quantised` values, which answer the few tensor methods that the model calls
between its layers. So the model's own code runs them unchanged.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from roicli.model.layers import factor_modules, same_padding
from roicli.model.spec import Preprocessing
from roicli.model.weights import Factor, Layer

SIGNED_ZERO = 128  # the maps between two factors; a ReLU's output has its zero at 0


@dataclass(frozen=True)
class Quantised:
    """uint8 `values` that stand for (value - zero) * step. Until rounded, they are floats.

    `widening` is how much coarser than calibrated the steps are, for this image.
    """

    values: Tensor
    step: float
    zero: int = 0
    widening: float = 1.0

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def holding(self, values: Tensor) -> Self:
        return replace(self, values=values)

    def permute(self, *order: int) -> Self:
        return self.holding(self.values.permute(order))

    def flatten(self, start: int) -> Self:
        return self.holding(self.values.flatten(start))

    def relu_(self) -> Self:
        assert self.zero == 0, "only a layer's last factor is followed by a ReLU"
        return self

    def float(self) -> Tensor:
        return (self.values.float() - self.zero) * self.step


def is_chain(backbone: nn.Module) -> bool:
    """Whether these layers can run it: each convolution has a ReLU, and the rest is 2x2 pooling."""
    parts = [
        part
        for part in backbone.children()
        if not (isinstance(part, nn.MaxPool2d) and part.kernel_size == part.stride == 2)
    ]
    factors = (factor for layer in parts[::2] for factor in factor_modules(layer))
    return (
        len(parts) % 2 == 0
        and all(isinstance(factor, nn.Conv2d) and factor.stride == (1, 1) for factor in factors)
        and all(isinstance(part, nn.ReLU) for part in parts[1::2])
    )


def step_for(magnitude: float, zero: int) -> float:
    return max(magnitude, 1e-6) / (255 - zero)


def rounded(values: Tensor) -> Tensor:
    return truncated(values + 0.5)


def truncated(values: Tensor) -> Tensor:
    """Floats, which this changes, as uint8. By way of int16 it takes half as long."""
    return values.clamp_(0, 255).to(torch.int16).to(torch.uint8)


def float_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear` in float32, whose MKL takes twice as long on AMD's processors."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return outputs


class Int8Product:
    """One int8 convolution or matrix product, of inputs whose zero is at `zero`."""

    def __init__(
        self, factor: Factor, zero: int, activation: str = "none", is_padded: bool = False
    ) -> None:
        weight, onednn = factor.weight.contiguous(), torch.ops.onednn  # packing ignores strides
        geometry: tuple[object, ...] = ()
        if weight.ndim == 4:
            padding = (0, 0) if is_padded else same_padding(weight)
            geometry = ([1, 1], padding, [1, 1], 1)  # stride, padding, dilation, groups
            packed = onednn.qconv_prepack(weight, factor.scale, 1.0, zero, *geometry, None)
            self._kernel = onednn.qconv2d_pointwise.default
        else:
            packed = onednn.qlinear_prepack(weight, None)
            self._kernel = onednn.qlinear_pointwise.default
        zeros = torch.zeros(len(weight), dtype=torch.long)
        bias = None if factor.bias is None else factor.bias.float()
        self._weights = (packed, factor.scale, zeros, bias, *geometry)
        self._activation: tuple[object, ...] = (activation, [], "none" * (activation == "gelu"))

    def to_int8(self, inputs: Quantised, step: float, zero: int) -> Tensor:
        return self._run(inputs, step, zero, None)

    def to_float(self, inputs: Quantised, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._run(inputs, 1.0, 0, dtype)

    def _run(self, inputs: Quantised, *output: object) -> Tensor:
        source = (inputs.values, inputs.step, inputs.zero)
        outputs: Tensor = self._kernel(*source, *self._weights, *output, *self._activation)
        return outputs


class Int8Layer(nn.Module):
    """A layer and the ReLU after it. `ranges` are the magnitudes expected out of its factors."""

    def __init__(
        self,
        layer: Layer,
        ranges: list[float],
        weight_limit: int,
        *,
        is_padded: bool = False,
        float_output: bool = False,
    ) -> None:
        super().__init__()
        self._float_output, self.output_step = float_output, step_for(ranges[-1], 0)
        zeros = [0, *[SIGNED_ZERO] * (len(layer) - 1), 0]
        self._stages = []
        for index, (factor, magnitude) in enumerate(zip(layer, ranges, strict=True)):
            before, after = zeros[index : index + 2]
            product = Int8Product(
                factor.quantised(weight_limit),
                before,
                "none" if after else "relu",
                is_padded and not index,
            )
            self._stages.append((product, step_for(magnitude, after), after))

    def forward(self, inputs: Quantised) -> Quantised | Tensor:
        if inputs.values.is_floating_point():
            inputs = inputs.holding(rounded(inputs.values))
        for product, step, zero in self._stages:
            if self._float_output and not zero:
                return product.to_float(inputs)
            step *= inputs.widening
            inputs = Quantised(product.to_int8(inputs, step, zero), step, zero, inputs.widening)
        return inputs


class Int8FirstLayer(Int8Layer):
    """Reads (N,H,W,3) pixels as they are, because its weights take in the normalising."""

    def __init__(
        self, layer: Layer, ranges: list[float], weight_limit: int, rules: Preprocessing
    ) -> None:
        order = [2, 1, 0] if rules.channel_order == "bgr" else [0, 1, 2]
        mean, std = (torch.tensor(values)[order, None, None] for values in (rules.mean, rules.std))
        first = Factor(layer[0].float_weight()[:, order] / std).quantised(weight_limit)
        bias = -(first.float_weight() * mean).sum((1, 2, 3))
        first = replace(first, bias=bias if layer[0].bias is None else bias + layer[0].bias)
        super().__init__((first, *layer[1:]), ranges, weight_limit, is_padded=True)
        self._margins, self._mean_colour = same_padding(first.weight), rounded(mean.flatten())

    def forward(self, pixels: Tensor) -> Quantised | Tensor:  # type: ignore[override]
        (count, height, width, _), (top, left) = pixels.shape, self._margins
        # The padding has to be what normalises to zero. Whole rows of it are filled quickest.
        padded = self._mean_colour.repeat(width + 2 * left).repeat(count, height + 2 * top, 1)
        padded = padded.unflatten(2, (-1, 3))
        inside = rounded(pixels) if pixels.is_floating_point() else pixels
        padded[:, top : top + height, left : left + width] = inside
        return super().forward(Quantised(padded.permute(0, 3, 1, 2), 1.0))


class Int8MaxPool(nn.Module):
    """2x2 max-pooling. torch's own kernel is slow on uint8."""

    def __init__(self, ceil_mode: bool) -> None:
        super().__init__()
        self.ceil_mode = ceil_mode

    def forward(self, inputs: Quantised) -> Quantised:
        maps = inputs.values
        height, width = maps.shape[2:]
        if self.ceil_mode and (height % 2 or width % 2):
            maps = functional.pad(maps, (0, width % 2, 0, height % 2))
        maps = torch.maximum(maps[:, :, :-1:2], maps[:, :, 1::2])
        return inputs.holding(torch.maximum(maps[..., :-1:2], maps[..., 1::2]))
