"""From cues to the chance of each kind of mistake, on one scale for all kinds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from roicli.ops.logistic import fit_logistic

_USUAL_RATE, _RATES = 0.05, (0.01, 0.3)  # mistakes of one kind for each labelled box
_MOST_ROWS = 20_000  # of each kind: plenty for so few weights
_PENALTY = 1.0
_FITS, _RECOUNTS = 4, 20


def chances(real: Tensor, made: Sequence[Tensor]) -> Tensor:
    """(R,M): how likely each row of `real` cues is a mistake, of each of the M kinds in `made`.

    A logistic regression tells the real rows from the made mistakes. Some real rows are mistakes
    too, so it is fitted again without those that seem so. They also tell how common each kind is.
    """
    kinds = [kind for kind, own in enumerate(made) if len(own)]
    result = torch.zeros(len(real), len(made))
    if not kinds or not len(real):
        return result
    groups = [_sample(own) for own in (real, *(made[kind] for kind in kinds))]
    inputs, counts = torch.cat(groups), torch.tensor([len(own) for own in groups])
    labels = torch.arange(len(groups)).repeat_interleave(counts)
    mean, spread = inputs.mean(0), inputs.std(0).clamp(min=1e-3)
    inputs, sampled = (inputs - mean) / spread, len(groups[0])
    whole = torch.tensor([len(real), *(len(made[kind]) for kind in kinds)])
    weights = torch.ones(len(inputs))
    for _ in range(_FITS):
        weight, bias = fit_logistic(inputs, labels, len(groups), _PENALTY / len(inputs), weights)
        bias = bias + (whole / counts).log()
        logits = torch.addmm(bias, inputs[:sampled], weight.T)
        odds = (logits[:, 1:] - logits[:, :1]).exp().sum(1) * _USUAL_RATE
        weights[:sampled] = (1 - odds).clamp(min=0)
    logits = torch.addmm(bias, (real - mean) / spread, weight.T)
    rates = torch.full((len(kinds),), _USUAL_RATE)
    for _ in range(_RECOUNTS):
        shares = (logits + functional.pad(rates.log(), (1, 0))).softmax(1)[:, 1:]
        rates = (shares.sum(0) / whole[1:]).clamp(*_RATES)
    result[:, kinds] = shares
    return result


def _sample(rows: Tensor) -> Tensor:
    return rows[:: -(-len(rows) // _MOST_ROWS)]
