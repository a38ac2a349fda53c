"""The region proposal network, which finds boxes that may hold an object of any class."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from roicli.model.coder import BoxCoder
from roicli.model.layers import in_float32
from roicli.model.spec import RpnSettings
from roicli.ops.boxes import best_after_nms, decode


class RegionProposalNetwork(nn.Module):
    """Each cell of the map has a few fixed boxes, its anchors. This scores and moves all A."""

    def __init__(self, layers: Mapping[str, nn.Module], settings: RpnSettings, stride: int) -> None:
        super().__init__()
        self.conv = layers["rpn_conv"]
        self.score, self.delta = layers["rpn_score"], layers["rpn_delta"]  # 1x1
        self.settings, self.stride = settings, stride
        self.cell_anchors = nn.Buffer(torch.tensor(settings.anchors).float(), persistent=False)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The anchors (A,4), their objectness logits (N,A) and their deltas (N,A,4)."""
        hidden = in_float32(self.conv(maps).relu_())
        objectness = self.score(hidden).permute(0, 2, 3, 1).flatten(1)
        deltas = self.delta(hidden).permute(0, 2, 3, 1).flatten(1).unflatten(1, (-1, 4))
        return self.anchors(*hidden.shape[2:]), objectness.float(), deltas.float()

    def anchors(self, height: int, width: int) -> Tensor:
        """The first cell's anchors, shifted to every cell: by row, then column, then shape."""
        steps = (torch.arange(cells, device=self.cell_anchors.device) for cells in (height, width))
        y, x = torch.meshgrid(*steps, indexing="ij")
        shifts = torch.stack([x, y, x, y], -1) * self.stride
        return (shifts[:, :, None] + self.cell_anchors).flatten(0, 2)

    def select(
        self, anchors: Tensor, objectness: Tensor, deltas: Tensor, coder: BoxCoder, count: int
    ) -> tuple[Tensor, Tensor]:
        """One image's `count` best boxes that do not repeat each other, and their probabilities.

        Where there are fewer, the last may be an empty box that stands for those too small.
        """
        overflow = 0 * (objectness.sum() + deltas.sum())  # NaN then shows in every probability
        considered = min(max(self.settings.before_nms, 4 * count), objectness.shape[0])
        objectness, best = objectness.topk(considered)
        boxes = coder.clip_proposals(decode(anchors[best], deltas[best]))
        large = coder.is_large(boxes, self.settings.min_size)
        kept = best_after_nms(coder.for_nms(boxes), large, self.settings.nms, count)
        boxes = torch.where(large[kept, None], boxes[kept], -1.0)
        return boxes, objectness[kept].sigmoid() + overflow
