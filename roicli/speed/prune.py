"""Dropping the channels of a map that the others can stand in for (He, Zhang and Sun 2017)."""

import torch
from torch import Tensor

from roicli.model.weights import Factor
from roicli.speed.factorise import least_squares, sample_positions


def best_channels(maps: Tensor, reader: Factor, count: int) -> Tensor:
    """The `count` channels of (N,C,H,W) `maps` that tell most of what the `reader` makes of all.

    They are chosen one at a time, each for what those before it leave unexplained.
    """
    unexplained = torch.cov(sample_positions(maps).T).double()
    taps = reader.weight.transpose(0, 1).flatten(1).double()
    worth = unexplained @ (taps @ taps.T) @ unexplained
    floor = unexplained.diagonal().max() * 1e-9 + 1e-30
    is_kept = torch.zeros(len(unexplained), dtype=torch.bool)
    for _ in range(count):
        gains = worth.diagonal() / unexplained.diagonal().clamp(min=floor)
        best = int(gains.masked_fill(is_kept, -torch.inf).argmax())
        is_kept[best] = True
        # Every channel loses the part of it that is a multiple of the chosen one.
        shares = unexplained[best] / unexplained[best, best].clamp(min=floor)
        unexplained = unexplained - shares.outer(unexplained[best])
        worth = worth - shares.outer(worth[best])
        worth = worth - worth[:, best].outer(shares)
    return is_kept.nonzero()[:, 0]


def reading_fewer(reader: Factor, fewer: Tensor, maps: Tensor) -> Factor:
    """A convolution of `fewer` channels that gives about what `reader` gives on all of `maps`."""
    mixing, offsets = least_squares(sample_positions(fewer), sample_positions(maps))
    bias = reader.weight.sum((2, 3)) @ offsets + (0 if reader.bias is None else reader.bias)
    return Factor(torch.einsum("oiyx,ik->okyx", reader.weight, mixing).contiguous(), bias)
