"""From cues to the chance of each kind of mistake, on one scale for all kinds.

A small network learns to tell the dataset's real rows from mistakes that were made on purpose.
Some real rows are mistakes too, so its loss takes them for a mixture of sound rows and of each
kind of mistake.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_USUAL_RATE, _RATES = 0.05, (0.01, 0.3)  # mistakes of one kind for each labelled box
_MOST_ROWS = 10_000  # of each kind: plenty for so few weights
_HIDDEN, _STEPS = 16, 60
_PENALTY, _MOST_DECAY = 10.0, 0.003  # without that cap, a small dataset would learn nothing
_TURNS, _RECOUNTS = 3, 20


def chances(images: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """For each image, (R,M): how likely each of its real rows is a mistake of each kind.

    An image has (R,C) real cues, and then the cues of each of M kinds of made mistake. It is
    judged by a network that was fitted to other images.
    """
    networks = [
        _Network(_joined([own for number, own in enumerate(images) if number % _TURNS != turn]))
        for turn in range(_TURNS)
    ]
    odds = torch.cat([networks[number % _TURNS](own[0]) for number, own in enumerate(images)])
    made = torch.tensor([list(map(len, own[1:])) for own in images]).sum(0).clamp(min=1)
    rates = torch.full(made.shape, _USUAL_RATE)
    for _ in range(_RECOUNTS):  # the chances tell how common each kind is, and that tells them
        shares = functional.pad(odds + rates.log(), (1, 0)).softmax(1)[:, 1:]
        rates = (shares.sum(0) / made).clamp(*_RATES)
    return list(shares.split([len(own[0]) for own in images]))


def _joined(images: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(group) for group in zip(*images, strict=True)]


class _Network:
    """From (R,C) cues to (R,M) logs of how many made rows have such cues for each sound row."""

    def __init__(self, groups: list[Tensor]) -> None:
        """`groups` are the real rows' cues, and then each kind's."""
        samples = [own[:: len(own) // _MOST_ROWS + 1] for own in groups]
        counts, whole = (torch.tensor(list(map(len, own))) for own in (samples, groups))
        cues, kinds = torch.cat(samples), len(groups) - 1
        self._mean = cues.mean(0)
        self._spread = (cues - self._mean).square().mean(0).sqrt().clamp(min=1e-3)
        self._is_taught = (counts[1:] > 0) & (counts[0] > 0)
        width = cues.shape[1]
        self._shapes = (width, _HIDDEN), (width + _HIDDEN, kinds), (_HIDDEN,), (kinds,)
        random = torch.Generator().manual_seed(0)
        self._values = torch.randn(sum(map(math.prod, self._shapes)), generator=random) / 10
        if self._is_taught.any():
            log_sampled = (counts.clamp(min=1) / whole.clamp(min=1)).log()
            self._fit(self._inputs(cues), counts, log_sampled)

    def __call__(self, cues: Tensor) -> Tensor:
        odds = self._forward(self._inputs(cues), self._values)
        return odds.where(self._is_taught, -math.inf)

    def _inputs(self, cues: Tensor) -> Tensor:
        """Bounded, since a cue far beyond the usual ones is no ground for certainty."""
        return ((cues - self._mean) / self._spread).clamp(-4, 4)

    def _layers(self, values: Tensor) -> list[Tensor]:
        """The two weights, and then their biases."""
        parts = values.split([math.prod(shape) for shape in self._shapes])
        return [own.view(shape) for own, shape in zip(parts, self._shapes, strict=True)]

    def _forward(self, inputs: Tensor, values: Tensor) -> Tensor:
        first, last, first_bias, last_bias = self._layers(values)
        hidden = functional.silu(inputs @ first + first_bias)
        return torch.cat([inputs, hidden], 1) @ last + last_bias

    @torch.enable_grad()
    def _fit(self, inputs: Tensor, counts: Tensor, log_sampled: Tensor) -> None:
        from scipy.optimize import minimize

        groups, decay = torch.repeat_interleave(counts), min(_PENALTY / len(inputs), _MOST_DECAY)

        def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            values = torch.tensor(flat, dtype=torch.float32, requires_grad=True)
            made = self._forward(inputs, values)
            real = functional.pad(made + math.log(_USUAL_RATE), (1, 0)).logsumexp(1, keepdim=True)
            error = functional.cross_entropy(torch.cat([real, made], 1) + log_sampled, groups)
            size = sum(own.square().sum() for own in self._layers(values)[:2])
            loss = error + decay / 2 * size
            return loss.item(), torch.autograd.grad(loss, values)[0].double().numpy()

        start, options = self._values.numpy(), {"maxiter": _STEPS}
        found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
        self._values = torch.from_numpy(found.x).float()
