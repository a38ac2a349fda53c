"""Muon (Jordan et al. 2024), which trains a `FitHead` to 3 mAP more than AdamW in the same steps.

torch's own takes no convolutions, and always computes in bf16, which many processors only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from roicli.model.layers import unfreeze

_MATRIX_RATE, _OTHER_RATE, _DECAY, _MOMENTUM = 0.025, 2e-3, 0.05, 0.9
_WARM_UP_STEPS, _FALLING_SHARE = 30, 0.7


class Muon:
    """Like `Optimiser`. The `hidden` layers' matrices take orthogonal steps, the rest AdamW's."""

    def __init__(
        self,
        hidden: Iterable[nn.Module],
        outputs: Iterable[nn.Module],
        rate: float,
        steps: int,
        dtype: torch.dtype,
    ) -> None:
        hidden, outputs = nn.ModuleList(hidden), nn.ModuleList(outputs)
        unfreeze(hidden)
        unfreeze(outputs)
        self._matrices = [values for values in hidden.parameters() if values.ndim > 1]
        others = [
            *(values for values in hidden.parameters() if values.ndim == 1),
            *outputs.parameters(),
        ]
        self._adam = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=_DECAY, fused=True)
        self.state: dict[Tensor, Any] = self._adam.state
        self._rate, self._steps, self._dtype = rate, steps, dtype

    @torch.no_grad()
    def step(self, index: int) -> None:
        rise = (index + 1) / min(_WARM_UP_STEPS, self._steps / 5)
        fall = (1 - index / self._steps) / _FALLING_SHARE
        rate = self._rate * min(rise, 1, fall)
        for matrix in self._matrices:
            assert matrix.grad is not None
            state = self.state[matrix]
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            ahead = matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
            change = orthogonalised(ahead.to(self._dtype).reshape(len(matrix), -1))
            matrix.mul_(1 - rate * _MATRIX_RATE * _DECAY)
            matrix.sub_(change.view(matrix.shape), alpha=rate * _MATRIX_RATE)
            matrix.grad = None
        self._adam.param_groups[0]["lr"] = rate * _OTHER_RATE
        self._adam.step()
        self._adam.zero_grad()


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same directions with all singular values near 1, by Newton-Schulz steps."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
