"""Which anchors and regions a step learns from, and what each should predict."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from roicli.ops.boxes import clip, decode, deltas_between, iou, sizes

ANCHORS_PER_IMAGE, REGIONS_PER_IMAGE = 256, 128
_FOREGROUND_REGIONS = 40
_JITTERED_TRUTHS = 24


class Targets(NamedTuple):
    """Chosen rows, foreground first; their labels (0: background); the foreground's deltas."""

    rows: Tensor
    labels: Tensor
    deltas: Tensor

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(column.to(device, non_blocking=True) for column in self))


def anchor_targets(
    anchors: Tensor, truths: Tensor, ignored: Tensor, generator: Generator
) -> Targets:
    """Ren et al. 2015: an object from IoU 0.7 or as a truth's best anchor, background under 0.3."""
    overlaps = iou(truths, anchors)
    best, owner = best_truth(overlaps)
    is_best = ((overlaps == overlaps.amax(1, keepdim=True)) & (overlaps > 0)).any(0)
    positive = (best >= 0.7) | is_best
    negative = (best < 0.3) & ~positive & (best_truth(iou(ignored, anchors))[0] < 0.3)
    front = _sample(positive.float(), ANCHORS_PER_IMAGE // 2, generator)
    back = _sample(negative.float(), ANCHORS_PER_IMAGE - len(front), generator)
    rows = torch.cat([front, back])
    return Targets(
        rows, positive[rows].long(), deltas_between(anchors[front], truths[owner[front]])
    )


def region_targets(
    regions: Tensor,
    truths: Tensor,
    labels: Tensor,
    ignored: Tensor,
    hardness: Tensor,
    generator: Generator,
) -> Targets:
    """Foreground from IoU 0.5. Background regions are drawn in proportion to `hardness`."""
    best, owner = best_truth(iou(truths, regions))
    usable = (sizes(regions) >= 1).all(1)
    background = usable & (best < 0.5) & (best_truth(iou(ignored, regions))[0] < 0.4)
    # Each object gets an equal share, or a large one would crowd out the small ones.
    foreground = (usable & (best >= 0.5)).float()
    rivals = torch.zeros(len(truths) + 1).index_add_(0, owner, foreground)[owner]
    front = _sample(foreground / rivals.clamp(min=1), _FOREGROUND_REGIONS, generator)
    back = _sample(background * hardness, REGIONS_PER_IMAGE - len(front), generator)
    classes = torch.cat([labels[owner[front]], labels.new_zeros(len(back))])
    return Targets(
        torch.cat([front, back]), classes, deltas_between(regions[front], truths[owner[front]])
    )


def jitter(truths: Tensor, input_hw: tuple[int, int], generator: Generator) -> Tensor:
    """The truths and boxes near them, from tight to loose, such as users bring."""
    if not len(truths):
        return truths
    copies = truths.repeat(max(min(_JITTERED_TRUTHS // len(truths), 12), 2), 1)
    looseness = torch.rand(len(copies), 1, generator=generator) * torch.tensor(
        [0.2, 0.2, 0.35, 0.35]
    )
    moves = torch.randn(copies.shape, generator=generator) * looseness
    return torch.cat([truths, clip(decode(copies, moves), input_hw)])


def best_truth(overlaps: Tensor) -> tuple[Tensor, Tensor]:
    if not len(overlaps):
        return overlaps.new_zeros(overlaps.shape[1]), torch.zeros(
            overlaps.shape[1], dtype=torch.long
        )
    best, owner = overlaps.max(0)
    return best, owner


def _sample(weights: Tensor, count: int, generator: Generator) -> Tensor:
    count = min(count, int((weights > 0).sum()))
    if not count:
        return torch.zeros(0, dtype=torch.long)
    return torch.multinomial(weights, count, generator=generator)
