"""AdamW with a warm-up and a cosine decay, and step sizes that suit each layer."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from roicli.model.layers import factor_modules, unfreeze


class Optimiser:
    """Trains layers, each with its peak step as a share of its weights' typical size.

    Factors differ in scale by a hundred times, so no single learning rate suits them all.
    """

    def __init__(self, rates: Iterable[tuple[nn.Module, float]], steps: int) -> None:
        groups = []
        for layer, rate in rates:
            unfreeze(layer)
            for factor in factor_modules(layer):
                peak = rate * float(factor.get_parameter("weight").detach().square().mean().sqrt())
                groups.append({"params": list(factor.parameters()), "peak": peak})
        self._adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.05, fused=True)
        self.state: dict[Tensor, Any] = self._adam.state
        self._steps = steps

    def step(self, index: int) -> None:
        warm_up = min(1.0, (index + 1) / min(300, max(1, self._steps // 10)))
        decay = (1 + math.cos(math.pi * index / self._steps)) / 2
        for group in self._adam.param_groups:
            group["lr"] = group["peak"] * warm_up * decay
        self._adam.step()
        self._adam.zero_grad()
