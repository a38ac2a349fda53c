"""The losses of a model with a `FitHead`. Both stages learn how well their boxes overlap objects.

A label of 0 marks an object that has none of the classes. It teaches where objects are, and is
background to the classifier. One of `UNSURE` may have a class, so the classifier ignores it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.fit_head import Region
from roicli.model.head import Scores
from roicli.ops.boxes import as_rois, clip, decode, has_area, iou, paired_overlaps, sizes
from roicli.training.other_objects import UNSURE
from roicli.training.targets import best_truth
from roicli.training.views import View

_ANCHORS_PER_OBJECT = 9
_PROPOSALS, _BEST_PROPOSALS, _OTHER_PROPOSALS, _REGIONS = 200, 40, 40, 128
_OBJECT_IOU, _MOVED_IOU = 0.5, 0.4  # from which a region has its object's class, and moves to it
_WEIGHTS = {"rpn_score": 4, "rpn_box": 4, "class": 2, "box": 8, "fit": 2}


class FitTargets(NamedTuple):
    """Regions, and for each its class, the box to move to and its IoU with the nearest object."""

    regions: Tensor
    labels: Tensor
    boxes: Tensor
    fit: Tensor


class FitLoss(nn.Module):
    """As `DetectionLoss`. The head runs once on all views' regions, which is quicker."""

    names = tuple(_WEIGHTS)

    def __init__(self, model: FasterRCNN, generator: Generator) -> None:
        super().__init__()
        self.model, self._generator = model, generator

    def forward(self, views: Sequence[View], frozen_maps: Sequence[Tensor]) -> Tensor:
        first_stages, targets, pooled = zip(*map(self._up_to_head, views, frozen_maps), strict=True)
        scores = self.model.head(Region(*(torch.cat(part) for part in zip(*pooled, strict=True))))
        counts = [len(own.regions) for own in targets]
        of_views = map(Scores, *(column.split(counts) for column in scores))
        second_stages = list(map(head_losses, of_views, targets))
        losses = torch.cat([torch.stack(first_stages), torch.stack(second_stages)], 1)
        return losses * torch.tensor(list(_WEIGHTS.values())).to(losses.device, non_blocking=True)

    def _up_to_head(self, view: View, frozen_maps: Tensor) -> tuple[Tensor, FitTargets, Region]:
        self._generator.manual_seed(view.seed)
        model, device = self.model, frozen_maps.device
        assert model.rpn is not None
        maps = model.backbone(frozen_maps)
        anchors, (objectness,), (deltas,) = model.rpn(maps)
        first_stage = rpn_losses(anchors, objectness, deltas, view)
        proposals = view.proposals
        if proposals is None:
            proposals = model.rpn.select(
                anchors, objectness.detach(), deltas.detach(), model.coder(view.hw), _PROPOSALS
            )[0].cpu()
        regions = sampled_regions(proposals[has_area(proposals)], view, self._generator)
        targets = FitTargets(*(part.to(device) for part in region_targets(regions, view)))
        return first_stage, targets, model.pool(maps, as_rois([targets.regions]))


def rpn_losses(anchors: Tensor, objectness: Tensor, deltas: Tensor, view: View) -> Tensor:
    """Each object's best anchors move to it, and their objectness is the IoU that they reach."""
    chosen, owners = (part.to(anchors.device) for part in _best_anchors(anchors.cpu(), view.boxes))
    moved = decode(anchors[chosen], deltas[chosen])
    overlap, generalised = paired_overlaps(moved, view.boxes.to(anchors.device)[owners])
    wanted = torch.zeros_like(objectness).index_put_((chosen,), overlap.detach())
    # The quality focal loss (Li et al. 2020): thousands of easy anchors weigh next to nothing.
    errors = functional.binary_cross_entropy_with_logits(objectness, wanted, reduction="none")
    errors = errors * (objectness.sigmoid() - wanted) ** 2
    if len(view.ignored):
        in_crowd = iou(view.ignored.to(anchors.device), anchors).amax(0) >= 0.3
        errors = errors * ~(in_crowd & (wanted == 0))
    # The 6 keeps the objects of a nearly empty image from outweighing those of a full one.
    losses = torch.stack([errors.sum(), (1 - generalised).sum()])
    return losses / (_ANCHORS_PER_OBJECT * (len(view.boxes) + 6))


def _best_anchors(anchors: Tensor, truths: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen anchors and their objects. Of equal overlaps, the more central anchor wins."""
    overlaps = iou(truths, anchors)
    overlaps, near = overlaps.topk(min(32 * _ANCHORS_PER_OBJECT, len(anchors)), 1)
    offsets = anchors[near].unflatten(2, (2, 2)).mean(2) - truths.view(-1, 1, 2, 2).mean(2)
    merits = overlaps * (1 - 0.1 * (offsets / sizes(truths)[:, None]).norm(dim=2))
    merits, best = merits.topk(min(_ANCHORS_PER_OBJECT, near.shape[1]), 1)
    chosen, merits = near.gather(1, best).flatten(), merits.flatten()
    owners = torch.arange(len(truths)).repeat_interleave(best.shape[1])
    highest = merits.new_zeros(len(anchors)).scatter_reduce_(0, chosen, merits, "amax")
    undisputed = merits >= highest[chosen]
    return chosen[undisputed], owners[undisputed]


def sampled_regions(proposals: Tensor, view: View, generator: Generator) -> Tensor:
    """The best proposals, some others, and true boxes: a quarter exact and the rest shaken."""
    ranked = _BEST_PROPOSALS if view.proposals is None else 0
    others = torch.randperm(len(proposals[ranked:]), generator=generator) + ranked
    regions = torch.cat([proposals[:ranked], proposals[others]])
    regions = regions[: _BEST_PROPOSALS + _OTHER_PROPOSALS]
    if not len(view.boxes):
        return regions
    count, shares = _REGIONS - len(regions), torch.where(view.labels > 0, 1.0, 0.4)
    boxes = view.boxes[torch.multinomial(shares, count, replacement=True, generator=generator)]
    looseness, exact = torch.rand(2, count, 1, generator=generator)
    spread = (0.03 + 0.2 * looseness) * (exact > 0.25) * sizes(boxes).repeat(1, 2)
    boxes = clip(boxes + torch.randn(count, 4, generator=generator) * spread, view.hw)
    boxes[:, 2:] = torch.maximum(boxes[:, 2:], boxes[:, :2] + 2)
    return torch.cat([regions, boxes])


def region_targets(regions: Tensor, view: View) -> FitTargets:
    """A labelled object comes before a nearer one without a class."""
    if not len(view.boxes):
        fit, boxes, labels = regions.new_zeros(len(regions)), regions, torch.tensor(0)
    else:
        overlaps = iou(view.boxes, regions)
        fit, nearest = overlaps.max(0)
        labelled_fit, nearest_labelled = (overlaps * (view.labels > 0)[:, None]).max(0)
        nearest = torch.where(labelled_fit >= _OBJECT_IOU, nearest_labelled, nearest)
        boxes, labels = view.boxes[nearest], view.labels[nearest]
    background = torch.where(best_truth(iou(view.ignored, regions))[0] >= _MOVED_IOU, UNSURE, 0)
    return FitTargets(regions, torch.where(fit >= _OBJECT_IOU, labels, background), boxes, fit)


def head_losses(scores: Scores, targets: FitTargets) -> Tensor:
    assert scores.fit is not None
    classes = functional.cross_entropy(
        scores.logits, targets.labels, ignore_index=UNSURE, reduction="sum"
    )
    moved = decode(targets.regions, scores.deltas[:, 0])
    # Generalised IoU (Rezatofighi et al. 2019). About half of the regions are near an object.
    boxes = 2 * ((1 - paired_overlaps(moved, targets.boxes)[1]) * (targets.fit >= _MOVED_IOU)).sum()
    fit = functional.binary_cross_entropy_with_logits(scores.fit, targets.fit, reduction="sum")
    return torch.stack([classes, boxes, fit]) / _REGIONS
