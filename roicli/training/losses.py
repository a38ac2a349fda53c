"""The four losses of Faster R-CNN for a batch of views."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from roicli.model.coder import BoxCoder
from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.head import Scores
from roicli.model.pooling import RoIPooling
from roicli.ops.boxes import as_rois, has_area
from roicli.training.targets import Targets, anchor_targets, jitter, region_targets
from roicli.training.views import View

# How often each mode is drawn when one head is to serve them all. The last two are the hardest.
MODE_SHARES = {"pool": 10, "align": 2, "crop": 2, "avg": 1, "keras-max": 2, "keras-resize": 3}
_TRAINING_PROPOSALS = 400
_MINED_PROPOSALS, _MOVED_PROPOSALS = 256, 48
_EASY_WEIGHT = 0.02
_STORED_REGIONS = 256


def rpn_losses(objectness: Tensor, deltas: Tensor, targets: Targets) -> Tensor:
    """Is each sampled anchor an object, and where is it? For (A,) logits and (A,4) deltas."""
    rows, labels, wanted = targets
    score = functional.binary_cross_entropy_with_logits(
        objectness[rows], labels.float(), reduction="sum"
    )
    boxes = box_errors(deltas[rows[: len(wanted)]], wanted).sum()
    return torch.stack([score, boxes]) / max(len(rows), 1)


def head_losses(scores: Scores, targets: Targets, delta_scales: Tensor) -> Tensor:
    """Which class is each sampled region, and where is the object of that class?"""
    _, labels, wanted = targets
    front = torch.arange(len(wanted), device=labels.device)
    classes = functional.cross_entropy(scores.logits, labels, reduction="sum")
    boxes = box_errors(scores.deltas[front, labels[front]] / delta_scales, wanted / delta_scales)
    # Divided by all regions, so that one in an image with few objects weighs no more.
    return torch.stack([classes, boxes.sum() * 0.5]) / max(len(labels), 1)


def box_errors(predicted: Tensor, wanted: Tensor) -> Tensor:
    return functional.smooth_l1_loss(predicted, wanted, reduction="none", beta=1 / 9).sum(1)


class DetectionLoss(nn.Module):
    """Runs the model on views and compares it with their labels.

    A view's losses depend on it alone, so a batch can be split over processes in any way.
    `pools` has a module for each pooling mode that the head is to learn. `background` has
    stored regions that are none of the classes, as fc6's first factor gave them.
    """

    names: tuple[str, ...] = ("rpn_score", "rpn_box", "class", "box")

    def __init__(
        self,
        model: FasterRCNN,
        pools: Mapping[str, RoIPooling],
        mining: bool,
        generator: torch.Generator,
        background: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.model, self._pools, self._mining, self._generator = model, pools, mining, generator
        self._background = background

    def forward(self, views: Sequence[View], frozen_maps: Sequence[Tensor]) -> Tensor:
        """(views, losses), from what the backbone's frozen layers gave for each view."""
        return torch.stack([self._losses(*pair) for pair in zip(views, frozen_maps, strict=True)])

    def _losses(self, view: View, frozen_maps: Tensor) -> Tensor:
        self._generator.manual_seed(view.seed)
        model, coder = self.model, self.model.coder(view.hw)
        assert model.rpn is not None
        maps = model.backbone(frozen_maps)
        anchors, (objectness,), (deltas,) = model.rpn(maps)
        targets = anchor_targets(anchors.cpu(), view.boxes, view.ignored, self._generator)
        first_stage = rpn_losses(objectness, deltas, targets.to(maps.device))

        proposals = view.proposals
        if proposals is None:
            proposals = model.rpn.select(
                anchors, objectness.detach(), deltas.detach(), coder, _TRAINING_PROPOSALS
            )[0].cpu()
            proposals = proposals[has_area(proposals)]
        regions, hardness = self._regions(view, maps.detach(), proposals, coder)
        targets = region_targets(
            regions, view.boxes, view.labels, view.ignored, hardness, self._generator
        )
        second_stage = self._second_stage(
            view, maps, regions[targets.rows], targets.to(maps.device)
        )
        classes = second_stage[:1]
        if self._background is not None:
            classes = classes + self._stored_loss(self._background)
        return torch.cat([first_stage, classes, second_stage[1:]])

    def _second_stage(self, view: View, maps: Tensor, regions: Tensor, targets: Targets) -> Tensor:
        head = self.model.head
        return head_losses(
            head(self._pooled_in_any_mode(maps, regions)), targets, head.delta_scales
        )

    def _stored_loss(self, background: Tensor) -> Tensor:
        """The class loss of some stored regions. They enter the head half way through fc6."""
        head = self.model.head
        assert isinstance(head.fc6, nn.Sequential)
        drawn = torch.randint(len(background), (_STORED_REGIONS,), generator=self._generator)
        fc6 = head.fc6[1:](background[drawn.to(background.device)]).relu()
        logits: Tensor = head.cls_score(head.fc7(fc6).relu()).float()
        return -logits.log_softmax(1)[:, 0].mean()[None]

    def _regions(
        self, view: View, maps: Tensor, proposals: Tensor, coder: BoxCoder
    ) -> tuple[Tensor, Tensor]:
        """The regions to sample from, and how much each is worth learning as background."""
        if self._mining:
            if view.proposals is not None:  # the user's come in no order of merit
                proposals = proposals[torch.randperm(len(proposals), generator=self._generator)]
            proposals, hardness = self._mined(maps, proposals[:_MINED_PROPOSALS], coder)
        elif view.proposals is None:  # false detections come mostly from the RPN's best boxes
            hardness = 1 / (1 + torch.arange(len(proposals)) / 50)
        else:
            hardness = torch.ones(len(proposals))
        near = jitter(view.boxes, view.hw, self._generator)
        return torch.cat([near, proposals]), torch.cat([torch.ones(len(near)), hardness])

    def _mined(self, maps: Tensor, proposals: Tensor, coder: BoxCoder) -> tuple[Tensor, Tensor]:
        """Regions, and how much each looks like an object to the head as it is now.

        The likeliest also come where their deltas move them, as the second look will see them.
        """
        self.model.head.eval()
        # Not under no_grad, where autocast would keep copies of the weights that get no gradient.
        answer = self.model.score(maps, as_rois([proposals]).to(maps.device))
        self.model.head.train()
        scores, classes = answer.logits.detach().cpu().softmax(1)[:, 1:].max(1)
        best = scores.argsort(descending=True, stable=True)[:_MOVED_PROPOSALS]
        moved = coder.decode(proposals[best], answer.deltas.detach().cpu()[best, classes[best] + 1])
        hardness = torch.cat([scores, scores[best]]).nan_to_num() + _EASY_WEIGHT
        return torch.cat([proposals, moved]), hardness

    def _pooled_in_any_mode(self, maps: Tensor, regions: Tensor) -> Tensor:
        shares = torch.tensor([float(MODE_SHARES[mode]) for mode in self._pools])
        drawn = int(torch.multinomial(shares, 1, generator=self._generator))
        pooled: Tensor = list(self._pools.values())[drawn](maps, as_rois([regions]).to(maps.device))
        return pooled
