"""AdamW with a warm-up and a cosine decay, and step sizes that suit each layer."""

import math

import torch
from torch import nn

from roicli.model.layers import FloatFactor
from roicli.model.network import Network


class Optimiser:
    """`rates` gives each trained layer's peak step as a share of its weights' typical size.

    Factors differ in scale by a hundred times, so no single learning rate suits them all.
    """

    def __init__(self, network: Network, rates: dict[str, float], steps: int) -> None:
        groups = []
        for name, rate in rates.items():
            for factor in network.layer(name).modules():
                if isinstance(factor, FloatFactor):
                    # Copied, because the weights that the network was built from share the memory.
                    for key, shared in list(factor.named_parameters()):
                        setattr(factor, key, nn.Parameter(shared.detach().clone()))
                    peak = rate * float(factor.weight.detach().square().mean().sqrt())
                    groups.append({"params": list(factor.parameters()), "peak": peak})
        self.adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.05, fused=True)
        self._steps = steps

    def step(self, index: int) -> None:
        warm_up = min(1.0, (index + 1) / min(300, max(1, self._steps // 10)))
        decay = (1 + math.cos(math.pi * index / self._steps)) / 2
        for group in self.adam.param_groups:
            group["lr"] = group["peak"] * warm_up * decay
        self.adam.step()
        self.adam.zero_grad()
