"""A layer on oneDNN's int8 kernels, for x86 processors.

Activations are plain uint8 tensors with one scale each. A ReLU's output uses the whole range;
the image and the maps between two factors are signed, with zero at 128.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from roicli.model.layers import same_padding
from roicli.model.weights import Factor, Layer


class Grid(NamedTuple):
    """A uint8 value q stands for (q - zero) * scale."""

    scale: float
    zero: int

    @classmethod
    def covering(cls, magnitude: float, signed: bool) -> "Grid":
        magnitude = max(magnitude, 1e-6)
        return cls(magnitude / 127, 128) if signed else cls(magnitude / 255, 0)


class Int8Factor:
    """With no output grid, the result is float32."""

    def __init__(self, factor: Factor, source: Grid, target: Grid | None, relu: bool) -> None:
        weight, onednn = factor.weight, torch.ops.onednn
        zeros = torch.zeros(len(weight), dtype=torch.long)
        bias = None if factor.bias is None else factor.bias.float()
        output = (*(target or (1.0, 0)), None if target else torch.float32)
        self._arguments: tuple[object, ...]
        activation: tuple[object, ...] = ("relu" if relu else "none", [], "")
        if weight.ndim == 4:
            geometry = (
                [1, 1],
                same_padding(weight),
                [1, 1],
                1,
            )  # stride, padding, dilation, groups
            packed = onednn.qconv_prepack(weight, factor.scale, *source, *geometry, None)
            self._kernel = onednn.qconv2d_pointwise.default
            self._arguments = (*source, packed, factor.scale, zeros, bias, *geometry)
        else:
            packed = onednn.qlinear_prepack(weight, None)
            self._kernel = onednn.qlinear_pointwise.default
            self._arguments = (*source, packed, factor.scale, zeros, bias)
        self._arguments += (*output, *activation)

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._kernel(inputs, *self._arguments)
        return outputs


class Int8Layer(nn.Module):
    def __init__(
        self, layer: Layer, source: Grid, ranges: list[float], float_output: bool, limit: int
    ) -> None:
        super().__init__()
        self.source = source
        self.output_grid = Grid.covering(ranges[-1], signed=False)
        self.output_scale = 1.0 if float_output else self.output_grid.scale
        sources = [source, *(Grid.covering(magnitude, signed=True) for magnitude in ranges[:-1])]
        targets = [*sources[1:], None if float_output else self.output_grid]
        self._factors = [
            Int8Factor(factor.quantised(limit), grid, target, relu=factor is layer[-1])
            for factor, grid, target in zip(layer, sources, targets, strict=True)
        ]

    def forward(self, inputs: Tensor) -> Tensor:
        """Takes uint8, or floats that are already in steps of the source grid."""
        if inputs.is_floating_point():
            inputs = inputs.add_(self.source.zero + 0.5).clamp_(0, 255).to(torch.uint8)
        for factor in self._factors:
            inputs = factor(inputs)
        return inputs
