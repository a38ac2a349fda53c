"""From stored weights to the model that they describe."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from roicli.converting.coders import coder_for
from roicli.files import Place
from roicli.model.backbones import backbone_of
from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.fit_head import FitHead, FitPooling
from roicli.model.head import Head
from roicli.model.layers import as_module, unfreeze
from roicli.model.pooling import RoIPooling
from roicli.model.rpn import RegionProposalNetwork
from roicli.model.spec import BACKGROUND_LAYER
from roicli.model.storage import load_weights
from roicli.model.weights import Weights


def load_model(
    weights: Place | None = None,
    *,
    backbone: Place | None = None,
) -> FasterRCNN:
    """A plain, trainable `torch.nn.Module` in float32, in evaluation mode.

    `model(images, rois)` takes (N,3,H,W) images, normalised as `roicli info` shows, and (R,5) rows
    of [image, x1, y1, x2, y2]. It gives logits (R,K) and deltas (R,K,4).
    """
    stored = load_weights(weights, backbone)
    stored.spec.require_trained()
    model = build_model(stored)
    unfreeze(model)
    model.register_forward_pre_hook(_rois_by_own_rules, with_kwargs=True)
    return model


def build_model(
    weights: Weights, layers: Mapping[str, nn.Module] | None = None, pool: str | None = None
) -> FasterRCNN:
    """The model around `layers`, by default the weights' own in float32. Nothing is trainable."""
    spec, backbone = weights.spec, backbone_of(weights.spec)
    layers = layers or float_layers(weights)
    rule, scales = spec.pooling.rule(pool), spec.coding.delta_scales
    second_stage: tuple[RoIPooling, Head]
    if spec.head == "fit":
        semantic = weights.layers["cls_mean"][0].weight.shape[1]
        second_stage = FitPooling(rule, backbone.stride, semantic), FitHead(layers, scales)
    else:
        # A low-rank head has little room to overfit; a whole one gets the classic dropout.
        dropout = 0.5 if len(weights.layers["fc6"]) == 1 else 0.2
        second_stage = RoIPooling(rule, backbone.stride), Head(layers, scales, dropout)
    return FasterRCNN(
        backbone(spec, layers),
        RegionProposalNetwork(layers, spec.rpn, backbone.stride) if spec.rpn else None,
        *second_stage,
        partial(coder_for, spec, backbone.stride),
    ).eval()


def float_layers(weights: Weights) -> dict[str, nn.Module]:
    return {
        name: as_module(layer) for name, layer in weights.layers.items() if name != BACKGROUND_LAYER
    }


def _rois_by_own_rules(
    model: FasterRCNN, positional: tuple[Tensor, ...], named: dict[str, Tensor]
) -> tuple[tuple[Tensor, Tensor], dict[str, Tensor]]:
    """Users' boxes follow roicli's convention, also where a converted model has another."""
    given = dict(zip(("images", "rois"), positional, strict=False)) | named
    images, rois = given["images"], given["rois"].float()
    boxes = model.coder(images.shape[2:]).to_input(rois[:, 1:])
    return (images, torch.cat([rois[:, :1], boxes], 1)), {}
