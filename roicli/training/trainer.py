"""One optimisation step at a time. The step's number fixes its photos and all its randomness."""

import math
from collections.abc import Iterator, Sequence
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
from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.layers import as_layer, factor_modules
from roicli.model.pooling import RoIPooling
from roicli.model.resizing import scale_photo
from roicli.model.spec import BACKGROUND_LAYER
from roicli.model.weights import Weights
from roicli.reading.examples import Dataset
from roicli.reading.images import Photo
from roicli.speed.accelerate import quick_pooling
from roicli.speed.dropout import ByteDropout
from roicli.speed.hardware import FLOAT_TYPES, reader_threads
from roicli.training.fit_losses import FitLoss
from roicli.training.frozen import FrozenLayers
from roicli.training.gradients import Gradients, Loss
from roicli.training.losses import DetectionLoss
from roicli.training.processes import copy_from_first_process, process_rank
from roicli.training.recipe import Recipe, make_optimiser
from roicli.training.taught_losses import TaughtLoss, readers
from roicli.training.teacher import Teacher
from roicli.training.views import MILD, WIDE, View, make_view


class Trainer:
    """The model in training. Its `backbone` is only the part that learns, after `_frozen`."""

    def __init__(
        self,
        start: Weights,
        dataset: Dataset,
        recipe: Recipe,
        device: torch.device,
        cache: Path | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self._start, self.dataset, self._recipe, self._device = start, dataset, recipe, device
        self.steps_per_epoch = math.ceil(len(dataset.examples) / recipe.batch_size)
        self.steps = self.steps_per_epoch * recipe.epochs

        self._frozen = FrozenLayers(start, recipe.tune_from, recipe.precision, device, cache)
        self._dtype, self._teacher = FLOAT_TYPES[self._frozen.precision], teacher
        self._augment = (WIDE if teacher else MILD) if recipe.tune_from else None
        self._all_layers = float_layers(start)
        self.model = self._tuned_part()
        copy_from_first_process(self.model.parameters())
        self._readers = readers(start, teacher, device) if teacher else {}
        self.optimiser, self._layers = make_optimiser(
            start.spec, recipe, self._all_layers, self._readers, self.steps, self._dtype
        )
        classic = TaughtLoss if teacher else DetectionLoss
        self.loss_names = FitLoss.names if start.spec.head == "fit" else classic.names
        self._gradients = Gradients(self._new_loss, recipe.batch_size // process_rank()[1], device)

    def _tuned_part(self) -> FasterRCNN:
        """A new model around the same layers."""
        model = build_model(self._start, self._all_layers).train()
        assert isinstance(model.backbone, Backbone)
        model.backbone = model.backbone.split(self._recipe.tune_from)[1]
        model.pool = quick_pooling(model.pool, self._device)
        return model.to(self._device)

    def _new_loss(self) -> Loss:
        """It shares only the layers with any other, so each can run on its own thread."""
        model, generator = self._tuned_part(), torch.Generator()
        is_fit = self._start.spec.head == "fit"
        loss = FitLoss(model, generator) if is_fit else self._classic_loss(model, generator)

        def of_views(views: Sequence[View]) -> Tensor:
            maps = [self._frozen(view.pixels) for view in views]
            with self.autocast():
                losses: Tensor = loss(views, maps)
            return losses

        return of_views

    def _classic_loss(self, model: FasterRCNN, generator: torch.Generator) -> DetectionLoss:
        pooling = self._start.spec.pooling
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
        parts = model, pools, self._recipe.hard_examples, generator, background
        if self._teacher:
            return TaughtLoss(*parts, self._teacher, self._readers)
        return DetectionLoss(*parts)

    def run(self, first_step: int) -> Iterator[tuple[int, Tensor]]:
        """After each step, yields how many are done and that step's mean losses."""
        steps = range(first_step, self.steps)
        threads = max(reader_threads(self._device), self._gradients.lanes > 1)
        for step, views in zip(steps, map_ahead(self.views, steps, threads), strict=True):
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
        spec, augment = self._start.spec, self._augment
        return [
            make_view(examples[order[i % len(order)]], spec, augment, first_seed + i)
            for i in places
        ]

    def backpropagate(self, step: int, views: list[View]) -> Tensor:
        learning = [values for _, values in self._parameters() if values.requires_grad]
        losses = self._gradients.add_to(learning, views)
        if not losses.isfinite().all():
            names = ", ".join(str(view.example.path) for view in views)
            raise InputError(f"the loss is not finite at step {step + 1} ({names}); lower `rate=`")
        return losses

    @torch.no_grad()
    def encode(self, photo: Photo) -> EncodedImage:
        """A photo as the model sees it now, for validation inside `autocast`."""
        spec = self._start.spec
        scaled = scale_photo(photo, spec.preprocessing, backbone_of(spec).stride)
        maps = self.model.eval().backbone(self._frozen(scaled.pixels))
        return EncodedImage(self.model, scaled, maps, self._device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16
        )

    def weights(self) -> Weights:
        return self._start.with_layers(
            {
                name: as_layer(layer)
                for name, layer in self._layers.items()
                if name not in self._readers
            }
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
