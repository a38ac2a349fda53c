"""The four losses of Faster R-CNN for a batch of views."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from roicli.model.encoded import pooling_rule
from roicli.model.network import Network
from roicli.model.proposals import anchors_at, select_proposals
from roicli.model.spec import STRIDE
from roicli.ops.boxes import clip, decode
from roicli.ops.pooling import Pooler
from roicli.training.targets import anchor_targets, jitter, region_targets
from roicli.training.views import View

LOSS_NAMES = ("rpn_score", "rpn_box", "class", "box")
# How often each mode is drawn when one head is to serve them all.
MODE_SHARES = {"pool": 10, "align": 4, "crop": 3, "avg": 1, "keras-max": 1, "keras-resize": 1}
_TRAINING_PROPOSALS = 400
_MINED_PROPOSALS, _MOVED_PROPOSALS = 256, 48
_EASY_WEIGHT = 0.02


class DetectionLoss(nn.Module):
    """A view's losses depend on it alone, so a batch can be split over processes in any way."""

    def __init__(
        self, network: Network, tuned_convs: Sequence[str], dropout: float, mining: bool
    ) -> None:
        super().__init__()
        self.network, self._tuned_convs = network, tuned_convs
        self._dropout, self._mining = dropout, mining

    def forward(self, views: Sequence[View], frozen_maps: Sequence[Tensor]) -> Tensor:
        """(views, 4) losses, in the order of LOSS_NAMES."""
        return torch.stack([self._losses(*pair) for pair in zip(views, frozen_maps, strict=True)])

    def _losses(self, view: View, maps: Tensor) -> Tensor:
        torch.manual_seed(view.seed)
        maps = self.network.backbone(maps, self._tuned_convs)
        logits, deltas = self.network.rpn(maps)
        spec = self.network.spec
        assert spec.rpn is not None
        map_hw, input_hw = (
            (maps.shape[2], maps.shape[3]),
            (view.pixels.shape[0], view.pixels.shape[1]),
        )

        anchors = anchors_at(torch.arange(len(logits)), spec.rpn, map_hw[1])
        rows, labels, wanted = (
            t.to(maps.device) for t in anchor_targets(anchors, view.boxes, view.ignored)
        )
        rpn_score = functional.binary_cross_entropy_with_logits(
            logits[rows], labels.float(), reduction="sum"
        )
        rpn_box = _box_loss(deltas[rows[: len(wanted)]], wanted)

        proposals = view.proposals
        if proposals is None:
            proposals = select_proposals(
                logits.detach(),
                deltas.detach(),
                map_hw,
                input_hw,
                spec.rpn,
                spec.coding,
                _TRAINING_PROPOSALS,
            )[0].cpu()
        rpn_losses = torch.stack([rpn_score, rpn_box]) / max(len(rows), 1)
        return torch.cat([rpn_losses, self._head_losses(view, maps, proposals, input_hw)])

    def _head_losses(
        self, view: View, maps: Tensor, proposals: Tensor, input_hw: tuple[int, int]
    ) -> Tensor:
        if self._mining:
            proposals, hardness = self._mined(
                maps.detach(), proposals, input_hw, view.proposals is None
            )
        elif view.proposals is None:  # false detections come mostly from the RPN's best boxes
            hardness = 1 / (1 + torch.arange(len(proposals)) / 50)
        else:
            hardness = torch.ones(len(proposals))
        near_truths = jitter(view.boxes, input_hw)
        regions = torch.cat([near_truths, proposals])
        hardness = torch.cat([torch.ones(len(near_truths)), hardness])
        targets = region_targets(regions, view.boxes, view.labels, view.ignored, hardness)
        rows, labels, wanted = (tensor.to(maps.device) for tensor in targets)

        spec = self.network.spec
        modes = spec.pooling.trained_modes
        mode = modes[
            int(torch.multinomial(torch.tensor([float(MODE_SHARES[m]) for m in modes]), 1))
        ]
        logits, deltas = self._head(maps, regions[targets.rows], mode, self._dropout)

        front = torch.arange(len(wanted), device=maps.device)
        scales = deltas.new_tensor(spec.coding.delta_scales)
        class_loss = functional.cross_entropy(logits, labels, reduction="sum")
        box_loss = _box_loss(deltas[front, labels[front]] / scales, wanted / scales)
        # Divided by all regions, so that one in an image with few objects weighs no more.
        return torch.stack([class_loss, box_loss * 0.5]) / max(len(rows), 1)

    def _mined(
        self, maps: Tensor, proposals: Tensor, input_hw: tuple[int, int], ranked: bool
    ) -> tuple[Tensor, Tensor]:
        """Regions, and how much each looks like an object to the head as it is now.

        The likeliest also come where their deltas move them, as the second look will see them.
        """
        proposals = proposals if ranked else proposals[torch.randperm(len(proposals))]
        proposals = proposals[:_MINED_PROPOSALS]
        # Not under no_grad, where autocast would keep copies of the weights that get no gradient.
        logits, deltas = self._head(maps, proposals, self.network.spec.pooling.mode, 0.0)
        scores, classes = logits.detach().cpu().softmax(1)[:, 1:].max(1)
        best = scores.argsort(descending=True, stable=True)[:_MOVED_PROPOSALS]
        moved = decode(proposals[best], deltas.detach().cpu()[best, classes[best] + 1])
        regions = torch.cat([proposals, clip(moved, input_hw)])
        return regions, torch.cat([scores, scores[best]]).nan_to_num() + _EASY_WEIGHT

    def _head(
        self, maps: Tensor, regions: Tensor, mode: str, dropout: float
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(maps.device.type, enabled=False):
            pooler = Pooler(maps[0], pooling_rule(self.network.spec, mode), native=maps.is_cuda)
            pooled = pooler(regions.to(maps.device) / STRIDE)
        return self.network.predict(self.network.embed(pooled, dropout=dropout))


def _box_loss(predicted: Tensor, wanted: Tensor) -> Tensor:
    return functional.smooth_l1_loss(predicted, wanted, reduction="sum", beta=1 / 9)
