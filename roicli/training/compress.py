"""Makes a model cheaper by factorising its layers, guided by photos. No labels are needed."""

import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from roicli.model.hardware import fastest_training_float
from roicli.model.layers import FloatLayer
from roicli.model.network import Network, halve
from roicli.model.spec import BLOCKS, CONVS, FCS, POOLED_CONVS, STRIDE
from roicli.model.weights import Layer, Weights
from roicli.ops.pooling import Pooler
from roicli.reading.images import read_named_image
from roicli.training.factorise import factorise_convolution, factorise_matrix, truncate_matrix
from roicli.training.optimiser import Optimiser

# conv1_1 is already cheap, and conv5 holds the most of what ImageNet taught for the least time.
FACTORISED_CONVS = CONVS[1:10]
HEAD_RANKS = (512, 256)
_CROP, _FITTING_CROPS, _CROPS_PER_STEP = 192, 64, 4
_HEAD_PHOTOS, _HEAD_REGIONS, _HEAD_SIDE = 160, 12_000, 384

Track = Callable[[Sequence[int], str], Iterable[int]]


def untracked(steps: Sequence[int], _: str) -> Iterable[int]:
    return steps


def compress_backbone(
    weights: Weights,
    photos: Sequence[Path],
    steps: int,
    device: torch.device,
    track: Track = untracked,
) -> tuple[Weights, float]:
    """Factorise at half rank, then distil. Also gives conv5_3's relative error on fresh crops."""
    rng = random.Random(0)
    precision = fastest_training_float(device)
    teacher = Network(weights, precision, CONVS).to(device)
    with torch.no_grad():
        crops = teacher.normalise(_crops(photos, _FITTING_CROPS, _CROP, rng)).cpu()
        weights = weights.with_layers(_fit_layer_by_layer(weights, crops, track))
    student = Network(weights, names=CONVS).to(device)

    def errors(crop_count: int) -> list[Tensor]:
        """Relative squared errors after blocks 3, 4 and 5."""
        ours = theirs = student.normalise(_crops(photos, crop_count, _CROP, rng))
        found = []
        for block in (CONVS[:7], *BLOCKS[3:]):
            theirs = teacher.backbone(theirs, block).float()
            with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
                ours = student.backbone(ours, block)
            found.append((ours - theirs).square().mean() / theirs.square().mean().clamp(min=1e-12))
        return found

    optimiser = Optimiser(student, dict.fromkeys(FACTORISED_CONVS, 4e-3), steps)
    for step in track(range(steps), "Distilling"):
        torch.stack(errors(_CROPS_PER_STEP)).sum().backward()
        optimiser.step(step)
    with torch.no_grad():
        error = float(errors(_FITTING_CROPS // 2)[-1].sqrt())
    return weights.with_layers(student.snapshot(FACTORISED_CONVS)), error


def _fit_layer_by_layer(weights: Weights, crops: Tensor, track: Track) -> dict[str, Layer]:
    fitted: dict[str, Layer] = {}
    ours = theirs = crops
    for index in track(range(CONVS.index(FACTORISED_CONVS[-1]) + 1), "Factorising"):
        name = CONVS[index]
        layer = weights.layers[name]
        theirs = FloatLayer(layer, relu=False)(theirs)
        if name in FACTORISED_CONVS and len(layer) == 1:
            rank = max(len(layer[0].weight) // 2, 1)
            layer = fitted[name] = factorise_convolution(layer[0], ours, theirs, rank)
        ours, theirs = FloatLayer(layer, relu=True)(ours), theirs.relu_()
        if name in POOLED_CONVS:
            ours, theirs = halve(ours, ceil=False), halve(theirs, ceil=False)
    return fitted


@torch.no_grad()
def compress_head(
    weights: Weights,
    photos: Sequence[Path],
    ranks: Sequence[int],
    device: torch.device,
    track: Track = untracked,
) -> tuple[Weights, float]:
    """Factorise fc6 and fc7 on random regions. Also gives fc7's relative error on others."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    network = Network(weights, fastest_training_float(device), CONVS).to(device)
    regions = []
    for _ in track(range(_HEAD_PHOTOS), "Sampling regions"):
        maps = network.backbone(network.normalise(_crops(photos, 1, _HEAD_SIDE, rng)))
        corners = torch.rand(_HEAD_REGIONS // _HEAD_PHOTOS, 2, 2, generator=generator)
        boxes = corners.sort(1).values.flatten(1) * (_HEAD_SIDE / STRIDE - 1)
        regions.append(Pooler(maps[0].cpu(), "pool", native=False)(boxes).flatten(1))
    ours = theirs = torch.cat(regions).float()
    held_out = len(ours) // 10
    for name, rank in zip(FCS, ranks, strict=True):
        layer = weights.layers[name]
        theirs = FloatLayer(layer, relu=True)(theirs)
        if _shrinks(layer, rank):
            layer = factorise_matrix(layer, ours[held_out:], rank)
            weights = weights.with_layers({name: layer})
        ours = FloatLayer(layer, relu=True)(ours)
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
