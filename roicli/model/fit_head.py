"""A second stage for frozen features, which also says how well each box fits its object.

Its map has channels that were learnt for finding edges, and then `semantic` ones that tell what
things are. Its box regression is the same for every class, so it also serves unknown ones.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from roicli.model.head import Head, Scores
from roicli.model.layers import in_float32
from roicli.model.pooling import RoIPooling
from roicli.model.shapes import ShapeCheck
from roicli.model.spec import POOLED_SIZE
from roicli.ops.boxes import sizes
from roicli.ops.devices import constant

FINER = 2  # each cell of the learnt channels is 2x2 cells of the map that is pooled
PLACE_WIDTH = 4
_GROWTH = 1.4  # the grid reaches past the box, to see an edge that the box cuts off
_BELL_WIDTH = 0.2  # of the box's side; a box's corners are mostly background


class Region(NamedTuple):
    """What the head reads of R regions."""

    grid: Tensor  # (R,C,7,7), from the learnt channels
    mean: Tensor  # (R,S), of the semantic channels under a bell on the box
    place: Tensor  # (R,4), the box's log size and its centre


class FitPooling(RoIPooling):
    """RoI pooling on a finer map, and a mean of the `semantic` channels."""

    def __init__(self, rule: str, stride: int, semantic: int) -> None:
        super().__init__(rule, stride // FINER)
        self.grid, self.semantic = RoIPooling(rule, self.stride), semantic

    def forward(self, maps: Tensor, rois: Tensor) -> Any:
        image, boxes = rois[:, 0].long(), rois[:, 1:]
        cells = boxes / (self.stride * FINER)
        meaning = maps[:, -self.semantic :].permute(0, 2, 3, 1)  # (N,h,w,S)
        count, height, width, _ = meaning.shape
        own = (image[:, None] == torch.arange(count, device=image.device))[:, :, None, None]
        rows, columns = _bell(cells[:, 1::2], height), _bell(cells[:, 0::2], width)
        weights = (own * rows[:, None, :, None]).to(maps.dtype) * columns[:, None, None].to(
            maps.dtype
        )
        centres = cells[:, :2] + cells[:, 2:]
        centres = torch.stack([centres[:, 0] / width, centres[:, 1] / height], 1) - 1
        return Region(
            self.grid(*self.under_grid(maps, rois)),
            weights.flatten(1) @ meaning.detach().flatten(0, 2),
            torch.cat([(sizes(boxes).clamp(min=1) / 100).log(), centres], 1).to(maps.dtype),
        )

    def under_grid(self, maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        margins = sizes(rois[:, 1:]).repeat(1, 2) * constant((-1, -1, 1, 1), rois)
        grown = rois + functional.pad(margins * (_GROWTH - 1) / 2, (1, 0))
        learnt = maps[:, : -self.semantic].permute(0, 2, 3, 1).unflatten(3, (FINER, FINER, -1))
        return learnt.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2), grown


def _bell(edges: Tensor, length: int) -> Tensor:
    """(R,length) weights for the cells of one axis, from each box's two (R,2) edges on it."""
    offsets = torch.arange(length, device=edges.device) + 0.5 - edges.mean(1, keepdim=True)
    variance = (_BELL_WIDTH * (edges[:, 1:] - edges[:, :1])) ** 2 + 0.1
    return (-(offsets**2) / (2 * variance)).clamp(min=-40).softmax(1)


class FitHead(Head):
    """Adds the box's `fit`, and a linear path from the semantic channels to the classes.

    That path is all that has to be fitted to learn a class from a few photos.
    """

    feature_layers = ("mean", *Head.feature_layers)

    def __init__(self, layers: Mapping[str, nn.Module], delta_scales: Sequence[float]) -> None:
        super().__init__(layers, delta_scales, dropout=0)
        self.fc6_side, self.fc6_norm = layers["fc6_side"], layers["fc6_norm"]
        self.cls_mean, self.fit_score = layers["cls_mean"], layers["fit_score"]

    def outputs(self, pooled: Any, fc7: Tensor) -> Scores:
        fc7 = in_float32(fc7)
        logits = self.cls_score(fc7).float() + self.cls_mean(in_float32(pooled.mean))
        deltas = self.bbox_pred(fc7)[:, None] * self.delta_scales
        fit = self.fit_score(fc7)[:, 0].float()
        return Scores(logits, deltas.repeat(1, logits.shape[1], 1), fit)

    def features(self, pooled: Any, layer: str) -> Tensor:
        grid, mean, place = pooled
        if layer in ("mean", "pool5"):
            values: Tensor = mean if layer == "mean" else grid
            return values
        side = self.fc6_side(torch.cat([mean, place], 1))
        fc6: Tensor = self.fc6_norm(self.fc6(grid.permute(0, 2, 3, 1).flatten(1)) + side).relu()
        return fc6 if layer == "fc6" else self.fc7(fc6).relu()

    @classmethod
    def check(cls, check: ShapeCheck, channels: int, class_count: int) -> None:
        semantic = check.inputs_of("fc6_side") - PLACE_WIDTH
        width = check.linear("fc6", (channels - semantic) // FINER**2 * POOLED_SIZE**2)
        check.linear("fc6_side", semantic + PLACE_WIDTH, check.norm("fc6_norm", width))
        width = check.linear("fc7", width)
        check.linear("bbox_pred", width, 4)
        check.linear("fit_score", width, 1)
        if class_count:
            check.linear("cls_score", width, class_count)
            check.linear("cls_mean", semantic, class_count)
