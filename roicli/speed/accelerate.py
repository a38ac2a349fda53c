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
from roicli.speed import chain, dinov2
from roicli.speed.chunks import ChunkedRCNN
from roicli.speed.hardware import FLOAT_TYPES, float_precision
from roicli.speed.pooling import QuickPooling


def accelerate(
    weights: Weights, precision: str, device: torch.device, pool: str | None = None
) -> tuple[nn.Module, FasterRCNN]:
    """The model for inference at a precision, after the module that prepares its pixels."""
    plain = build_model(weights, _quick_layers(weights, weights.layers, precision), pool)
    # fp32 is the reference, so it keeps torchvision's kernels where there are any.
    is_reference = precision == "fp32" and plain.pool.rule in TORCHVISION_RULES
    prepare, backbone = _quick_backbone(plain.backbone, weights, precision, device)
    model = ChunkedRCNN(
        backbone,
        plain.rpn,
        plain.pool if is_reference else quick_pooling(plain.pool, device),
        plain.head,
        plain.coder,
    )
    model.head.dropout = nn.Identity()
    return prepare.to(device), model.to(device).eval()


def accelerate_backbone(
    weights: Weights, precision: str, device: torch.device, before: str | None = None
) -> nn.Module:
    """From pixels to the backbone's maps, or to the input of its layer called `before`."""
    kind = backbone_of(weights.spec)
    plain = kind(weights.spec, _quick_layers(weights, kind.layer_names, precision)).split(before)[0]
    parts = nn.Sequential(*_quick_backbone(plain, weights, precision, device, before))
    if precision == "int8" and kind is Dinov2:
        parts.append(dinov2.AsBytes())
    return parts.to(device)


def quick_pooling(plain: RoIPooling, device: torch.device) -> RoIPooling:
    if device.type != "cpu":
        return plain
    if isinstance(plain, FitPooling):
        plain.grid = QuickPooling(plain.grid)
        return plain
    return QuickPooling(plain)


def _quick_layers(weights: Weights, names: Iterable[str], precision: str) -> dict[str, nn.Module]:
    int8_layer = dinov2.int8_layer if backbone_of(weights.spec) is Dinov2 else chain.int8_layer

    def quick(name: str) -> nn.Module:
        if precision == "int8":
            return int8_layer(weights, name)
        return as_module(
            weights.layers[name], FLOAT_TYPES["fp32" if name in OUTPUT_LAYERS else precision]
        )

    return {name: quick(name) for name in names if name != BACKGROUND_LAYER}


def _quick_backbone(
    backbone: nn.Module,
    weights: Weights,
    precision: str,
    device: torch.device,
    before: str | None = None,
) -> tuple[nn.Module, nn.Module]:
    """What prepares its pixels, and the backbone with the parts that suit its quick layers."""
    exact = float_precision(precision)
    if backbone_of(weights.spec) is Dinov2 and device.type == "cpu":
        dinov2.quicken(backbone, weights, precision)
    elif precision == "int8":
        in_floats = partial(accelerate_backbone, weights, exact, device, before)
        return nn.Identity(), chain.int8_backbone(backbone, in_floats)
    return Normalise(weights.spec.preprocessing, FLOAT_TYPES[exact]), backbone
