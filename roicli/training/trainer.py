"""One optimisation step at a time. The step's number fixes its photos and all its randomness."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from roicli.building import build_model, float_layers
from roicli.concurrency import map_ahead
from roicli.errors import InputError
from roicli.inference.encoded import EncodedImage
from roicli.model.backbones import backbone_of
from roicli.model.backbones.base import Backbone
from roicli.model.layers import as_layer, factor_modules
from roicli.model.optimiser import Optimiser
from roicli.model.pooling import RoIPooling
from roicli.model.resizing import scale_photo
from roicli.model.spec import BACKGROUND_LAYER, OUTPUT_LAYERS
from roicli.model.weights import Weights
from roicli.reading.examples import Dataset
from roicli.reading.images import Photo
from roicli.speed.accelerate import quick_pooling
from roicli.speed.dropout import ByteDropout
from roicli.speed.hardware import FLOAT_TYPES, fastest_training_float, has_int8, reader_threads
from roicli.training.fit_losses import FitLoss
from roicli.training.frozen import FrozenLayers
from roicli.training.losses import DetectionLoss
from roicli.training.muon import Muon
from roicli.training.processes import process_rank, with_shared_gradients
from roicli.training.views import View, make_view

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


class Trainer:
    """The model in training. Its `backbone` is only the part that learns, after `_frozen`."""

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

        precision = quick = recipe.precision
        if precision == "auto":
            precision = fastest_training_float(device)
            quick = "int8" if has_int8(device) and start.ranges else precision
        self._dtype = FLOAT_TYPES[precision]
        self._frozen = FrozenLayers(start, recipe.tune_from, quick, device, cache)

        layers = float_layers(start)
        self.model = build_model(start, layers).train()
        assert isinstance(self.model.backbone, Backbone)
        self.model.backbone = self.model.backbone.split(recipe.tune_from)[1]
        self.model.to(device)
        self.model.pool = quick_pooling(self.model.pool, device)
        tuned = backbone_of(start.spec).tuned_layers(recipe.tune_from)
        self.optimiser: Optimiser | Muon
        loss: DetectionLoss | FitLoss
        if start.spec.head == "fit":
            self._layers = {name: layers[name] for name in (*tuned, *_FIT_HIDDEN, *OUTPUT_LAYERS)}
            hidden, outputs = (
                [layers[name] for name in part] for part in ((*tuned, *_FIT_HIDDEN), OUTPUT_LAYERS)
            )
            self.optimiser = Muon(hidden, outputs, recipe.rate, self.steps, self._dtype)
            loss = FitLoss(self.model, torch.Generator())
        else:
            rates = dict.fromkeys(tuned, _BACKBONE_RATE) | _HEAD_RATES
            self._layers = {name: layers[name] for name in rates}
            self.optimiser = Optimiser(
                ((layers[name], rate * recipe.rate) for name, rate in rates.items()), self.steps
            )
            loss = self._classic_loss()
        self.loss_names, self._loss = loss.names, with_shared_gradients(loss)

    def _classic_loss(self) -> DetectionLoss:
        model, pooling, generator = self.model, self._start.spec.pooling, torch.Generator()
        assert isinstance(model.head.dropout, nn.Dropout)
        model.head.dropout = ByteDropout(model.head.dropout.p, generator)
        pools = {
            mode: quick_pooling(RoIPooling(pooling.rule(mode), model.pool.stride), self._device)
            for mode in pooling.trained_modes
        }
        stored = self._start.layers.get(BACKGROUND_LAYER)
        if stored:  # they are what its first factor gave, so that has to stay as it is
            factor_modules(model.head.fc6)[0].requires_grad_(False)
        background = stored[0].float_weight().to(self._device) if stored else None
        return DetectionLoss(model, pools, self._recipe.hard_examples, generator, background)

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
        spec, augment = self._start.spec, recipe.tune_from is not None
        return [
            make_view(examples[order[i % len(order)]], spec, augment, first_seed + i)
            for i in places
        ]

    def backpropagate(self, step: int, views: list[View]) -> Tensor:
        maps = [self._frozen(view.pixels, self._dtype) for view in views]
        self.model.train()
        with self.autocast():
            losses: Tensor = self._loss(views, maps)
        if not losses.isfinite().all():
            names = ", ".join(str(view.example.path) for view in views)
            raise InputError(f"the loss is not finite at step {step + 1} ({names}); lower `rate=`")
        losses.mean(0).sum().backward()
        return losses.detach().mean(0).cpu()

    @torch.no_grad()
    def encode(self, photo: Photo) -> EncodedImage:
        """A photo as the model sees it now, for validation inside `autocast`."""
        spec = self._start.spec
        scaled = scale_photo(photo, spec.preprocessing, backbone_of(spec).stride)
        maps = self.model.eval().backbone(self._frozen(scaled.pixels, self._dtype))
        return EncodedImage(self.model, scaled, maps, self._device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16
        )

    def weights(self) -> Weights:
        return self._start.with_layers(
            {name: as_layer(layer) for name, layer in self._layers.items()}
        )

    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, parameter in self._parameters():
            tensors[name] = parameter
            tensors |= {f"{name}/{k}": v for k, v in self.optimiser.state[parameter].items()}
        return tensors

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor]) -> None:
        for name, parameter in self._parameters():
            parameter.copy_(tensors[name])
            for key in (key for key in tensors if key.startswith(f"{name}/")):
                # The fused optimiser needs its moments laid out in memory as the parameter is.
                like = parameter if tensors[key].ndim else tensors[key]
                copy = torch.empty_like(like, device=parameter.device).copy_(tensors[key])
                self.optimiser.state[parameter][key.removeprefix(f"{name}/")] = copy

    def _parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """What is being trained, under the names that a checkpoint stores."""
        for name, layer in self._layers.items():
            for index, factor in enumerate(factor_modules(layer)):
                yield from factor.named_parameters(f"layers.{name}.factors.{index}")
