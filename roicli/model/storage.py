"""The weights file: safetensors, with the spec as JSON in its metadata (docs/weights.md)."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from roicli.choices import DINOV2
from roicli.errors import UsageError
from roicli.files import Place, Protected, check_output_file, locked, replacing
from roicli.model.backbones import BACKBONES, backbone_of
from roicli.model.fit_head import FitHead
from roicli.model.head import Head
from roicli.model.shapes import ShapeCheck
from roicli.model.spec import BACKGROUND_LAYER, Spec
from roicli.model.weights import Factor, Layer, Weights, digest, raw_bytes

FORMAT_VERSION = 2
_PARTS = ("weight", "bias", "scale")


def weights_file(weights: Place | None = None) -> Path:
    """The file that `weights=` means. The shipped ones are inside the package, or beside it."""
    if weights is not None and os.fspath(weights) != DINOV2:
        return Path(weights)
    package = Path(__file__).parents[1]
    root = package if (package / "weights").is_dir() else package.parent
    return root / "weights" / f"{weights or 'voc'}.safetensors"


def write_tensors(
    path: Path, kind: str, tensors: dict[str, Tensor], header: dict[str, Any]
) -> None:
    on_cpu = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    header = {"kind": kind, "format_version": FORMAT_VERSION, **header, "crc32": _crc32(on_cpu)}
    with replacing(path) as temporary:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        try:
            save_file(on_cpu, temporary, metadata={"roicli": json.dumps(header)})
        except SafetensorError as error:
            raise OSError(f"{path}: {error}") from error
        temporary.chmod(usual_mode)


def read_header(path: Path, kind: str) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"{path}: no such {kind} file")
    try:
        with safe_open(path, "pt") as stored:
            header = dict(json.loads((stored.metadata() or {})["roicli"]))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path}: not a whole roicli {kind} file; `roicli convert` imports other checkpoints"
        ) from error
    if header.get("kind") != kind:
        raise UsageError(f"{path}: this is a {header.get('kind')} file, not a {kind} file")
    if header.get("format_version") not in (1, FORMAT_VERSION):
        raise UsageError(f"{path}: format {header.get('format_version')} needs a newer roicli")
    return header


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    header = read_header(path, kind)
    # Copied, or they would change with the file.
    tensors = {key: mapped.clone() for key, mapped in load_file(path).items()}
    if "crc32" in header and header["crc32"] != _crc32(tensors):
        raise UsageError(f"{path}: its values do not match its checksum; copy or download it again")
    return tensors, header


def _crc32(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(raw_bytes(tensors[key]), checksum)
    return checksum


@contextmanager
def weights_output(path: Path, read: Protected) -> Iterator[None]:
    """Holds `path` for a run that will write weights there. Only other weights may be replaced."""
    check_output_file(path)
    read.check(path)
    if path.is_file() and path.stat().st_size:
        try:
            read_header(path, "weights")
        except UsageError:
            raise UsageError(
                f"{path} is not a roicli weights file, so it will not be replaced; remove it, or "
                "choose another output"
            ) from None
    with locked(path):
        yield


def save_weights(weights: Weights, path: Path) -> None:
    write_tensors(path, "weights", *pack(weights))


def load_weights(weights: Place | None = None, backbone: Place | None = None) -> Weights:
    """A file's weights (by default the shipped ones), with any borrowed layers filled in."""
    path = weights_file(weights)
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
            "pretrained_digest": digest(layer) if name in weights.borrowed else None,
        }
        for name, layer in weights.layers.items()
    }
    return tensors, {"spec": asdict(weights.spec), "layers": layers}


def unpack(
    tensors: dict[str, Tensor], header: dict[str, Any], path: Path, backbone: Place | None
) -> Weights:
    try:
        spec, entries = msgspec.convert(header["spec"], Spec), header["layers"]
        if spec.backbone not in BACKBONES:
            raise UsageError(f"{path}: its backbone, {spec.backbone}, needs a newer roicli")
        key = "imagenet_digest" if header["format_version"] == 1 else "pretrained_digest"
        digests = {name: entry[key] for name, entry in entries.items() if entry[key]}
        borrowed = _borrowed_layers(spec, digests, path, backbone) if digests else {}
        layers = {
            name: borrowed.get(name) or _layer(tensors, name, len(entry["factors"]))
            for name, entry in entries.items()
        }
        ranges = {name: entry["ranges"] for name, entry in entries.items() if entry["ranges"]}
        check_shapes(spec, ShapeCheck(layers))
    except KeyError as error:
        raise UsageError(f"{path}: damaged weights file: {error} is missing") from error
    except (TypeError, ValueError, AttributeError, msgspec.ValidationError) as error:
        raise UsageError(f"{path}: damaged weights file: {error}") from error
    return Weights(spec, layers, ranges, frozenset(borrowed))


def check_shapes(spec: Spec, check: ShapeCheck) -> None:
    """Raises ValueError naming the first layer that is missing or misshapen."""
    channels = backbone_of(spec).channels(check)
    if spec.rpn:
        rpn_conv = check.pointwise if spec.head == "fit" else check.convolution
        hidden, anchors = rpn_conv("rpn_conv", channels), len(spec.rpn.anchors)
        check.pointwise("rpn_score", hidden, anchors)
        check.pointwise("rpn_delta", hidden, 4 * anchors)
    (FitHead if spec.head == "fit" else Head).check(check, channels, len(spec.classes))


def _borrowed_layers(
    spec: Spec, digests: dict[str, str], path: Path, own_copy: Place | None
) -> dict[str, Layer]:
    backbone = backbone_of(spec)
    layers = backbone.pretrained(digests, Path(own_copy) if own_copy else None)
    if any(digest(layers[name]) != wanted for name, wanted in digests.items()):
        raise UsageError(
            f"{path} was trained on another {backbone.title} than "
            f"{own_copy or backbone.hub_file.repository}; pass that one as `backbone=`"
        )
    return layers


def _layer(tensors: dict[str, Tensor], name: str, factor_count: int) -> Layer:
    factors = []
    for index in range(factor_count):
        key = f"{name}.{index}"
        weight = tensors[f"{key}.weight"]
        has_bias = index == factor_count - 1 and name != BACKGROUND_LAYER
        bias = tensors[f"{key}.bias"] if has_bias else tensors.get(f"{key}.bias")
        scale = None if weight.is_floating_point() else tensors[f"{key}.scale"]
        factors.append(Factor(weight, bias, scale))
    return tuple(factors)
