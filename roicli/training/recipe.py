"""How a run trains: its settings, the layers that learn, and how fast each does."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from roicli.model.backbones import backbone_of
from roicli.model.optimiser import Optimiser
from roicli.model.spec import FCS, OUTPUT_LAYERS, Spec
from roicli.training.muon import Muon

# Peak steps as shares of each layer's typical weight. New layers start small and move fastest.
_BACKBONE_RATE = 3e-3
_HEAD_RATES = {
    "rpn_conv": 1.5e-2,
    "rpn_score": 3e-2,
    "rpn_delta": 5e-2,
    "fc6": 6e-3,
    "fc7": 6e-3,
    "cls_score": 4e-2,
    "bbox_pred": 5e-2,
}
_READER_RATE = 0.2
_FIT_HIDDEN = ("rpn_conv", "fc6", "fc6_side", "fc6_norm", "fc7")


@dataclass(frozen=True)
class Recipe:
    """How a run trains. `tune_from` is the backbone's first layer that learns, if any does."""

    epochs: int
    seed: int = 0
    batch_size: int = 2
    tune_from: str | None = None
    rate: float = 1.0
    precision: str = "auto"
    hard_examples: bool = False


def make_optimiser(
    spec: Spec,
    recipe: Recipe,
    layers: Mapping[str, nn.Module],
    readers: Mapping[str, nn.Module],
    steps: int,
    dtype: torch.dtype,
) -> tuple[Optimiser | Muon, dict[str, nn.Module]]:
    """The optimiser, and the layers that it trains. Only a run with a teacher has `readers`."""
    tuned = backbone_of(spec).tuned_layers(recipe.tune_from)
    if spec.head == "fit":
        hidden, outputs = (
            {name: layers[name] for name in names}
            for names in ((*tuned, *_FIT_HIDDEN), OUTPUT_LAYERS)
        )
        return Muon(hidden.values(), outputs.values(), recipe.rate, steps, dtype), hidden | outputs
    rates = dict.fromkeys(tuned, _BACKBONE_RATE) | _HEAD_RATES
    learning = {name: layers[name] for name in rates} | dict(readers)
    rates |= dict.fromkeys(readers, _READER_RATE)
    by_muon = [layers[name] for name in (*tuned, "rpn_conv", *FCS)] if readers else []
    peaks = ((learning[name], rate * recipe.rate) for name, rate in rates.items())
    return Optimiser(peaks, steps, by_muon, dtype), learning
