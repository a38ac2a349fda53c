"""The layers that training leaves alone, run at inference speed and, if it helps, only once."""

import hashlib
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from roicli.cache import MAP_SUFFIX
from roicli.files import write_whole
from roicli.model.backbones import backbone_of
from roicli.model.weights import Weights, digest
from roicli.speed.accelerate import accelerate_backbone
from roicli.speed.hardware import FLOAT_TYPES, fastest_training_float, has_int8, int8_weight_limit
from roicli.speed.int8 import Quantised


class FrozenLayers:
    """The backbone up to the layer `before`, or all of it.

    They give floats of `self.precision`, but at `precision='auto'` may compute in int8.
    A cached map is named by a hash of its input pixels and layers, so it cannot go stale.
    """

    def __init__(
        self,
        weights: Weights,
        before: str | None,
        precision: str,
        device: torch.device,
        cache: Path | None,
    ) -> None:
        self.precision = fastest_training_float(device) if precision == "auto" else precision
        backbone, rules = backbone_of(weights.spec), weights.spec.preprocessing
        names = backbone.frozen_layers(before)
        is_int8 = precision == "auto" and has_int8(device) and weights.ranges and names
        precision = "int8" if is_int8 else self.precision
        self._layers = accelerate_backbone(weights, precision, device, before)
        self._cache, self._device = cache, device
        ranges = [weights.ranges.get(name) for name in names]
        values = digest(*(weights.layers[name] for name in names))
        identity = repr((values, ranges, rules, precision, int8_weight_limit()))
        self._identity = hashlib.sha256(identity.encode()).hexdigest()

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        maps = self._cached(pixels, self._cache) if self._cache else self._computed(pixels)
        maps = maps.float() if isinstance(maps, Quantised) else maps
        return maps.to(self._device, FLOAT_TYPES[self.precision])

    def _computed(self, pixels: Tensor) -> Tensor | Quantised:
        maps: Tensor | Quantised = self._layers(pixels[None].to(self._device))
        return maps

    def _cached(self, pixels: Tensor, cache: Path) -> Tensor | Quantised:
        key = hashlib.sha256(f"{self._identity}{pixels.shape}".encode())
        key.update(pixels.contiguous().numpy().data)
        path = cache / f"{key.hexdigest()[:32]}{MAP_SUFFIX}"
        with suppress(OSError, SafetensorError):
            return _unpacked(load(path.read_bytes()))
        maps = self._computed(pixels)
        with suppress(OSError):  # a full disk costs only time
            write_whole(path, save(_packed(maps)))
        return maps


def _packed(maps: Tensor | Quantised) -> dict[str, Tensor]:
    if isinstance(maps, Quantised):
        steps = torch.tensor([maps.step, maps.zero], dtype=torch.float64)
        return _packed(maps.values) | {"steps": steps}
    return {"maps": maps.permute(0, 2, 3, 1).cpu().contiguous()}


def _unpacked(stored: dict[str, Tensor]) -> Tensor | Quantised:
    maps = stored["maps"].permute(0, 3, 1, 2)
    if "steps" not in stored:
        return maps
    step, zero = stored["steps"].tolist()
    return Quantised(maps, step, int(zero))
