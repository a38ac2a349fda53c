"""Stored layers as torch's own modules, and back."""

import torch
from torch import Tensor, nn

from roicli.model.weights import Factor, Layer


def as_module(layer: Layer, dtype: torch.dtype = torch.float32) -> nn.Module:
    """An `nn.Conv2d`, `nn.Linear` or `nn.LayerNorm`; for a factorised layer, a sequence of two."""
    factors = [_factor_module(factor, dtype) for factor in layer]
    return factors[0] if len(factors) == 1 else nn.Sequential(*factors)


def factor_modules(module: nn.Module) -> list[nn.Module]:
    return list(module) if isinstance(module, nn.Sequential) else [module]


def as_layer(module: nn.Module) -> Layer:
    """A module's present values, copied to the CPU."""

    def copied(tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", torch.float32, copy=True).contiguous()

    return tuple(
        Factor(**{name: copied(value) for name, value in factor.named_parameters()})
        for factor in factor_modules(module)
    )


def unfreeze(module: nn.Module) -> None:
    """Makes a module trainable, with its own copy of the values that it shared with its weights."""
    for part in module.modules():
        for name, shared in list(part.named_parameters(recurse=False)):
            setattr(part, name, nn.Parameter(shared.detach().clone()))


def in_float32(hidden: Tensor) -> Tensor:
    """For the small output layers, which are never run in half precision: boxes need the digits."""
    return hidden if torch.is_autocast_enabled(hidden.device.type) else hidden.float()


def same_padding(kernel: Tensor) -> tuple[int, int]:
    return kernel.shape[2] // 2, kernel.shape[3] // 2


def _factor_module(factor: Factor, dtype: torch.dtype) -> nn.Module:
    weight, has_bias = factor.float_weight().to(dtype), factor.bias is not None
    outputs, inputs = len(weight), len(weight[0]) if weight.ndim > 1 else 0
    module: nn.Conv2d | nn.Linear | nn.LayerNorm
    # On the meta device no values are drawn, only to be replaced.
    if weight.ndim == 1:
        module = nn.LayerNorm(outputs, eps=1e-6, device="meta")
    elif weight.ndim == 2:
        module = nn.Linear(inputs, outputs, has_bias, device="meta")
    else:
        kernel, padding = (weight.shape[2], weight.shape[3]), same_padding(weight)
        module = nn.Conv2d(inputs, outputs, kernel, padding=padding, bias=has_bias, device="meta")
        weight = weight.contiguous(memory_format=torch.channels_last)
    module.weight = nn.Parameter(weight, requires_grad=False)
    if factor.bias is not None:
        module.bias = nn.Parameter(factor.bias.to(dtype), requires_grad=False)
    return module
