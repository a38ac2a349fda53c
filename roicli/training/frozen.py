"""The layers that training leaves alone, run at inference speed and, if it helps, only once."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from roicli.files import replacing
from roicli.model.hardware import int8_weight_limit
from roicli.model.network import Network
from roicli.model.weights import Weights, digest
from roicli.training.cache import MAP_SUFFIX


class FrozenLayers:
    """A cached map is named by a hash of its input pixels and layers, so it cannot go stale."""

    def __init__(
        self,
        weights: Weights,
        names: Sequence[str],
        precision: str,
        device: torch.device,
        cache: Path | None,
    ) -> None:
        self._network = Network(weights, precision, names).to(device)
        self._names, self._cache, self._device = names, cache, device
        ranges = [weights.ranges.get(name) for name in names]
        layers = digest(*(weights.layers[name] for name in names))
        self._identity = repr(
            (layers, ranges, weights.spec.preprocessing, precision, int8_weight_limit())
        )

    @torch.no_grad()
    def __call__(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        maps = self._cached(pixels, self._cache) if self._cache else self._compute(pixels)
        maps = maps.to(self._device, dtype)
        return maps * self._network.layer(self._names[-1]).output_scale if self._names else maps

    def _compute(self, pixels: Tensor) -> Tensor:
        return self._network.backbone(self._network.normalise(pixels), self._names)

    def _cached(self, pixels: Tensor, cache: Path) -> Tensor:
        key = hashlib.sha256(f"{self._identity}{pixels.shape}".encode())
        key.update(pixels.contiguous().numpy().data)
        path = cache / f"{key.hexdigest()[:32]}{MAP_SUFFIX}"
        with suppress(OSError, SafetensorError):
            return load_file(path)["maps"].permute(0, 3, 1, 2)
        maps = self._compute(pixels)
        with suppress(OSError), replacing(path) as temporary:  # a full disk costs only time
            temporary.write_bytes(save({"maps": maps.permute(0, 2, 3, 1).cpu().contiguous()}))
        return maps
