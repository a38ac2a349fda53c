"""Makes a model cheaper by factorising its layers, guided by photos. No labels are needed."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from roicli.model.backbones import backbone_of
from roicli.model.layers import as_layer, as_module
from roicli.model.normalise import Normalise
from roicli.model.optimiser import Optimiser
from roicli.model.pooling import RoIPooling
from roicli.model.spec import FCS
from roicli.model.weights import Layer, Weights
from roicli.ops.boxes import as_rois
from roicli.reading.images import read_named_image
from roicli.reporting import track
from roicli.speed.accelerate import accelerate_backbone
from roicli.speed.factorise import factorise_convolution, factorise_matrix, truncate_matrix
from roicli.speed.hardware import FLOAT_TYPES, fastest_training_float
from roicli.speed.pooling import QuickPooling

HEAD_RANKS = (512, 256)
_CROP, _FITTING_CROPS, _CROPS_PER_STEP = 192, 64, 4
_HEAD_PHOTOS, _HEAD_REGIONS, _HEAD_SIDE = 160, 12_000, 384


def compress_backbone(
    weights: Weights, photos: Sequence[Path], steps: int, device: torch.device
) -> tuple[Weights, float]:
    """Factorise at half rank, then distil. Also gives the maps' relative error on fresh crops."""
    rng, backbone = random.Random(0), backbone_of(weights.spec)
    dtype = FLOAT_TYPES[fastest_training_float(device)]
    normalise = Normalise(weights.spec.preprocessing)
    teacher = _backbone(weights, dtype).to(device)
    with torch.no_grad():
        crops = normalise(_crops(photos, _FITTING_CROPS, _CROP, rng))
        weights = weights.with_layers(_fit_layer_by_layer(weights, crops))
    student = _backbone(weights).to(device)

    def imitated(network: nn.Module, maps: Tensor) -> Iterator[Tensor]:
        for name, part in network.named_children():
            maps = part(maps)
            if name in backbone.imitated:
                yield maps.float()

    def squared_errors(crop_count: int) -> list[Tensor]:
        images = normalise(_crops(photos, crop_count, _CROP, rng)).to(device)
        wanted = list(imitated(teacher, images.to(dtype)))
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return [
                (ours - theirs).square().mean() / theirs.square().mean().clamp(min=1e-12)
                for ours, theirs in zip(imitated(student, images), wanted, strict=True)
            ]

    fitted = {name: student.get_submodule(name) for name in backbone.factorisable}
    optimiser = Optimiser(((layer, 4e-3) for layer in fitted.values()), steps)
    for step in track(range(steps), "Distilling"):
        torch.stack(squared_errors(_CROPS_PER_STEP)).sum().backward()
        optimiser.step(step)
    with torch.no_grad():
        error = float(squared_errors(_FITTING_CROPS // 2)[-1].sqrt())
    return weights.with_layers({name: as_layer(layer) for name, layer in fitted.items()}), error


def _backbone(weights: Weights, dtype: torch.dtype = torch.float32) -> nn.Module:
    backbone = backbone_of(weights.spec)
    layers = {name: as_module(weights.layers[name], dtype) for name in backbone.layer_names}
    return backbone(weights.spec, layers)


def _fit_layer_by_layer(weights: Weights, crops: Tensor) -> dict[str, Layer]:
    """Each layer is fitted on what the factorised ones before it give, to make up for them."""
    names = backbone_of(weights.spec).factorisable
    fitted: dict[str, Layer] = {}
    ours = theirs = crops
    for name, part in track(list(_backbone(weights).named_children()), "Factorising"):
        theirs = part(theirs)
        if name in names and len(layer := weights.layers[name]) == 1:
            rank = max(len(layer[0].weight) // 2, 1)
            fitted[name] = factorise_convolution(layer[0], ours, theirs, rank)
        if name == names[-1]:
            break
        ours = (as_module(fitted[name]) if name in fitted else part)(ours)
    return fitted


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
