"""Makes a model cheaper by pruning and factorising it, guided by photos. No labels are needed."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from roicli.model.backbones import backbone_of
from roicli.model.backbones.base import Width
from roicli.model.layers import as_layer, as_module
from roicli.model.normalise import Normalise
from roicli.model.optimiser import Optimiser
from roicli.model.pooling import RoIPooling
from roicli.model.spec import FCS
from roicli.model.weights import Factor, Layer, Weights, multiplied_out
from roicli.ops.boxes import as_rois
from roicli.reading.images import read_named_image
from roicli.reporting import track
from roicli.speed.accelerate import accelerate_backbone
from roicli.speed.factorise import factorise_convolution, factorise_matrix, truncate_matrix
from roicli.speed.hardware import FLOAT_TYPES, choose_precision, fastest_training_float
from roicli.speed.pooling import QuickPooling
from roicli.speed.prune import best_channels, reading_fewer
from roicli.speed.widths import width_of

HEAD_RANKS = (512, 256)
_FITTING_CROPS, _FITTING_SIDE = 64, 192
_CROPS_PER_STEP, _CHECKED_CROPS, _IMITATED_SIDE = 4, 32, 224
_CPU = torch.device("cpu")
_HEAD_PHOTOS, _HEAD_REGIONS, _HEAD_SIDE = 160, 12_000, 384


@torch.no_grad()
def narrowed(weights: Weights, widths: Mapping[str, Width], photos: Sequence[Path]) -> Weights:
    """Each layer is fitted on what the narrowed ones before it give, to make up for them."""
    whole = {name: multiplied_out(weights.layers[name])[0] for name in widths}
    readers = dict(zip(whole, list(whole.values())[1:], strict=False))
    crops = _crops(photos, _FITTING_CROPS, _FITTING_SIDE, random.Random(0))
    ours = theirs = Normalise(weights.spec.preprocessing)(crops)
    fitted: dict[str, Layer] = {}
    for name, part in track(list(_backbone(weights).named_children()), "Narrowing"):
        if name not in widths:
            ours, theirs = part(ours), part(theirs)
            continue
        layer, factor, (channels, rank) = weights.layers[name], whole[name], widths[name]
        if lost_inputs := ours.shape[1] < theirs.shape[1]:
            factor = reading_fewer(factor, ours, theirs)
        theirs = wanted = part(theirs)
        if channels < theirs.shape[1]:
            kept = best_channels(theirs.relu(), readers[name], channels)
            factor = Factor(factor.weight[kept], None if factor.bias is None else factor.bias[kept])
            wanted = theirs[:, kept]
        if lost_inputs or widths[name] != width_of(layer):
            layer = factorise_convolution(factor, ours, wanted, rank) if rank else (factor,)
        fitted[name], ours = layer, as_module(layer)(ours)
    return weights.with_layers(fitted).uncalibrated()


def imitating(
    student: Weights, teacher: Weights, photos: Sequence[Path], steps: int, device: torch.device
) -> tuple[Weights, float]:
    """Trains a backbone to give another's map. Also gives its relative error on fresh crops."""
    rng, dtype = random.Random(1), FLOAT_TYPES[fastest_training_float(device)]
    wanted_of = accelerate_backbone(teacher, choose_precision("auto", device, teacher), device)
    normalise, backbone = Normalise(student.spec.preprocessing), _backbone(student).to(device)

    def squared_error(crop_count: int) -> Tensor:
        crops = _crops(photos, crop_count, _IMITATED_SIDE, rng)
        wanted: Tensor = wanted_of(crops.to(device)).float()
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            maps: Tensor = backbone(normalise(crops).to(device))
        return (maps - wanted).square().mean() / wanted.square().mean().clamp(min=1e-12)

    layers = {name: backbone.get_submodule(name) for name in backbone_of(student.spec).layer_names}
    optimiser = Optimiser(
        ((layer, 4e-3) for layer in layers.values()), steps, layers.values(), dtype
    )
    for step in track(range(steps), "Imitating"):
        squared_error(_CROPS_PER_STEP).backward()
        optimiser.step(step)
    with torch.no_grad():
        error = float(squared_error(_CHECKED_CROPS).sqrt())
    return student.with_layers({name: as_layer(layer) for name, layer in layers.items()}), error


@torch.no_grad()
def with_smaller_rpn(weights: Weights, photos: Sequence[Path]) -> Weights:
    """The RPN's convolution at half rank."""
    layer = weights.layers.get("rpn_conv", ())
    if len(layer) != 1:
        return weights
    crops = _crops(photos, _CHECKED_CROPS, _HEAD_SIDE, random.Random(2))
    backbone = accelerate_backbone(weights, fastest_training_float(_CPU), _CPU)
    maps = torch.cat([backbone(crop[None]).float() for crop in crops])
    rank = max(len(layer[0].weight) // 2, 1)
    split = factorise_convolution(layer[0], maps, as_module(layer)(maps), rank)
    return weights.with_layers({"rpn_conv": split})


def _backbone(weights: Weights) -> nn.Module:
    backbone = backbone_of(weights.spec)
    layers = {name: as_module(weights.layers[name]) for name in backbone.layer_names}
    return backbone(weights.spec, layers)


@torch.no_grad()
def compress_head(
    weights: Weights, photos: Sequence[Path], ranks: Sequence[int], device: torch.device
) -> tuple[Weights, float]:
    """Factorise fc6 and fc7 on random regions. Also gives fc7's relative error on others."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    backbone = accelerate_backbone(weights, fastest_training_float(device), device)
    pool = QuickPooling(RoIPooling("pool", backbone_of(weights.spec).stride))
    regions = []
    for _ in track(range(_HEAD_PHOTOS), "Sampling regions"):
        maps = backbone(_crops(photos, 1, _HEAD_SIDE, rng).to(device))
        corners = torch.rand(_HEAD_REGIONS // _HEAD_PHOTOS, 2, 2, generator=generator)
        boxes = corners.sort(1).values.flatten(1) * (_HEAD_SIDE - pool.stride)
        regions.append(pool(maps.cpu(), as_rois([boxes])).permute(0, 2, 3, 1).flatten(1))
    ours = theirs = torch.cat(regions).float()
    held_out = len(ours) // 10
    for name, rank in zip(FCS, ranks, strict=True):
        layer = weights.layers[name]
        theirs = as_module(layer)(theirs).relu_()
        if _shrinks(layer, rank):
            layer = factorise_matrix(layer, ours[held_out:], rank)
            weights = weights.with_layers({name: layer})
        ours = as_module(layer)(ours).relu_()
    return weights, float(
        (ours - theirs)[:held_out].norm() / theirs[:held_out].norm().clamp(min=1e-12)
    )


def truncate_head(weights: Weights, ranks: Sequence[int]) -> Weights:
    """Without photos to go by: the plain truncated SVD of the Fast R-CNN paper."""
    for name, rank in zip(FCS, ranks, strict=True):
        if _shrinks(weights.layers[name], rank):
            weights = weights.with_layers({name: truncate_matrix(weights.layers[name], rank)})
    return weights


def _shrinks(layer: Layer, rank: int) -> bool:
    return rank < min(min(factor.weight.shape) for factor in layer)


def _crops(photos: Sequence[Path], count: int, side: int, rng: random.Random) -> Tensor:
    """(count, side, side, 3) squares, at about the scales at which the detector sees photos."""
    crops = []
    for _ in range(count):
        image = read_named_image(rng.choice(photos), enough_side=600).pixels
        span = min(image.size) * min(1.0, side / rng.uniform(300, 640))
        left, top = (rng.uniform(0, length - span) for length in image.size)
        box = (left, top, left + span, top + span)
        crops.append(np.asarray(image.resize((side, side), Image.Resampling.BILINEAR, box)))
    return torch.from_numpy(np.stack(crops))
