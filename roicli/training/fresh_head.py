"""The untrained neck, RPN and head that go on DINOv2 as it was published."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from roicli.model.backbones.dinov2 import PUBLISHED_LAYERS, TAP_NORMS, Dinov2
from roicli.model.fit_head import FINER, PLACE_WIDTH
from roicli.model.resizing import scale_photo
from roicli.model.spec import POOLED_SIZE, BoxCoding, Pooling, RpnSettings, Spec
from roicli.model.weights import Factor, Layer, Weights
from roicli.reading.images import read_named_image
from roicli.speed.accelerate import accelerate_backbone
from roicli.speed.calibrate import spread
from roicli.speed.hardware import fastest_training_float

_ANCHOR_SIDES, _ANCHOR_RATIOS = (24, 48, 96, 192, 384), (0.5, 1, 2)
_STATISTICS_PHOTOS = 32


def on_published_dinov2(backbone: Path | None, seed: int) -> Weights:
    """A starting point for training, with no classes yet."""
    layers = Dinov2.pretrained((*PUBLISHED_LAYERS, *TAP_NORMS.values()), backbone)
    tokens, generator = len(layers["patches"][0].weight), torch.Generator().manual_seed(seed)
    neck, fine, hidden = tokens // 2, tokens // 6, tokens * 4 // 3  # 192, 64 and 512

    def fresh(*shape: int, std: float | None = None, bias: float = 0.0) -> Layer:
        weight = torch.randn(shape, generator=generator)
        std = std or (3 * weight[0].numel()) ** -0.5
        return (Factor(weight * std, torch.full(shape[:1], bias)),)

    def norm(width: int) -> Layer:
        return (Factor(torch.ones(width), torch.zeros(width)),)

    for block in ("neck1", "neck2"):
        layers[f"{block}_norm"] = norm(neck)
        layers[f"{block}_conv"] = fresh(neck, neck, 3, 3)
        layers[f"{block}_mix"] = fresh(neck, neck)
    centre, learnt = Dinov2.stride / 2, FINER**2 * fine
    halves = [(s / r**0.5 / 2, s * r**0.5 / 2) for s in _ANCHOR_SIDES for r in _ANCHOR_RATIOS]
    anchors = tuple(
        tuple(float(round(centre + edge)) for edge in (-x, -y, x, y)) for x, y in halves
    )
    layers |= {
        "neck_in": fresh(neck, len(TAP_NORMS) * tokens),
        "neck_norm": norm(neck),
        "neck_out": fresh(learnt, neck),
        "rpn_conv": fresh(neck, learnt + tokens, 1, 1),
        "rpn_score": fresh(len(anchors), neck, 1, 1, std=0.01, bias=-5.0),
        "rpn_delta": fresh(4 * len(anchors), neck, 1, 1, std=0.005),
        "fc6": fresh(hidden, fine * POOLED_SIZE**2),
        "fc6_side": fresh(hidden, tokens + PLACE_WIDTH),
        "fc6_norm": norm(hidden),
        "fc7": fresh(hidden, hidden),
        "bbox_pred": fresh(4, hidden, std=0.002),
        "fit_score": fresh(1, hidden, std=0.002),
    }
    spec = Spec(
        preprocessing=Dinov2.preprocessing,
        pooling=Pooling("align", ("align",)),
        coding=BoxCoding((0.2, 0.2, 0.2, 0.2)),
        rpn=RpnSettings(anchors, min_size=2),
        nms=0.45,
        backbone="dinov2",
        head="fit",
    )
    return Weights(spec, layers, borrowed=frozenset(PUBLISHED_LAYERS))


@torch.no_grad()
def with_standard_taps(weights: Weights, photos: Sequence[Path], device: torch.device) -> Weights:
    """Sets the taps' norms so that each channel has zero mean and unit variance on `photos`."""
    transformer = accelerate_backbone(weights, fastest_training_float(device), device)
    cells = []
    for path in spread(photos, _STATISTICS_PHOTOS):
        scaled = scale_photo(read_named_image(path), weights.spec.preprocessing, Dinov2.stride)
        cells.append(transformer(scaled.pixels[None].to(device))[0].flatten(1).float().cpu())
    stds, means = (part.chunk(len(TAP_NORMS)) for part in torch.std_mean(torch.cat(cells, 1), 1))
    layers: dict[str, Layer] = {}
    for name, std, mean in zip(TAP_NORMS.values(), stds, means, strict=True):
        (norm,) = weights.layers[name]
        assert norm.bias is not None
        std = std.clamp(min=1e-6)
        layers[name] = (replace(norm, weight=norm.weight / std, bias=(norm.bias - mean) / std),)
    return weights.with_layers(layers)
