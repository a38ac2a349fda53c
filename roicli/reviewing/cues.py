"""The few numbers by which a labelled box, or a box that might be added, is judged.

Each is also worked out for mistakes that are made on purpose, so that `weighing.py` can learn what
they are worth in this dataset.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from roicli.ops.boxes import area, iou, paired_overlaps
from roicli.reporting import track
from roicli.reviewing.classifier import Classifier, Scored
from roicli.reviewing.evidence import share_inside
from roicli.reviewing.findings import Kind
from roicli.reviewing.images import BACKGROUND_IOU, ReviewedImage

SAME_OBJECT = 0.5  # the IoU from which two boxes are of one object
BOX_KINDS: tuple[Kind, ...] = ("wrong-label", "loose", "not-an-object")


class Cues(NamedTuple):
    """Those `rows` of an image's boxes or candidates that can be judged, and their (R,C) cues.

    `made` holds the cues of each kind of made mistake, and `suggested` a class for each row.
    """

    rows: Tensor
    real: Tensor
    made: list[Tensor]
    suggested: Tensor


class _Labelled(NamedTuple):
    """An image's N labelled boxes. `known` (K,) marks the classes that may be suggested."""

    boxes: Scored
    labels: Tensor
    known: Tensor


def all_cues(images: list[ReviewedImage], known: Tensor) -> tuple[list[Cues], list[Cues]]:
    """Each image's cues: for its boxes, with the mistakes of `BOX_KINDS`, and for candidates."""
    classifier, random = Classifier(images, len(known)), torch.Generator().manual_seed(0)
    # A class is mostly mistaken for its like and sometimes for any. Only a lone one draws itself.
    itself = torch.eye(len(known), dtype=torch.bool)
    swaps = (4 * classifier.likeness).exp() * (known & ~itself) + 1e-9 * itself
    of_boxes, of_candidates = [], []
    for image in track(images, "Judging"):
        scored = classifier.score(image)
        boxes, shaken, strayed, candidates = map(scored.where, image.evidence.parts())
        labelled = _Labelled(boxes, image.labels, known)
        swapped = torch.multinomial(swaps[image.labels], 1, generator=random)[:, 0]
        of_boxes.append(_of_boxes(image, labelled, swapped, shaken, strayed))
        of_candidates.append(_of_candidates(image, labelled, candidates))
    return of_boxes, of_candidates


def _of_boxes(
    image: ReviewedImage, labelled: _Labelled, swapped: Tensor, shaken: Scored, strayed: Scored
) -> Cues:
    labels = image.labels
    judged = image.plain & labelled.known[labels]
    real, rivals = _box_cues(labelled.boxes, labels, labelled)
    is_clear = image.clear_of_labels(strayed.regions.boxes, BACKGROUND_IOU)
    made = [
        _box_cues(labelled.boxes, swapped, labelled)[0][judged & (swapped != labels)],
        _box_cues(shaken, labels, labelled)[0][judged],
        _box_cues(strayed, labels, labelled)[0][judged & is_clear],
    ]
    return Cues(judged.nonzero()[:, 0], real[judged], made, rivals[judged])


def _of_candidates(image: ReviewedImage, labelled: _Labelled, candidates: Scored) -> Cues:
    """The made mistakes are the candidates that would be found if a label were taken away."""
    moved, judged = candidates.regions.moved, image.plain & labelled.known[image.labels]
    free = image.clear_of_labels(moved, SAME_OBJECT).nonzero()[:, 0]
    real, classes = _candidate_cues(candidates.where(free), labelled)
    matches = (iou(image.boxes, moved) >= SAME_OBJECT) & judged[:, None]
    owners, first = (matches & (matches.cumsum(1) == 1)).nonzero().unbind(1)  # it fits best
    made, _ = _candidate_cues(candidates.where(first), labelled, without=owners)
    return Cues(free, real, [made], classes)


def _box_cues(given: Scored, labels: Tensor, image: _Labelled) -> tuple[Tensor, Tensor]:
    """Cues for boxes that each stand in for one of the image's, and their best other class."""
    regions, scores, count = given.regions, given.scores, len(labels)
    others = ~torch.eye(count, dtype=torch.bool)
    rivals = scores.masked_fill(~image.known, -1).scatter(1, labels[:, None], -1)
    rival_score, rival = rivals.max(1)
    own_score = scores.gather(1, labels[:, None])[:, 0]
    is_rival = (image.labels == rival[:, None]) & others
    likeness = (1 - torch.cdist(given.points, image.boxes.points).square() / 2).clamp(min=0)
    around = image.boxes.regions.boxes
    inside = share_inside(regions.boxes, around)
    holds_rival = _most(share_inside(around, regions.boxes).T * is_rival)  # as a sofa does people
    size = area(regions.boxes).clamp(1, 100**2).log() / 2 - 4
    stay = paired_overlaps(regions.boxes, regions.moved)[0]
    cues = [
        own_score,
        own_score.clamp(max=0.25),  # with the one before, this lets the line bend
        rival_score,
        rival_score.clamp(min=0.25),
        scores[:, 0],
        size,
        size * own_score,
        size * rival_score,
        _most(likeness * is_rival),  # the like of it has the other label in this image
        _most(iou(regions.boxes, around) * is_rival),
        (inside * is_rival).sum(1).clamp(max=1),
        holds_rival,
        holds_rival * rival_score,
        _most(inside * others),
        regions.fit,
        regions.moved_fit,
        stay,
        stay.clamp(min=0.7),
        size * stay,
        stay * regions.moved_fit,
        _most(iou(regions.moved, around) * others),  # the head is drawn to a neighbour
        _most(share_inside(around, regions.moved).T * others),  # or would take one in
        stay.clamp(max=0.4),
    ]
    return torch.stack(cues, 1), rival


def _candidate_cues(
    candidates: Scored, image: _Labelled, without: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Cues for boxes to add, and their classes. Each is as if its label `without` were gone."""
    regions, scores, labelled = candidates.regions, candidates.scores, image.boxes.regions
    score, best = scores.masked_fill(~image.known, -1).max(1)
    there = torch.ones(len(best), len(image.labels), dtype=torch.bool)
    if without is not None:
        there[torch.arange(len(best)), without] = False
    alike = (image.labels == best[:, None]) & there
    overlaps = iou(regions.moved, labelled.boxes)
    cues = [
        score,
        score.clamp(max=0.25),
        scores[:, 0],
        area(regions.moved).clamp(min=1).log(),
        regions.fit,
        regions.moved_fit,
        paired_overlaps(regions.boxes, regions.moved)[0],
        _most(overlaps * there),
        _most(overlaps * alike),
        _most(share_inside(regions.moved, labelled.boxes) * alike),  # a part of an object
        _most(share_inside(labelled.boxes, regions.moved).T * alike),  # a group of them
        _most(iou(regions.moved, labelled.moved) * there),  # an object whose box is loose
    ]
    return torch.stack(cues, 1), best


def _most(values: Tensor) -> Tensor:
    """Each row's largest, or 0."""
    return functional.pad(values, (0, 1)).amax(1)
