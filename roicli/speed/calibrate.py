"""Finds the activation ranges that int8 needs, and measures how far int8 then strays."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from roicli.building import build_model, float_layers
from roicli.inference.encoded import EncodedImage
from roicli.model.backbones import backbone_of
from roicli.model.backbones.dinov2 import Dinov2
from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.layers import factor_modules
from roicli.model.normalise import Normalise
from roicli.model.resizing import scale_photo
from roicli.model.spec import OUTPUT_LAYERS
from roicli.model.weights import Weights
from roicli.ops.boxes import has_area
from roicli.reading.images import read_named_image
from roicli.speed.accelerate import accelerate, quick_pooling
from roicli.speed.dinov2 import transformer_ranges
from roicli.speed.hardware import has_int8
from roicli.speed.int8 import is_chain

Item = TypeVar("Item")
SAMPLES = Path(__file__).parents[1] / "samples"  # for when the user gives no photos
_RANGE_PHOTOS, _CHECK_PHOTOS, _REGIONS = 12, 4, 100
_CLIPPED_SHARE = 1e-5  # rare outliers would waste most of the 256 steps
_CPU = torch.device("cpu")


def calibrated(weights: Weights, photos: Sequence[Path]) -> Weights:
    """Ranges come from half of the photos, and the error from the other half."""
    return with_int8_error(with_ranges(weights, photos[::2]), photos[1::2] or photos)


@torch.no_grad()
def with_ranges(weights: Weights, photos: Sequence[Path]) -> Weights:
    if backbone_of(weights.spec) is Dinov2:  # it is frozen, so ranges that it has still hold
        ranges = weights.ranges or transformer_ranges(weights, spread(photos, _RANGE_PHOTOS))
        return replace(weights, ranges=ranges)
    layers = float_layers(weights)
    model = build_model(weights, layers)
    if not is_chain(model.backbone):
        return replace(weights, ranges={})
    model.pool = quick_pooling(model.pool, _CPU)
    seen: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))

    def record(name: str, index: int, _module: object, _inputs: object, outputs: Tensor) -> None:
        is_last = index == len(weights.layers[name]) - 1
        values = outputs.movedim(1, -1).flatten()
        sample = values[:: len(values) // 2_000_000 * 2 + 1]
        largest = (sample if is_last else sample.abs()).topk(int(len(sample) * _CLIPPED_SHARE) + 1)
        seen[name][index].append(float(largest.values[-1]))

    for name, layer in layers.items():
        for index, factor in enumerate(() if name in OUTPUT_LAYERS else factor_modules(layer)):
            factor.register_forward_hook(partial(record, name, index))
    encode = _encoder(weights, Normalise(weights.spec.preprocessing), model)
    for image in map(encode, spread(photos, _RANGE_PHOTOS)):
        image.score(_regions(image))
    ranges = {
        name: [float(torch.tensor(found).quantile(0.8)) for found in factors.values()]
        for name, factors in seen.items()
    }
    return replace(weights, ranges=ranges)


def with_int8_error(weights: Weights, photos: Sequence[Path]) -> Weights:
    error = (
        score_change(weights, weights, photos, "int8")
        if weights.ranges and has_int8(_CPU)
        else None
    )
    return replace(weights, spec=replace(weights.spec, int8_error=error))


@torch.no_grad()
def score_change(
    before: Weights, after: Weights, photos: Sequence[Path], precision: str = "fp32"
) -> float:
    """The share of probability that changes class, in the tenth of regions where it is largest.

    `before` runs in fp32, and `after` at `precision`.
    """
    encoders = [
        _encoder(weights, *accelerate(weights, own_precision, _CPU))
        for weights, own_precision in ((before, "fp32"), (after, precision))
    ]
    moved = []
    for path in spread(photos, _CHECK_PHOTOS):
        images = [encode(path) for encode in encoders]
        boxes = _regions(images[0])
        wanted, got = (image.score(boxes).logits.softmax(1) for image in images)
        moved.append((wanted - got).abs().sum(1) / 2)
    shares = torch.cat(moved).nan_to_num(1.0)
    return round(float(shares.topk(len(shares) // 10).values.mean()), 4)


def spread(items: Sequence[Item], count: int) -> Sequence[Item]:
    """Up to `count` of them, from all over."""
    return items[:: max(len(items) // count, 1)][:count]


def _encoder(
    weights: Weights, normalise: nn.Module, model: FasterRCNN
) -> Callable[[Path], EncodedImage]:
    rules, stride = weights.spec.preprocessing, backbone_of(weights.spec).stride
    return lambda path: EncodedImage.of(
        scale_photo(read_named_image(path), rules, stride), normalise, model, _CPU
    )


def _regions(image: EncodedImage) -> Tensor:
    """The RPN's boxes, made up to the count with random ones."""
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(_REGIONS, 2, 2, generator=generator, dtype=torch.float64).sort(1).values
    boxes = (corners * torch.tensor(image.photo_hw[::-1])).flatten(1)
    if image.model.rpn:
        proposed = image.propose(_REGIONS)[0]
        boxes = torch.cat([proposed[has_area(proposed)], boxes])
    return boxes[:_REGIONS]
