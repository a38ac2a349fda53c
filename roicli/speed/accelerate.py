"""Builds the ordinary model with quicker modules in the places of some of its own."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import nn

from roicli.building import build_model
from roicli.model.backbones import backbone_of
from roicli.model.backbones.dinov2 import Dinov2
from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.fit_head import FitPooling
from roicli.model.layers import as_module
from roicli.model.normalise import Normalise
from roicli.model.pooling import RoIPooling
from roicli.model.spec import BACKGROUND_LAYER, OUTPUT_LAYERS
from roicli.model.weights import Weights
from roicli.ops.pooling import TORCHVISION_RULES
from roicli.speed import dinov2
from roicli.speed.chunks import ChunkedRCNN
from roicli.speed.hardware import FLOAT_TYPES, float_precision, int8_weight_limit
from roicli.speed.int8 import SIGNED_ZERO, Int8Layer, Int8MaxPool, Int8Normalise
from roicli.speed.overflow import GuardedBackbone
from roicli.speed.pooling import QuickPooling

_BEFORE_OUTPUT_LAYERS = ("rpn_conv", "fc7")


def accelerate(
    weights: Weights, precision: str, device: torch.device, pool: str | None = None
) -> tuple[Normalise, FasterRCNN]:
    """The model for inference at a precision, after the module that prepares its pixels."""
    plain = build_model(weights, _quick_layers(weights, weights.layers, precision), pool)
    # fp32 is the reference, so it keeps torchvision's kernels where there are any.
    is_reference = precision == "fp32" and plain.pool.rule in TORCHVISION_RULES
    model = ChunkedRCNN(
        _quick_backbone(plain.backbone, weights, precision, device),
        plain.rpn,
        plain.pool if is_reference else quick_pooling(plain.pool, device),
        plain.head,
        plain.coder,
    )
    model.head.dropout = nn.Identity()
    return _normalise(weights, precision).to(device), model.to(device).eval()


def accelerate_backbone(
    weights: Weights, precision: str, device: torch.device, before: str | None = None
) -> nn.Module:
    """From pixels to the backbone's maps, or to the input of its layer called `before`."""
    plain = _backbone(weights, precision, before)
    parts = [
        _normalise(weights, precision),
        _quick_backbone(plain, weights, precision, device, before),
    ]
    if precision == "int8" and _is_dinov2(weights):
        parts.append(dinov2.AsBytes())
    return nn.Sequential(*parts).to(device)


def quick_pooling(plain: RoIPooling, device: torch.device) -> RoIPooling:
    if device.type != "cpu":
        return plain
    if isinstance(plain, FitPooling):
        plain.grid = QuickPooling(plain.grid)
        return plain
    return QuickPooling(plain)


def _is_dinov2(weights: Weights) -> bool:
    """Only its transformer is int8. In a chain of convolutions, all but the output layers are."""
    return backbone_of(weights.spec) is Dinov2


def _normalise(weights: Weights, precision: str) -> Normalise:
    rules = weights.spec.preprocessing
    if precision == "int8" and not _is_dinov2(weights):
        return Int8Normalise(rules)
    return Normalise(rules, FLOAT_TYPES[float_precision(precision)])


def _quick_layers(weights: Weights, names: Iterable[str], precision: str) -> dict[str, nn.Module]:
    of_backbone = backbone_of(weights.spec).layer_names

    def quick(name: str) -> nn.Module:
        if name in OUTPUT_LAYERS or (precision == "int8" and dinov2.runs_in_float32(name)):
            return as_module(weights.layers[name])
        if precision != "int8" or _is_dinov2(weights):
            return as_module(weights.layers[name], FLOAT_TYPES[float_precision(precision)])
        return Int8Layer(
            weights.layers[name],
            weights.ranges[name],
            int8_weight_limit(),
            input_zero=SIGNED_ZERO if name == of_backbone[0] else 0,
            float_output=name in _BEFORE_OUTPUT_LAYERS,
        )

    return {name: quick(name) for name in names if name != BACKGROUND_LAYER}


def _backbone(weights: Weights, precision: str, before: str | None) -> nn.Module:
    backbone = backbone_of(weights.spec)
    layers = _quick_layers(weights, backbone.layer_names, precision)
    return backbone(weights.spec, layers).split(before)[0]


def _quick_backbone(
    backbone: nn.Module,
    weights: Weights,
    precision: str,
    device: torch.device,
    before: str | None = None,
) -> nn.Module:
    """Swaps a backbone's parts for those that suit its quick layers."""
    if _is_dinov2(weights) and device.type == "cpu":
        dinov2.quicken(backbone, weights, precision)
        return backbone
    if precision != "int8":
        return backbone
    for name, part in list(backbone.named_children()):
        if isinstance(part, nn.ReLU):  # the int8 layer before it has done that
            setattr(backbone, name, nn.Identity())
        elif isinstance(part, nn.MaxPool2d):
            setattr(backbone, name, Int8MaxPool(part.ceil_mode))
    exact = float_precision(precision)
    return GuardedBackbone(backbone, partial(_backbone, weights, exact, before), FLOAT_TYPES[exact])
