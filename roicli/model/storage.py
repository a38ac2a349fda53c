"""The weights file: safetensors, with the spec as JSON in its metadata (docs/weights.md)."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from roicli.errors import UsageError
from roicli.files import replacing
from roicli.model.imagenet import HUB_REPOSITORY, imagenet_layers
from roicli.model.shapes import check_shapes
from roicli.model.spec import Spec
from roicli.model.weights import Factor, Layer, Weights, digest

FORMAT_VERSION = 1
_PARTS = ("weight", "bias", "scale")


def shipped_weights() -> Path:
    """Inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    root = package if (package / "weights").is_dir() else package.parent
    return root / "weights" / "voc.safetensors"


def write_tensors(
    path: Path, kind: str, tensors: dict[str, Tensor], header: dict[str, Any]
) -> None:
    header = {"kind": kind, "format_version": FORMAT_VERSION, **header}
    with replacing(path) as temporary:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        on_cpu = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        try:
            save_file(on_cpu, temporary, metadata={"roicli": json.dumps(header)})
        except SafetensorError as error:
            raise OSError(f"{path}: {error}") from error
        temporary.chmod(usual_mode)


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.is_file():
        raise UsageError(f"{path}: no such {kind} file")
    try:
        with safe_open(path, "pt") as stored:
            header = dict(json.loads((stored.metadata() or {})["roicli"]))
            tensors = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path}: not a whole roicli {kind} file; `roicli convert` imports other checkpoints"
        ) from error
    if header.get("kind") != kind:
        raise UsageError(f"{path}: this is a {header.get('kind')} file, not a {kind} file")
    if header.get("format_version") != FORMAT_VERSION:
        raise UsageError(f"{path}: format {header.get('format_version')} needs a newer roicli")
    return tensors, header


def save_weights(weights: Weights, path: Path) -> None:
    write_tensors(path, "weights", *pack(weights))


def load_weights(path: Path | None = None, backbone: Path | None = None) -> Weights:
    """The weights at `path` (default: the shipped ones), with any ImageNet layers filled in."""
    path = path or shipped_weights()
    return unpack(*read_tensors(path, "weights"), path, backbone)


def pack(weights: Weights) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors = {
        f"{name}.{index}.{part}": tensor
        for name, layer in weights.layers.items()
        if name not in weights.borrowed
        for index, factor in enumerate(layer)
        for part in _PARTS
        if (tensor := getattr(factor, part)) is not None
    }
    layers = {
        name: {
            "factors": [list(factor.weight.shape) for factor in layer],
            "ranges": weights.ranges.get(name),
            "imagenet_digest": digest(layer) if name in weights.borrowed else None,
        }
        for name, layer in weights.layers.items()
    }
    return tensors, {"spec": asdict(weights.spec), "layers": layers}


def unpack(
    tensors: dict[str, Tensor], header: dict[str, Any], path: Path, backbone: Path | None
) -> Weights:
    try:
        entries = header["layers"]
        borrowed = frozenset(name for name, entry in entries.items() if entry["imagenet_digest"])
        imagenet = imagenet_layers(borrowed, backbone) if borrowed else {}
        if any(digest(imagenet[name]) != entries[name]["imagenet_digest"] for name in borrowed):
            raise UsageError(
                f"{path} was trained on another VGG16 than {backbone or HUB_REPOSITORY}; "
                "pass the one it was trained on as --backbone"
            )
        layers = {
            name: imagenet.get(name) or _layer(tensors, name, len(entry["factors"]))
            for name, entry in entries.items()
        }
        ranges = {name: entry["ranges"] for name, entry in entries.items() if entry["ranges"]}
        weights = Weights(Spec.from_dict(header["spec"]), layers, ranges, borrowed)
        check_shapes(weights)
    except KeyError as error:
        raise UsageError(f"{path}: damaged weights file: {error} is missing") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path}: damaged weights file: {error}") from error
    return weights


def _layer(tensors: dict[str, Tensor], name: str, factor_count: int) -> Layer:
    factors = []
    for index in range(factor_count):
        key = f"{name}.{index}"
        weight = tensors[f"{key}.weight"]
        bias = tensors[f"{key}.bias"] if index == factor_count - 1 else tensors.get(f"{key}.bias")
        scale = None if weight.is_floating_point() else tensors[f"{key}.scale"]
        factors.append(Factor(weight, bias, scale))
    return tuple(factors)
