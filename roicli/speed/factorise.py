"""Splitting a layer in two so that it gives nearly the same outputs on real inputs."""

import torch
from torch import Tensor
from torch.nn import functional

from roicli.model.layers import as_module
from roicli.model.weights import Factor, Layer, multiplied_out

_SAMPLES = 60_000  # positions per fit: tens for each unknown of the widest layer
# A channel that is quiet in the samples may not be so elsewhere. This much of the mean variance,
# times the unknowns per sample, is added to every direction's.
_DOUBT = 1.0


def factorise_matrix(layer: Layer, inputs: Tensor, rank: int) -> Layer:
    """Keep the `rank` directions in which the layer's outputs vary most on (N, in) `inputs`."""
    outputs = as_module(layer)(inputs)
    mean = outputs.mean(0)
    centred = outputs - mean
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(centred))
    variances, directions = variances[-rank:], directions[:, -rank:]
    first = directions.T @ multiplied_out(layer)[0].weight
    balance = _balance(variances)
    first, second = first / balance[:, None], directions * balance
    first_bias = -first @ inputs.mean(0)  # a centred hidden vector wastes none of int8's range
    return Factor(first, first_bias), Factor(second, mean)


def truncate_matrix(layer: Layer, rank: int) -> Layer:
    """Keep the largest singular values."""
    (whole,) = multiplied_out(layer)
    directions = torch.linalg.eigh(whole.weight @ whole.weight.T).eigenvectors[:, -rank:]
    return Factor(directions.T @ whole.weight), Factor(directions.contiguous(), whole.bias)


def factorise_convolution(whole: Factor, inputs: Tensor, targets: Tensor, rank: int) -> Layer:
    """A 3x1 and a 1x3 convolution that map `inputs` to `targets`, both (N, C, H, W).

    The 3x1 is Jaderberg et al.'s (2014), from an SVD weighted by the inputs' covariance. The 1x3
    is a least-squares fit, so it also makes up for errors in earlier layers (Zhang et al. 2015).
    """
    weight = whole.float_weight().double()
    out_channels, in_channels = weight.shape[:2]
    columns = _neighbours(inputs, vertical=True)
    doubt = _DOUBT * columns.shape[1] / len(columns)
    spread, axes = torch.linalg.eigh(torch.cov(columns.T).double())
    root = (spread.clamp(min=1e-12) + spread.mean() * doubt).sqrt()
    matrix = weight.permute(1, 2, 0, 3).reshape(in_channels * 3, out_channels * 3)
    left, singular, right = torch.linalg.svd((axes * root).T @ matrix, full_matrices=False)
    balance = _balance(singular[:rank] ** 2)
    first = (axes / root) @ left[:, :rank] * (singular[:rank] / balance)
    second = (right[:rank] * balance[:, None]).view(-1, out_channels, 3).transpose(0, 1).flatten(1)
    first = first.T.float()
    vertical = Factor(first.reshape(-1, in_channels, 3, 1), -first @ columns.mean(0))

    rows, second = _neighbours(as_module((vertical,))(inputs), vertical=False), second.float()
    change, bias = least_squares(rows, sample_positions(targets) - rows @ second.T)
    return vertical, Factor((second + change).reshape(out_channels, -1, 1, 3), bias)


def least_squares(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The (out, in) matrix and the bias that best map (N, in) `inputs` to (N, out) `targets`."""
    centred = inputs - inputs.mean(0)
    gram = (centred.T @ centred).double()
    gram.diagonal().add_(gram.diagonal().mean() * _DOUBT * len(gram) / len(inputs) + 1e-12)
    matrix = torch.linalg.solve(gram, (centred.T @ targets).double()).float().T
    return matrix, targets.mean(0) - matrix @ inputs.mean(0)


def _balance(variances: Tensor) -> Tensor:
    """Split each direction's spread evenly between the factors, so both quantise well."""
    spread = variances.clamp(min=variances.max() * 1e-8 + 1e-20).sqrt()
    return (spread / spread.mean()).sqrt()


def sample_positions(maps: Tensor) -> Tensor:
    """(N, C) vectors at positions that depend only on the maps' size."""
    count, _, height, width = maps.shape
    generator = torch.Generator().manual_seed(0)
    chosen = torch.randperm(count * height * width, generator=generator)[:_SAMPLES]
    return maps[chosen // (height * width), :, chosen // width % height, chosen % width]


def _neighbours(maps: Tensor, vertical: bool) -> Tensor:
    """Each sampled position with the one before and after it, as (N, C * 3)."""
    axis = 2 if vertical else 3
    padded = functional.pad(maps, (0, 0, 1, 1) if vertical else (1, 1))
    shifted = [padded.narrow(axis, offset, maps.shape[axis]) for offset in range(3)]
    return torch.stack([sample_positions(part) for part in shifted], -1).flatten(1)
