"""From every region's scores to the detections: threshold, second look, NMS and box voting."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from roicli.inference.candidates import Candidates, candidates, joined
from roicli.inference.encoded import EncodedImage
from roicli.inference.refinement import LEAST_VOTER, second_look, voted
from roicli.inference.tiles import TiledImage
from roicli.model.head import Scores
from roicli.ops.boxes import FAR_BOX, has_area, nms
from roicli.ops.devices import constant

_FEW_ON_A_CPU, _FEW_ON_A_GPU = 400, 16_384


@dataclass(frozen=True)
class Selection:
    """The user's rules for which candidates become detections."""

    threshold: float
    nms: float
    max_detections: int | None
    class_ids: tuple[int, ...]
    refine: bool


def select(
    image: EncodedImage | TiledImage,
    proposals: Tensor,
    first_look: Scores,
    rules: Selection,
    room: int,
) -> tuple[Candidates, Tensor]:
    """The detections, best first, and how many candidates there were.

    On a GPU, dropped ones may follow, and the answer holds only if `room` took all candidates.
    """
    scores = first_look.logits.softmax(1)
    wanted = scores >= (min(rules.threshold, LEAST_VOTER) if rules.refine else rules.threshold)
    wanted[:, 0] = False  # the background
    wanted &= has_area(proposals)[:, None]
    found = candidates(proposals, scores, first_look.deltas, image.coder, wanted, room)
    if rules.refine:
        found = second_look(image, found, first_look)
    found = found.where(_is_among(found.classes, rules.class_ids, scores.shape[1]))
    kept = joined(*(_distinct(group, rules) for group in _in_groups(found)))
    return kept.best_first().take(slice(rules.max_detections)), wanted.count_nonzero()


def _is_among(classes: Tensor, chosen: tuple[int, ...], class_count: int) -> Tensor:
    table = torch.zeros(class_count, dtype=torch.bool)
    table[list(chosen)] = True
    return table.to(classes.device, non_blocking=True)[classes]


def _in_groups(found: Candidates) -> list[Candidates]:
    """NMS and voting are quadratic, so many candidates are taken a class at a time."""
    few = _FEW_ON_A_CPU if found.classes.is_cpu else _FEW_ON_A_GPU
    if torch.compiler.is_exporting() or len(found.classes) <= few:
        return [found]
    classes, order = found.classes.sort(stable=True)
    counts = classes.unique_consecutive(return_counts=True)[1]
    return [found.take(rows) for rows in order.split(counts.tolist())]


def _distinct(found: Candidates, rules: Selection) -> Candidates:
    """Those above the threshold that no better box of their class overlaps."""
    above = found.where(~(found.scores < rules.threshold))  # an overflow stays in sight
    # Each class is moved clear of the others, so that one NMS serves them all.
    span = functional.pad(above.boxes.flatten(), (0, 1)).max() + 1  # there may be no boxes
    apart = above.boxes + above.classes[:, None] * span.ceil()
    apart = torch.where(above.scores[:, None] >= 0, apart, constant(FAR_BOX, apart))
    kept = above.take(nms(apart, above.scores.double(), rules.nms))
    return voted(kept, found, rules.nms) if rules.refine and rules.nms < 1 else kept
