"""From each image's evidence to the findings."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from roicli.ops.boxes import iou, nms, share_inside
from roicli.reading.examples import Dataset, Example
from roicli.reviewing.cues import BOX_KINDS, SAME_OBJECT, Cues, all_cues
from roicli.reviewing.duplicates import duplicates
from roicli.reviewing.evidence import Evidence
from roicli.reviewing.findings import Box, Finding, Review, as_box
from roicli.reviewing.images import ReviewedImage, in_folds, known_classes
from roicli.reviewing.weighing import chances
from roicli.speed.threads import within_allowed_cores

_LEAST_CHANCE = 0.005  # below which no `threshold` goes, or every candidate would be a finding
_NEW_BOXES_IOU = 0.35  # two suggested boxes that overlap more are for one object
_TRUSTED = 4  # examples of each class


class _Verdict(NamedTuple):
    """The `rows` of an image's `Cues`, with (R,M) chances of each mistake, and the suggestions."""

    rows: Tensor
    chances: Tensor
    labels: Tensor
    boxes: Tensor


@within_allowed_cores()
@torch.inference_mode(False)  # the weighing needs gradients, whatever the caller has set
@torch.no_grad()
def judge(dataset: Dataset, evidence: Sequence[Evidence | None], threshold: float) -> Review:
    images, threshold = in_folds(dataset, evidence), max(threshold, _LEAST_CHANCE)
    known = known_classes(images, len(dataset.classes))
    if known.any():
        of_boxes, of_candidates = map(_weighed, all_cues(images, known))
    else:  # duplicates can still be found
        no_rows = torch.zeros(0, dtype=torch.long)
        nothing = _Verdict(no_rows, torch.zeros(0, 1), no_rows, torch.zeros(0, 4))
        of_boxes = of_candidates = [nothing] * len(images)
    findings: list[Finding] = []
    for image, boxes, candidates in zip(images, of_boxes, of_candidates, strict=True):
        by_row = dict(_suspect_boxes(image, boxes, threshold))
        twins = duplicates(image, by_row).items()
        by_row |= {row: own for row, own in twins if (own.confidence or 0) >= threshold}
        findings += [*by_row.values(), *_missing(image, candidates, by_row, threshold)]
    findings.sort(key=lambda finding: -(finding.confidence or 0))
    used = {label for image in images for label in image.labels[image.plain].tolist()}
    too_few = [dataset.classes[label - 1] for label in sorted(used) if not known[label]]
    failed = len(evidence) - len(images)
    return Review(dataset, findings, _trusted(images, of_boxes), too_few, failed)


def _weighed(cues: list[Cues]) -> list[_Verdict]:
    weighed = zip(cues, chances([(own.real, *own.made) for own in cues]), strict=True)
    return [_Verdict(own.rows, part, own.labels, own.boxes) for own, part in weighed]


def _suspect_boxes(
    image: ReviewedImage, verdict: _Verdict, threshold: float
) -> Iterator[tuple[int, Finding]]:
    """Each one's row, and its likeliest mistake."""
    likeliest, kinds = verdict.chances.max(1)
    for index in (likeliest >= threshold).nonzero()[:, 0].tolist():
        row, kind = int(verdict.rows[index]), BOX_KINDS[kinds[index]]
        label = image.name(verdict.labels[index]) if kind == "wrong-label" else None
        box = as_box(verdict.boxes[index]) if kind == "loose" else None
        yield (
            row,
            image.finding(kind, likeliest[index], row, suggested_label=label, suggested_box=box),
        )


def _missing(
    image: ReviewedImage, verdict: _Verdict, others: dict[int, Finding], threshold: float
) -> Iterator[Finding]:
    """An object that a loose box would move onto is not missing, nor is a part of a surer one."""
    boxes, chance = verdict.boxes, verdict.chances[:, 0]
    tightened = [own.suggested_box for own in others.values() if own.suggested_box]
    chance = chance * (iou(boxes, torch.tensor(tightened).view(-1, 4)) < SAME_OBJECT).all(1)
    kept = nms(boxes, chance, _NEW_BOXES_IOU)
    kept = kept[chance[kept] >= threshold]
    is_kin = verdict.labels[kept, None] == verdict.labels[kept]
    is_part = ((share_inside(boxes[kept], boxes[kept]) > 0.5) & is_kin).tril(-1).any(1)
    for row in kept[~is_part].tolist():
        box, label = as_box(boxes[row]), image.name(verdict.labels[row])
        yield image.finding("missing", chance[row], None, suggested_box=box, suggested_label=label)


def _trusted(
    images: list[ReviewedImage], verdicts: list[_Verdict]
) -> dict[str, list[tuple[Example, Box]]]:
    """Each class's least doubtful boxes, from different images."""
    doubts = (
        (doubt, number, row)
        for number, own in enumerate(verdicts)
        for doubt, row in zip(own.chances.sum(1).tolist(), own.rows.tolist(), strict=True)
        if doubt < 0.1
    )
    best: dict[str, dict[int, tuple[Example, Box]]] = {}
    for _, number, row in sorted(doubts):
        example = images[number].example
        own = best.setdefault(images[number].classes[example.labels[row] - 1], {})
        if len(own) < _TRUSTED:
            own.setdefault(number, (example, as_box(example.boxes[row])))
    return {name: list(own.values()) for name, own in best.items()}
