"""The weights that a training run starts from, fitted to a dataset's classes and box sizes."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from roicli.choices import BACKGROUND
from roicli.model.backbones import backbone_of
from roicli.model.fit_head import PLACE_WIDTH
from roicli.model.resizing import zoom_for
from roicli.model.shapes import ShapeCheck
from roicli.model.spec import CLASS_LAYERS, BoxCoding, RpnSettings, Spec
from roicli.model.weights import Factor, Layer, Weights
from roicli.ops.boxes import sizes
from roicli.reading.examples import Dataset

_RATIOS = (0.5, 1.0, 2.0)
_ANCHOR_SIZES = 5
_FRESH_SHARE = 1 / 3  # of the typical weight in the output layer that a fresh one replaces
_BACKGROUND_LEAD = 4.0  # in logits: most regions are background


def fit_anchors(dataset: Dataset, spec: Spec) -> tuple[tuple[float, ...], ...]:
    """Five sizes in equal ratios across the labels' range, each in three shapes."""
    rules, stride = spec.preprocessing, backbone_of(spec).stride
    sides = np.concatenate(
        [
            np.sqrt((e.boxes[:, 2:] - e.boxes[:, :2]).prod(1))
            * zoom_for((e.height, e.width), rules)
            for e in dataset.examples
        ]
    )
    smallest, largest = np.maximum(np.percentile(sides, [5, 95]), stride)
    anchors = []
    for side in np.geomspace(smallest, max(largest, 2 * smallest), _ANCHOR_SIZES):
        for ratio in _RATIOS:
            half = np.rint([side / ratio**0.5 / 2, side * ratio**0.5 / 2])
            anchors.append(tuple((np.concatenate([-half, half]) + stride / 2).tolist()))
    return tuple(anchors)


def adapt(weights: Weights, dataset: Dataset, seed: int, keep_anchors: bool = False) -> Weights:
    """Keeps every layer that still fits, and the output rows of classes that the two share."""
    generator = torch.Generator().manual_seed(seed)

    def fresh(std: float, *shape: int, bias: float = 0.0) -> Layer:
        return (Factor(torch.randn(shape, generator=generator) * std, torch.full(shape[:1], bias)),)

    spec, layers = weights.spec, {}
    classes = (BACKGROUND, *dataset.classes)
    # Training knows one box convention; a converted model's output layers follow another.
    coding = spec.coding if spec.head == "fit" else BoxCoding()
    reusable = bool(spec.classes) and spec.coding == coding
    rpn = spec.rpn
    if rpn is None:
        channels = backbone_of(spec).channels(ShapeCheck(weights.layers))
        layers["rpn_conv"] = fresh(0.01, max(channels // 2, 8), channels, 3, 3)
    # A `FitHead` comes with an RPN for any kind of object, so its anchors stay.
    anchors_suit = reusable and (keep_anchors or set(classes) == set(spec.classes))
    if spec.head == "classic" and (rpn is None or not anchors_suit):
        rpn = RpnSettings(fit_anchors(dataset, spec))
        if spec.rpn and reusable:
            layers |= _for_new_anchors(weights, spec.rpn, rpn)
        else:
            hidden = len((weights.layers | layers)["rpn_conv"][-1].weight)
            layers["rpn_score"] = fresh(0.01, len(rpn.anchors), hidden, 1, 1, bias=-2.0)
            layers["rpn_delta"] = fresh(0.002, 4 * len(rpn.anchors), hidden, 1, 1)

    width = len(weights.layers["fc7"][-1].weight)
    outputs = {"cls_score": (0.005, 1, width), "bbox_pred": (0.002, 4, width)}
    if spec.head == "fit":
        semantic = weights.layers["fc6_side"][0].weight.shape[1] - PLACE_WIDTH
        widths = zip(CLASS_LAYERS, (width, semantic), strict=True)
        outputs = {name: (0.002, 1, inputs) for name, inputs in widths}
    for name, (std, rows, inputs) in outputs.items():
        if reusable and spec.head == "classic":
            # Steps are shares of a layer's size, and a trained fc7's small values need large ones.
            std = max(std, _FRESH_SHARE * float(weights.layers[name][-1].float_weight().std()))
        # Fresh for a new class: the old classes' mean learnt unlike images more slowly.
        layers[name] = fresh(std, rows * len(classes), inputs)
        if spec.head == "fit" and name == "cls_score":
            _grouped(layers[name], len(classes))[1][0] = _BACKGROUND_LEAD
        if reusable and len(set(classes) & set(spec.classes)) > 1:
            layers[name] = _with_shared_rows(
                weights.layers[name], spec.classes, layers[name], classes
            )
    spec = replace(
        spec,
        classes=classes,
        category_ids=dataset.category_ids,
        rpn=rpn,
        coding=coding,
        pooling=replace(spec.pooling, stretch_to_map=False),
        refine=True,
    )
    return replace(weights.with_layers(layers), spec=spec)


def _grouped(layer: Layer, groups: int) -> tuple[Tensor, Tensor]:
    """An output layer's weight and bias, with one entry for each anchor or class."""
    (factor,) = layer
    assert factor.bias is not None
    return factor.float_weight().unflatten(0, (groups, -1)), factor.bias.float().view(groups, -1)


def _ungrouped(weight: Tensor, bias: Tensor) -> Layer:
    return (Factor(weight.flatten(0, 1), bias.flatten()),)


def _with_shared_rows(
    old: Layer, old_classes: tuple[str, ...], new: Layer, classes: tuple[str, ...]
) -> Layer:
    kept, parts = _grouped(old, len(old_classes)), _grouped(new, len(classes))
    for index, name in enumerate(classes):
        if name in old_classes:
            for part, source in zip(parts, kept, strict=True):
                part[index] = source[old_classes.index(name)]
    return _ungrouped(*parts)


def _for_new_anchors(weights: Weights, old: RpnSettings, new: RpnSettings) -> dict[str, Layer]:
    """Each new anchor proposes the box that the old one nearest in shape did."""
    old_sizes, new_sizes = (sizes(torch.tensor(rpn.anchors).float()) for rpn in (old, new))
    nearest = torch.cdist(new_sizes.log(), old_sizes.log()).argmin(1)
    ratios = old_sizes[nearest] / new_sizes
    scores, (weight, bias) = (
        [part[nearest] for part in _grouped(weights.layers[name], len(old.anchors))]
        for name in ("rpn_score", "rpn_delta")
    )
    weight[:, :2] *= ratios[..., None, None, None]
    bias = torch.cat([bias[:, :2] * ratios, bias[:, 2:] + ratios.log()], 1)
    return {"rpn_score": _ungrouped(*scores), "rpn_delta": _ungrouped(weight, bias)}
