"""A layer in floating point: whole or factorised, convolution or matrix, trainable."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from roicli.model.weights import Factor, Layer


class FloatFactor(nn.Module):
    def __init__(self, factor: Factor, dtype: torch.dtype) -> None:
        super().__init__()
        weight = factor.float_weight().to(dtype)
        if weight.ndim == 4:
            weight = weight.contiguous(memory_format=torch.channels_last)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if factor.bias is None else nn.Parameter(factor.bias.to(dtype), False)

    def forward(self, inputs: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(self.weight.dtype)
        if self.weight.ndim == 2:
            return functional.linear(inputs, self.weight, self.bias)
        return functional.conv2d(inputs, self.weight, self.bias, padding=same_padding(self.weight))


class FloatLayer(nn.Module):
    output_scale = 1.0  # what one unit of the output is worth; an int8 layer's differs

    def __init__(self, layer: Layer, relu: bool, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.factors = nn.Sequential(*(FloatFactor(factor, dtype) for factor in layer))
        self.relu = relu

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.factors(inputs)
        return outputs.relu_() if self.relu else outputs

    def snapshot(self) -> Layer:
        """The present values, copied to the CPU."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().to("cpu", torch.float32, copy=True).contiguous()

        return tuple(
            Factor(copy(factor.weight), None if factor.bias is None else copy(factor.bias))
            for factor in self.factors
            if isinstance(factor, FloatFactor)
        )


def same_padding(kernel: Tensor) -> list[int]:
    return [kernel.shape[2] // 2, kernel.shape[3] // 2]
