"""AdamW or Muon with a warm-up and a cosine decay, and step sizes that suit each layer."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from roicli.model.layers import factor_modules, unfreeze

_MOMENTUM = 0.9
_ORTHOGONAL_SHARE = 0.4  # of a rate: AdamW's steps are about this much of theirs, too


class Optimiser:
    """Trains layers, each with its peak step as a share of its weights' typical size.

    Factors differ in scale by a hundred times, so no single learning rate suits them all.
    The weights of `orthogonal` layers take Muon's steps, worked out in `dtype`.
    """

    def __init__(
        self,
        rates: Iterable[tuple[nn.Module, float]],
        steps: int,
        orthogonal: Iterable[nn.Module] = (),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        groups, orthogonal = [], set(orthogonal)
        self._matrices: list[tuple[Tensor, float]] = []
        for layer, rate in rates:
            unfreeze(layer)
            for factor in factor_modules(layer):
                own = dict(factor.named_parameters())
                peak = rate * float(own["weight"].detach().square().mean().sqrt())
                if layer in orthogonal:
                    self._matrices.append((own.pop("weight"), peak * _ORTHOGONAL_SHARE))
                groups.append({"params": list(own.values()), "peak": peak})
        self._adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.05, fused=True)
        self.state: dict[Tensor, Any] = self._adam.state
        self._steps, self._dtype = steps, dtype

    @torch.no_grad()
    def step(self, index: int) -> None:
        warm_up = min(1.0, (index + 1) / min(300, max(1, self._steps // 10)))
        share = warm_up * (1 + math.cos(math.pi * index / self._steps)) / 2
        for matrix, peak in self._matrices:
            if matrix.grad is not None:
                to_unit_size = max(len(matrix), matrix[0].numel()) ** 0.5
                change = orthogonal_change(matrix, self.state[matrix], self._dtype)
                matrix.sub_(change, alpha=peak * share * to_unit_size)
        for group in self._adam.param_groups:
            group["lr"] = group["peak"] * share
        self._adam.step()
        self._adam.zero_grad()


def orthogonal_change(matrix: Tensor, state: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    """Muon's direction (Jordan et al. 2024). It uses up the gradient, and moves the momentum.

    torch's own Muon takes no convolutions, and always computes in bf16, which many processors
    only emulate.
    """
    assert matrix.grad is not None
    if not state:
        state["momentum"] = torch.zeros_like(matrix)
    ahead = matrix.grad.lerp_(state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
    matrix.grad = None
    by_channel = ahead.to(dtype).movedim(1, -1)  # as convolutions lie in memory
    return orthogonalised(by_channel.flatten(1)).reshape(by_channel.shape).movedim(-1, 1)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same directions with all singular values near 1, by Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
