"""Builds the ordinary model with quicker modules in the places of some of its own."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import nn

from roicli.building import build_model
from roicli.model.backbones import backbone_of
from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.layers import as_module
from roicli.model.normalise import Normalise
from roicli.model.pooling import RoIPooling
from roicli.model.spec import OUTPUT_LAYERS
from roicli.model.weights import Weights
from roicli.ops.pooling import TORCHVISION_RULES
from roicli.speed.chunks import ChunkedRCNN
from roicli.speed.hardware import FLOAT_TYPES, fastest_training_float, int8_weight_limit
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
        _quick_backbone(plain.backbone, weights, precision),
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
    parts = _quick_backbone(_backbone(weights, precision, before), weights, precision, before)
    return nn.Sequential(_normalise(weights, precision), parts).to(device)


def quick_pooling(plain: RoIPooling, device: torch.device) -> RoIPooling:
    return QuickPooling(plain) if device.type == "cpu" else plain


def _normalise(weights: Weights, precision: str) -> Normalise:
    rules = weights.spec.preprocessing
    return Int8Normalise(rules) if precision == "int8" else Normalise(rules, FLOAT_TYPES[precision])


def _quick_layers(weights: Weights, names: Iterable[str], precision: str) -> dict[str, nn.Module]:
    of_backbone = backbone_of(weights.spec).layer_names

    def quick(name: str) -> nn.Module:
        if name in OUTPUT_LAYERS:
            return as_module(weights.layers[name])
        if precision != "int8":
            return as_module(weights.layers[name], FLOAT_TYPES[precision])
        return Int8Layer(
            weights.layers[name],
            weights.ranges[name],
            int8_weight_limit(),
            input_zero=SIGNED_ZERO if name == of_backbone[0] else 0,
            float_output=name in _BEFORE_OUTPUT_LAYERS,
        )

    return {name: quick(name) for name in names}


def _backbone(weights: Weights, precision: str, before: str | None) -> nn.Module:
    backbone = backbone_of(weights.spec)
    layers = _quick_layers(weights, backbone.layer_names, precision)
    return backbone(weights.spec, layers).split(before)[0]


def _quick_backbone(
    backbone: nn.Module, weights: Weights, precision: str, before: str | None = None
) -> nn.Module:
    """Swaps what lies between a backbone's int8 layers."""
    if precision != "int8":
        return backbone
    for name, part in list(backbone.named_children()):
        if isinstance(part, nn.ReLU):  # the int8 layer before it has done that
            setattr(backbone, name, nn.Identity())
        elif isinstance(part, nn.MaxPool2d):
            setattr(backbone, name, Int8MaxPool(part.ceil_mode))
    exact = fastest_training_float(torch.device("cpu"))
    return GuardedBackbone(backbone, partial(_backbone, weights, exact, before), FLOAT_TYPES[exact])
