"""ImageNet's VGG16, from the Hugging Face hub or a local file."""

import os
import pickle
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from roicli.errors import UsageError
from roicli.model.spec import CONVS, POOLED_SIZE
from roicli.model.weights import Factor, Layer

HUB_REPOSITORY, HUB_FILE = "timm/vgg16.tv_in1k", "model.safetensors"
FEATURE_INDICES = dict(zip(CONVS, (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), strict=True))
# timm's name first, then torchvision's.
_KEYS = {name: (f"features.{index}",) for name, index in FEATURE_INDICES.items()} | {
    "fc6": ("pre_logits.fc1", "classifier.0"),
    "fc7": ("pre_logits.fc2", "classifier.3"),
}


def imagenet_layers(names: Iterable[str], path: Path | None = None) -> dict[str, Layer]:
    path = path or _hub_file()
    tensors = _read(path)
    layers: dict[str, Layer] = {}
    for name in names:
        key = next((k for k in _KEYS[name] if {f"{k}.weight", f"{k}.bias"} <= set(tensors)), None)
        if key is None:
            raise UsageError(f"{path}: no {_KEYS[name][-1]}.weight and .bias; expected a VGG16")
        weight = tensors[f"{key}.weight"].float()
        if name not in CONVS:
            weight = channels_last_columns(weight) if name == "fc6" else weight.flatten(1)
        layers[name] = (Factor(weight, tensors[f"{key}.bias"].float()),)
    return layers


def channels_last_columns(fc6: Tensor) -> Tensor:
    """Reorder fc6's inputs from channel, height, width to height, width, channel."""
    return fc6.reshape(len(fc6), -1, POOLED_SIZE**2).transpose(1, 2).flatten(1)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix.lower() in (".pth", ".pt", ".bin"):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
        return load_file(path)
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        problem = "is not a VGG16 .safetensors or .pth file" if path.is_file() else "is missing"
        raise UsageError(f"{path} {problem}") from error


def _hub_file() -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(HUB_REPOSITORY, HUB_FILE), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(HUB_REPOSITORY, HUB_FILE))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UsageError(
            f"ImageNet's VGG16 could not be downloaded ({type(error).__name__}): fetch {HUB_FILE} "
            f"from huggingface.co/{HUB_REPOSITORY} and pass it as --backbone"
        ) from error
