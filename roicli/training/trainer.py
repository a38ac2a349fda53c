"""One optimisation step at a time. The step's number fixes its photos and all its randomness."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from roicli.concurrency import map_ahead
from roicli.errors import InputError
from roicli.model.encoded import EncodedImage
from roicli.model.hardware import FLOAT_TYPES, fastest_training_float, has_int8, reader_threads
from roicli.model.network import Network
from roicli.model.resizing import Scaled
from roicli.model.spec import CONVS
from roicli.model.weights import Weights
from roicli.reading.examples import Dataset
from roicli.training.frozen import FrozenLayers
from roicli.training.losses import DetectionLoss
from roicli.training.optimiser import Optimiser
from roicli.training.processes import in_step, process_rank
from roicli.training.views import View, make_view

# Peak steps as shares of each layer's typical weight. New layers start small and move fastest.
_CONV_RATE = 3e-3
_HEAD_RATES = {
    "rpn_conv": 1.5e-2,
    "rpn_score": 3e-2,
    "rpn_delta": 5e-2,
    "fc6": 6e-3,
    "fc7": 6e-3,
    "cls_score": 4e-2,
    "bbox_pred": 5e-2,
}


@dataclass(frozen=True)
class Recipe:
    """`tune_from` is the first convolution that learns; with None the backbone is frozen."""

    epochs: int
    seed: int = 0
    batch_size: int = 2
    tune_from: str | None = None
    rate: float = 1.0
    precision: str = "auto"
    hard_examples: bool = False


class Trainer:
    def __init__(
        self,
        start: Weights,
        dataset: Dataset,
        recipe: Recipe,
        device: torch.device,
        cache: Path | None = None,
    ) -> None:
        self._start, self.dataset, self._recipe, self._device = start, dataset, recipe, device
        self.steps_per_epoch = math.ceil(len(dataset.examples) / recipe.batch_size)
        self.steps = self.steps_per_epoch * recipe.epochs

        split = CONVS.index(recipe.tune_from) if recipe.tune_from else len(CONVS)
        precision = (
            fastest_training_float(device) if recipe.precision == "auto" else recipe.precision
        )
        quick = "int8" if recipe.precision == "auto" and has_int8(device) else precision
        self._frozen = FrozenLayers(
            start, CONVS[:split], quick if split else precision, device, cache
        )
        self._dtype, self._tuned_convs = FLOAT_TYPES[precision], CONVS[split:]

        rates = dict.fromkeys(CONVS[split:], _CONV_RATE) | _HEAD_RATES
        self.network = Network(start, names=rates).to(device)
        self.optimiser = Optimiser(
            self.network, {k: v * recipe.rate for k, v in rates.items()}, self.steps
        )
        # A low-rank head has little room to overfit; a whole one gets the classic dropout.
        dropout = 0.5 if len(start.layers["fc6"]) == 1 else 0.2
        self._loss = in_step(
            DetectionLoss(self.network, self._tuned_convs, dropout, recipe.hard_examples)
        )

    def run(self, first_step: int) -> Iterator[tuple[int, Tensor]]:
        """After each step, yields how many are done and that step's mean losses."""
        steps = range(first_step, self.steps)
        for step, views in zip(
            steps, map_ahead(self.views, steps, reader_threads(self._device)), strict=True
        ):
            losses = self.backpropagate(step, views)
            self.optimiser.step(step)
            yield step + 1, losses

    def views(self, step: int) -> list[View]:
        """This process's share of the step's batch."""
        recipe, examples = self._recipe, self.dataset.examples
        epoch, batch = divmod(step, self.steps_per_epoch)
        rng = np.random.default_rng([recipe.seed, epoch])
        order, first_seed = rng.permutation(len(examples)), int(rng.integers(2**31))
        rank, processes = process_rank()
        places = range(batch * recipe.batch_size, (batch + 1) * recipe.batch_size)[rank::processes]
        rules, augment = self._start.spec.preprocessing, recipe.tune_from is not None
        return [
            make_view(examples[order[i % len(order)]], rules, augment, first_seed + i)
            for i in places
        ]

    def backpropagate(self, step: int, views: list[View]) -> Tensor:
        maps = [self._frozen(view.pixels, self._dtype) for view in views]
        with self.autocast():
            losses: Tensor = self._loss(views, maps)
        if not losses.isfinite().all():
            names = ", ".join(str(view.example.path) for view in views)
            raise InputError(f"the loss is not finite at step {step + 1} ({names}); lower --rate")
        losses.mean(0).sum().backward()
        return losses.detach().mean(0).cpu()

    @torch.no_grad()
    def encode(self, scaled: Scaled) -> EncodedImage:
        """An image as the model sees it now, for validation."""
        with self.autocast():
            maps = self.network.backbone(
                self._frozen(scaled.pixels, self._dtype), self._tuned_convs
            )
        return EncodedImage(self.network, scaled, maps, self._start.spec.pooling.mode, maps.is_cuda)

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16
        )

    def weights(self) -> Weights:
        return self._start.with_layers(self.network.snapshot(self.network.layers))

    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.network.named_parameters():
            tensors[name] = parameter
            tensors |= {f"{name}/{k}": v for k, v in self.optimiser.adam.state[parameter].items()}
        return tensors

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor]) -> None:
        for name, parameter in self.network.named_parameters():
            parameter.copy_(tensors[name])
            # The fused optimiser needs its moments laid out in memory as the parameter is.
            self.optimiser.adam.state[parameter] = {
                "step": tensors[f"{name}/step"].to(parameter.device, copy=True),
                **{
                    k: torch.empty_like(parameter).copy_(tensors[f"{name}/{k}"])
                    for k in ("exp_avg", "exp_avg_sq")
                },
            }
