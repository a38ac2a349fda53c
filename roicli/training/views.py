"""One training view of an example: flipped, and when the backbone learns, cropped and zoomed."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from roicli.model.backbones import backbone_of
from roicli.model.resizing import resize, scale_photo, zoom_for
from roicli.model.spec import Preprocessing, Spec
from roicli.ops.boxes import area, clip, sizes
from roicli.reading.examples import Example
from roicli.reading.images import Photo, read_named_image

# Few distinct input shapes, because each new one has its own kernels compiled.
_CANVAS_SHARES = (0.64, 0.75, 0.91)
_LONG_SIDE_STEP = 0.107
_SMALLEST_CROP = 0.62
_LEAST_VISIBLE = 0.4


@dataclass(frozen=True)
class View:
    """An example as one step sees it, in input pixels. `ignored` boxes count for nothing."""

    example: Example
    seed: int
    pixels: Tensor
    boxes: Tensor
    labels: Tensor
    ignored: Tensor
    proposals: Tensor | None

    @property
    def hw(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]


def make_view(example: Example, spec: Spec, augment: bool, seed: int) -> View:
    rng, rules, stride = np.random.default_rng(seed), spec.preprocessing, backbone_of(spec).stride
    photo = read_named_image(example.path, rules.short_side * (2 if augment else 1))
    if augment:
        window, pixels = _random_window(photo, rules, stride, rng)
    else:
        window, pixels = (0, 0, photo.width, photo.height), scale_photo(photo, rules, stride).pixels
    height, width = pixels.shape[:2]
    flipped = rng.random() < 0.5

    def place(photo_boxes: np.ndarray) -> Tensor:
        left, top, right, bottom = window
        scale = (width / (right - left), height / (bottom - top)) * 2
        boxes = torch.from_numpy((photo_boxes - (left, top) * 2) * scale).float()
        if flipped:
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        return boxes

    whole = place(example.boxes)
    boxes = clip(whole, (height, width))
    present = (sizes(boxes) > 0).all(1)
    kept = (
        present & (area(boxes) >= _LEAST_VISIBLE * area(whole)) & ~torch.from_numpy(example.crowd)
    )
    labels = torch.from_numpy(example.labels)[kept]
    pixels = pixels.flip(1) if flipped else pixels
    view = View(example, seed, pixels, boxes[kept], labels, boxes[present & ~kept], None)
    if example.proposals is None:
        return view
    return replace(view, proposals=clip(place(example.proposals), (height, width)))


def _random_window(
    photo: Photo, rules: Preprocessing, stride: int, rng: np.random.Generator
) -> tuple[tuple[float, float, float, float], Tensor]:
    full, decoded = np.array([photo.width, photo.height]), np.array(photo.pixels.size)
    shares = np.minimum(rng.uniform(_SMALLEST_CROP, 1.15) * rng.uniform(0.92, 1.08, 2), 1)
    extent = np.maximum(np.rint(decoded * shares), 1)
    corner = np.rint(rng.uniform(0, decoded - extent))
    crop = photo.pixels.crop((corner[0], corner[1], corner[0] + extent[0], corner[1] + extent[1]))

    crop_hw = (crop.height, crop.width)
    canvas = np.array(crop_hw) * zoom_for(crop_hw, rules) * rng.choice(_CANVAS_SHARES)
    step = stride * max(round(rules.short_side * _LONG_SIDE_STEP / stride), 1)
    height, width = np.maximum(np.rint(canvas / step), 1).astype(int) * step
    left, top, right, bottom = np.concatenate([corner, corner + extent]) * np.tile(
        full / decoded, 2
    )
    return (left, top, right, bottom), resize(_recolour(crop, rng), (int(height), int(width)))


def _recolour(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    image = ImageEnhance.Color(image).enhance(rng.uniform(0.7, 1.3))
    contrast, brightness = rng.uniform(0.8, 1.2, 2)
    levels = ((np.arange(256) - 115) * contrast + 115) * brightness
    return image.point(np.rint(levels.clip(0, 255)).astype(int).tolist() * 3)
