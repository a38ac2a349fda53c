"""A large photo as overlapping tiles that answer like one encoded image.

Tiles are cut at full resolution, then at a third, a ninth and so on, up to the usual view of the
whole photo. A box is scored in the finest tile that holds all of it, so no object is seen in part.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from roicli.inference.encoded import EncodedImage
from roicli.model.head import Scores
from roicli.model.resizing import zoom_for
from roicli.model.spec import Preprocessing
from roicli.ops.boxes import has_area
from roicli.ops.devices import to_host
from roicli.reading.images import Photo

TILE_SIDE, _OVERLAP, _LEVEL_STEP = 1000, 0.25, 3
_EDGE = 8  # a proposal this near a cut, in input pixels, is probably part of something larger

Window = tuple[int, int, int, int]


class TiledImage:
    """Has `EncodedImage`'s methods. Boxes are dealt out to the tiles on the CPU."""

    device = torch.device("cpu")

    def __init__(
        self, photo: Photo, rules: Preprocessing, encode: Callable[[Photo, float], EncodedImage]
    ) -> None:
        self.photo_hw = photo.hw
        planned = list(_windows(photo, zoom_for(photo.hw, rules)))
        crops = ((photo.pixels.crop(window), zoom) for window, zoom in planned)
        self._tiles = [encode(Photo(crop, *crop.size), zoom) for crop, zoom in crops]
        self._windows = torch.tensor([window for window, _ in planned], dtype=torch.float64)
        self._zooms = [zoom for _, zoom in planned]
        self.model, self.coder = self._tiles[-1].model, self._tiles[-1].coder  # the whole photo's
        # Edges of the photo are no cuts: they are moved out of reach.
        is_cut = self._windows != self._windows[-1]
        self._cuts = torch.where(is_cut, self._windows, torch.tensor([-1e9, -1e9, 1e9, 1e9]))

    def propose(self, count: int) -> tuple[Tensor, Tensor]:
        """Up to `count` boxes from each tile."""
        found = []
        for index, tile in enumerate(self._tiles):
            boxes, scores = to_host(*tile.propose(count))
            boxes = (boxes + self._origin(index)).round(decimals=2)
            whole = self._margins(boxes, index) > _EDGE / self._zooms[index]
            wanted = (whole & has_area(boxes)) | scores.isnan()  # an overflow must not vanish
            found.append((boxes[wanted], scores[wanted]))
        boxes, scores = (torch.cat(column) for column in zip(*found, strict=True))
        order = scores.argsort(descending=True, stable=True)
        return boxes[order], scores[order]

    def score(self, boxes: Tensor) -> Scores:
        return Scores(*self._by_tile(boxes, lambda tile, own: tile.score(own).columns()))

    def classify(self, boxes: Tensor) -> Scores:
        return Scores(*self._by_tile(boxes, lambda tile, own: tile.classify(own).columns()))

    def features(self, boxes: Tensor, layer: str) -> Tensor:
        return self._by_tile(boxes, lambda tile, own: (tile.features(own, layer),))[0]

    def _origin(self, index: int) -> Tensor:
        return self._windows[index, :2].repeat(2)

    def _margins(self, boxes: Tensor, index: int) -> Tensor:
        return ((boxes - self._cuts[index]) * torch.tensor([1, 1, -1, -1])).amin(1)

    def _by_tile(
        self, boxes: Tensor, work: Callable[[EncodedImage, Tensor], Sequence[Tensor]]
    ) -> list[Tensor]:
        owner = torch.zeros(len(boxes), dtype=torch.long)
        best = torch.full((len(boxes),), -math.inf, dtype=torch.float64)
        for index, zoom in enumerate(self._zooms):
            margins = self._margins(boxes, index)
            merit = torch.where(margins >= 0, math.log(zoom) * 1e10 + margins, -math.inf)
            owner[merit > best], best = index, torch.maximum(best, merit)
        parts = []
        for index in owner.unique().tolist() or [0]:
            tile, own = self._tiles[index], boxes[owner == index] - self._origin(index)
            parts.append(to_host(*work(tile, own.to(tile.device))))
        original_order = owner.argsort(stable=True).argsort()
        return [torch.cat(column)[original_order] for column in zip(*parts, strict=True)]


def _windows(photo: Photo, whole_zoom: float) -> Iterator[tuple[Window, float]]:
    zoom = 1.0
    while zoom > whole_zoom * 1.2:
        side = round(TILE_SIDE / zoom)
        for top, bottom in _spans(photo.height, side):
            for left, right in _spans(photo.width, side):
                yield (left, top, right, bottom), zoom
        zoom /= _LEVEL_STEP
    yield (0, 0, photo.width, photo.height), whole_zoom


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    if length <= side:
        return [(0, length)]
    count = math.ceil((length - side) / (side * (1 - _OVERLAP))) + 1
    return [
        (round(start), round(start) + side)
        for start in np.linspace(0, length - side, count).tolist()
    ]
