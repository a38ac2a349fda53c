"""One training view of an example: flipped, and when the backbone learns, cropped and zoomed."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from roicli.model.backbones import backbone_of
from roicli.model.resizing import resize, scale_photo, zoom_for
from roicli.model.spec import Preprocessing, Spec
from roicli.ops.boxes import area, clip, has_area
from roicli.ops.devices import constant
from roicli.reading.examples import Example
from roicli.reading.images import Photo, read_named_image

_SIDE_STEP = 0.107  # few distinct input shapes, because each new one has its own kernels compiled
_LEAST_VISIBLE, _NEARLY_WHOLE = 0.4, 0.75


class Augmentation(NamedTuple):
    """How far views stray from their photos."""

    smallest_crop: float  # as a share of the photo's sides
    canvases: tuple[float, ...]  # a view's size, as a share of the size at which the model runs
    stretch: float
    colour: float


MILD = Augmentation(0.62, (0.64, 0.75, 0.91), 0.08, 0.2)
WIDE = Augmentation(0.5, (0.53, 0.64, 0.75, 0.85), 0.12, 0.3)  # with a teacher


class Window(NamedTuple):
    """Where a view lies in its photo: a point of the photo is `origin` + the view's * `step`.

    Both are (x, y). A flipped view has its origin on the right, and steps to the left.
    """

    origin: tuple[float, float] = (0, 0)
    step: tuple[float, float] = (1, 1)

    def to_photo(self, boxes: Tensor) -> Tensor:
        return self._upright(
            constant(self.origin * 2, boxes) + boxes * constant(self.step * 2, boxes)
        )

    def to_view(self, boxes: Tensor) -> Tensor:
        return self._upright(
            (boxes - constant(self.origin * 2, boxes)) / constant(self.step * 2, boxes)
        )

    def _upright(self, boxes: Tensor) -> Tensor:
        left, top, right, bottom = boxes.unbind(-1)
        return torch.stack([right, top, left, bottom], -1) if self.step[0] < 0 else boxes


@dataclass(frozen=True)
class View:
    """An example as one step sees it, in input pixels.

    `ignored` boxes count for nothing. `cut` ones are what is left of objects at the view's edge.
    """

    example: Example
    seed: int
    pixels: Tensor
    boxes: Tensor
    labels: Tensor
    ignored: Tensor
    proposals: Tensor | None
    cut: Tensor
    window: Window

    @property
    def hw(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]


def make_view(example: Example, spec: Spec, augment: Augmentation | None, seed: int) -> View:
    rng, rules, stride = np.random.default_rng(seed), spec.preprocessing, backbone_of(spec).stride
    photo = read_named_image(example.path, rules.short_side * (2 if augment else 1))
    if augment:
        edges, pixels = _random_crop(photo, rules, stride, augment, rng)
    else:
        edges, pixels = (0, 0, photo.width, photo.height), scale_photo(photo, rules, stride).pixels
    (left, top, right, bottom), (height, width) = map(float, edges), pixels.shape[:2]
    if rng.random() < 0.5:
        left, right, pixels = right, left, pixels.flip(1)
    window = Window((left, top), ((right - left) / width, (bottom - top) / height))

    def place(photo_boxes: np.ndarray) -> Tensor:
        return window.to_view(torch.from_numpy(photo_boxes)).float()

    whole = place(example.boxes)
    boxes = clip(whole, (height, width))
    present, visible = has_area(boxes), area(boxes) / area(whole)
    kept = present & (visible >= _LEAST_VISIBLE) & ~torch.from_numpy(example.crowd)
    labels, cut = torch.from_numpy(example.labels)[kept], boxes[present & (visible < _NEARLY_WHOLE)]
    view = View(
        example, seed, pixels, boxes[kept], labels, boxes[present & ~kept], None, cut, window
    )
    if example.proposals is None:
        return view
    return replace(view, proposals=clip(place(example.proposals), (height, width)))


def _random_crop(
    photo: Photo, rules: Preprocessing, stride: int, augment: Augmentation, rng: np.random.Generator
) -> tuple[tuple[float, float, float, float], Tensor]:
    full, decoded = np.array([photo.width, photo.height]), np.array(photo.pixels.size)
    share = rng.uniform(augment.smallest_crop, 1.15)
    shares = np.minimum(share * (1 + rng.uniform(-1, 1, 2) * augment.stretch), 1)
    extent = np.maximum(np.rint(decoded * shares), 1)
    corner = np.rint(rng.uniform(0, decoded - extent))
    crop = photo.pixels.crop((corner[0], corner[1], corner[0] + extent[0], corner[1] + extent[1]))

    crop_hw = (crop.height, crop.width)
    canvas = np.array(crop_hw) * zoom_for(crop_hw, rules) * rng.choice(augment.canvases)
    step = stride * max(round(rules.short_side * _SIDE_STEP / stride), 1)
    height, width = np.maximum(np.rint(canvas / step), 1).astype(int) * step
    left, top, right, bottom = np.concatenate([corner, corner + extent]) * np.tile(
        full / decoded, 2
    )
    crop = _recolour(crop, augment.colour, rng)
    return (left, top, right, bottom), resize(crop, (int(height), int(width)))


def _recolour(image: Image.Image, strength: float, rng: np.random.Generator) -> Image.Image:
    image = ImageEnhance.Color(image).enhance(1 + rng.uniform(-1.5, 1.5) * strength)
    contrast, brightness = 1 + rng.uniform(-1, 1, 2) * strength
    levels = ((np.arange(256) - 115) * contrast + 115) * brightness
    return image.point(np.rint(levels.clip(0, 255)).astype(int).tolist() * 3)
