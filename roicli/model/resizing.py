"""Scaling a photo to the network's input size, by the rule that its weights name."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from roicli.errors import InputError
from roicli.model.spec import Preprocessing
from roicli.reading.images import Photo

MAX_INPUT_PIXELS = 16_000_000


@dataclass(frozen=True)
class ScaledPhoto:
    """A photo at the network's size: (H,W,3) RGB in 0-255. Its boxes are multiplied by `scale`."""

    pixels: Tensor
    scale: tuple[float, float]
    photo_hw: tuple[int, int]

    @property
    def input_hw(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]


class Scaling(NamedTuple):
    """The input's size and its (x, y) scale. Tensors, so that an exported graph works them out."""

    input_hw: Tensor
    scale: Tensor
    is_sliver: Tensor  # thinner than a cell of the map, and so stretched to one


def zoom_for(photo_hw: tuple[int, int], rules: Preprocessing) -> float:
    return float(_zoom(torch.tensor(photo_hw, dtype=torch.float64), rules))


def _zoom(photo_hw: Tensor, rules: Preprocessing) -> Tensor:
    limits = photo_hw.new_tensor([rules.short_side, rules.long_side_cap or math.inf])
    return (limits / torch.stack([photo_hw.min(), photo_hw.max()])).min()


def at_size(rules: Preprocessing, short_side: int | None) -> Preprocessing:
    """The same rules at another short side; the cap on the long side keeps its proportion."""
    if short_side is None:
        return rules
    cap = rules.long_side_cap and round(rules.long_side_cap * short_side / rules.short_side)
    return replace(rules, short_side=short_side, long_side_cap=cap)


def scaling_for(
    photo_hw: Tensor, rules: Preprocessing, stride: int, zoom: float | None = None
) -> Scaling:
    """How to scale a photo whose size is given in float64."""
    factor = photo_hw.new_tensor(zoom) if zoom else _zoom(photo_hw, rules)
    # The two cubic rules come from code that truncates the longer side.
    truncates = rules.resize in ("pillow-cubic", "opencv-cubic")
    wanted = (photo_hw * factor + 1e-9).floor() if truncates else (photo_hw * factor).round()
    if (multiple := rules.side_multiple) > 1:
        wanted = (photo_hw * factor / multiple).round() * multiple
    input_hw, is_sliver = wanted.clamp(min=stride), wanted.min() < stride
    scale = (input_hw / photo_hw).flip(0)
    if rules.resize in ("opencv-linear", "opencv-cubic"):
        scale = torch.where(is_sliver, scale, factor)
    return Scaling(input_hw.long(), scale, is_sliver)


def scale_photo(
    photo: Photo, rules: Preprocessing, stride: int, zoom: float | None = None
) -> ScaledPhoto:
    scaling = scaling_for(torch.tensor(photo.hw, dtype=torch.float64), rules, stride, zoom)
    (height, width), (x_scale, y_scale) = scaling.input_hw.tolist(), scaling.scale.tolist()
    if height * width > MAX_INPUT_PIXELS:
        raise InputError(
            f"{photo.width}x{photo.height} would be scaled to {width}x{height}, over the limit of "
            f"{MAX_INPUT_PIXELS // 10**6} megapixels; lower `size=` or use `tile=True`"
        )
    rule = "antialiased" if scaling.is_sliver else rules.resize
    pixels = resize(photo.pixels, (height, width), rule, x_scale)
    return ScaledPhoto(pixels, (x_scale, y_scale), photo.hw)


def resize(
    image: Image.Image, hw: tuple[int, int], rule: str = "antialiased", zoom: float = 1.0
) -> Tensor:
    if rule == "pillow-cubic":
        return torch.from_numpy(np.array(image.resize(hw[::-1], Image.Resampling.BICUBIC)))
    return resize_pixels(torch.from_numpy(np.array(image)), hw, rule, zoom)


def resize_pixels(pixels: Tensor, hw: tuple[int, int], rule: str, zoom: float = 1.0) -> Tensor:
    """As `resize`, on (H,W,3) uint8, for the rules that torch computes."""
    planes = pixels[None].permute(0, 3, 1, 2)
    if rule == "antialiased":  # Pillow's bilinear filter, several times quicker
        planes = functional.interpolate(planes, hw, mode="bilinear", antialias=True)
    elif rule == "opencv-cubic":
        planes = functional.interpolate(planes.float(), hw, mode="bicubic").round_().clamp_(0, 255)
    elif rule == "opencv-linear":  # steps by the zoom that it was given, not the ratio of sizes
        planes = torch.ops.aten.upsample_bilinear2d(planes.float(), hw, False, zoom, zoom)
    else:  # scikit-image mirrors the image about its outermost pixels
        y, x = (
            ((torch.arange(new) + 0.5) * old / new - 0.5) * 2 / max(old - 1, 1) - 1
            for new, old in zip(hw, planes.shape[2:], strict=True)
        )
        grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)[None]
        planes = functional.grid_sample(
            planes.float(), grid, padding_mode="reflection", align_corners=True
        )
    return planes[0].permute(1, 2, 0).contiguous()
