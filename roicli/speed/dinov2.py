"""DINOv2 on a CPU: which of its parts run in int8, and the ranges that they need."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from roicli.model.backbones.dinov2 import BLOCKS, PREFIX_TOKENS, Dinov2, Transformer
from roicli.model.layers import as_module
from roicli.model.normalise import Normalise
from roicli.model.resizing import scale_photo
from roicli.model.spec import OUTPUT_LAYERS
from roicli.model.transformer import TransformerBlock
from roicli.model.weights import Weights
from roicli.reading.images import Photo, read_named_image
from roicli.speed.hardware import FLOAT_TYPES, float_precision
from roicli.speed.int8 import SIGNED_ZERO, Quantised, rounded
from roicli.speed.transformer import Int8Block, QuickAttention, recording_ranges

_FLOAT_MLPS = BLOCKS[:3]  # in int8 they alone put line art's features 87% off, and photos' 14%
_CACHED_STEP = 1 / 24  # the taps have unit variance


def int8_layer(weights: Weights, name: str) -> nn.Module:
    """A layer for an int8 model, in floats. `quicken` quantises the blocks' from exact values."""
    precision = (
        "fp32" if name.startswith(BLOCKS) or name in OUTPUT_LAYERS else float_precision("int8")
    )
    return as_module(weights.layers[name], FLOAT_TYPES[precision])


def quicken(backbone: nn.Module, weights: Weights, precision: str) -> None:
    """Swaps the blocks of a backbone that will run on a CPU."""
    transformer = backbone.get_submodule("transformer")
    assert isinstance(transformer, Transformer)
    dtype = FLOAT_TYPES[float_precision(precision)]
    for name, block in list(transformer.blocks.items()):
        assert isinstance(block, TransformerBlock)
        if precision == "int8":
            float_mlp = name in _FLOAT_MLPS
            transformer.blocks[name] = Int8Block(
                block, weights.ranges, dtype, PREFIX_TOKENS, float_mlp
            )
        elif precision == "bf16":
            block.attention = QuickAttention()


class AsBytes(nn.Module):
    """The taps at a byte a value, for training's cache."""

    def forward(self, taps: Tensor) -> Quantised:
        return Quantised(
            rounded(taps.float() / _CACHED_STEP + SIGNED_ZERO), _CACHED_STEP, SIGNED_ZERO
        )


@torch.no_grad()
def transformer_ranges(weights: Weights, photos: Sequence[Path]) -> dict[str, list[float]]:
    """From photos and from pages unlike any photo, so that they hold for every dataset."""
    names = Dinov2.frozen_layers(None)
    transformer = Transformer({name: as_module(weights.layers[name]) for name in names})
    blocks = [block for block in transformer.modules() if isinstance(block, TransformerBlock)]
    rules = weights.spec.preprocessing
    with recording_ranges(blocks, PREFIX_TOKENS) as ranges:
        for photo in (*map(read_named_image, photos), *_pages()):
            transformer(Normalise(rules)(scale_photo(photo, rules, Dinov2.stride).pixels[None]))
    return ranges


def _pages() -> Iterator[Photo]:
    """Print, a line drawing, black and noise."""
    rng, size = np.random.default_rng(0), (602, 448)
    text, lines = Image.new("RGB", size, "white"), Image.new("RGB", size, "white")
    for top in range(10, size[1], 16):
        words = "".join(rng.choice(list("abcdefghijk lmnop  rstuE"), 90))
        ImageDraw.Draw(text).text((10, top), words, "black", font_size=12)
        ImageDraw.Draw(lines).line(rng.integers(0, size[0], 4).tolist(), "black", top % 3)
    noise = Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), np.uint8))
    return (Photo(page, *size) for page in (text, lines, Image.new("RGB", size), noise))
