"""The few numbers by which a labelled box, or a box that might be added, is judged.

Each is also worked out for mistakes that are made on purpose, so that `weighing.py` can learn what
they are worth in this dataset.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from roicli.ops.boxes import area, iou, paired_overlaps, share_inside
from roicli.reporting import track
from roicli.reviewing.adapted import AdaptedHead, Scored
from roicli.reviewing.findings import Kind
from roicli.reviewing.images import BACKGROUND_IOU, ReviewedImage

SAME_OBJECT = 0.5  # the IoU from which two boxes are of one object
BOX_KINDS: tuple[Kind, ...] = ("wrong-label", "loose", "not-an-object")
_LEAST_GAIN = 0.1  # in IoU: a loose box is worth finding only if the suggested one is better
_NEVER = -50.0  # a logit


class Cues(NamedTuple):
    """Those `rows` of an image's boxes or candidates that can be judged, and their (R,C) cues.

    `made` holds the cues of each kind of made mistake. `labels` and `boxes` are the suggestions.
    """

    rows: Tensor
    real: Tensor
    made: list[Tensor]
    labels: Tensor
    boxes: Tensor


class _Setting(NamedTuple):
    """An image's N labelled boxes, its candidates, and what holds for the dataset's K classes."""

    labelled: Scored
    labels: Tensor
    candidates: Scored
    known: Tensor  # (K,), true for the classes that may be suggested
    swaps: Tensor  # (K,K), what a class is taken for when it is mistaken


def all_cues(images: list[ReviewedImage], known: Tensor) -> tuple[list[Cues], list[Cues]]:
    """Each image's cues: for its boxes, with the mistakes of `BOX_KINDS`, and for candidates."""
    head, random = AdaptedHead(images, len(known)), torch.Generator().manual_seed(0)
    swaps = _swaps(head.likeness, known)
    of_boxes, of_candidates = [], []
    for image in track(images, "Judging"):
        labelled, shaken, strayed, candidates = map(head.score(image).where, image.evidence.parts())
        setting = _Setting(labelled, image.labels, candidates, known, swaps)
        swapped = torch.multinomial(swaps[image.labels], 1, generator=random)[:, 0]
        of_boxes.append(_of_boxes(image, setting, swapped, shaken, strayed))
        of_candidates.append(_of_candidates(image, setting))
    return of_boxes, of_candidates


def _swaps(likeness: Tensor, known: Tensor) -> Tensor:
    """A class is mostly mistaken for its like, sometimes for any, and for itself only if alone."""
    itself = torch.eye(len(known), dtype=torch.bool)
    ranks = likeness.where(known & ~itself, -2).argsort(descending=True).argsort() + 1
    return functional.normalize(ranks**-1.5 * (known & ~itself) + 1e-9 * itself, p=1)


def _of_boxes(
    image: ReviewedImage, setting: _Setting, swapped: Tensor, shaken: Scored, strayed: Scored
) -> Cues:
    labelled, labels = setting.labelled, setting.labels
    judged = image.plain & setting.known[labels]
    real, rivals = _box_cues(labelled, labels, setting)
    gain = _overlap(shaken.placed, image.boxes) - _overlap(shaken.regions.boxes, image.boxes)
    is_clear = image.clear_of_labels(strayed.regions.boxes, BACKGROUND_IOU)
    made = [
        _box_cues(labelled, swapped, setting)[0][judged & (swapped != labels)],
        _box_cues(shaken, labels, setting)[0][judged & (gain >= _LEAST_GAIN)],
        _box_cues(strayed, labels, setting)[0][judged & is_clear],
    ]
    return Cues(judged.nonzero()[:, 0], real[judged], made, rivals[judged], labelled.placed[judged])


def _of_candidates(image: ReviewedImage, setting: _Setting) -> Cues:
    """The made mistakes are the candidates that would be found if a label were taken away."""
    placed, judged = setting.candidates.placed, image.plain & setting.known[setting.labels]
    overlaps = iou(placed, image.boxes)
    owned = (overlaps >= SAME_OBJECT) & (overlaps == _most(overlaps)[:, None])
    cues, labels = _candidate_cues(setting, others=~owned)
    free = image.clear_of_labels(placed, SAME_OBJECT)
    made = cues[(owned & judged).any(1)]
    return Cues(free.nonzero()[:, 0], cues[free], [made], labels[free], placed[free])


def _class_logits(given: Scored, setting: _Setting, others: Tensor) -> tuple[Tensor, Tensor]:
    """(R,K) logits, and how like each class's nearest box among the (R,N) `others` each row is.

    A box is apt to be of the class of its like in the same image, but not of that of a box on the
    same spot. The factors are a multinomial regression's, fitted to VOC and COCO.
    """

    def most_by_class(values: Tensor) -> Tensor:
        columns = setting.labels.expand_as(values)
        return torch.zeros_like(given.scores).scatter_reduce(1, columns, values * others, "amax")

    alike = most_by_class(1 - torch.cdist(given.points, setting.labelled.points).square() / 2)
    taken = most_by_class(iou(given.regions.boxes, setting.labelled.regions.boxes))
    return 5 * given.scores + 12 * given.scores.clamp(max=0.25) + 7 * (alike**2 - taken), alike


def _box_cues(given: Scored, labels: Tensor, setting: _Setting) -> tuple[Tensor, Tensor]:
    """Cues for boxes that each stand in for one of the image's, and their best other class."""
    regions, scores, rows = given.regions, given.scores, torch.arange(len(labels))
    around, others = setting.labelled.regions.boxes, rows[:, None] != rows
    logits, alike = _class_logits(given, setting, others)
    # Bayes' rule: how likely each other class is, and how likely it is to be given this label.
    rivals = (logits + setting.swaps.T[labels].log()).where(setting.known, _NEVER).clamp(min=_NEVER)
    rivals[rows, labels] = 2 * _NEVER
    rival = rivals.argmax(1)
    is_rival = (setting.labels == rival[:, None]) & others
    inside, found = share_inside(regions.boxes, around), setting.candidates
    on_box, on_placed = iou(regions.boxes, found.placed), iou(given.placed, found.placed)
    cues = [
        *_plain_cues(given),
        area(regions.boxes).clamp(1, 100**2).log(),
        (rivals.logsumexp(1) - logits[rows, labels]).clamp(min=-10),
        scores[rows, labels],
        scores[rows, rival],
        alike[rows, labels],
        alike[rows, rival],
        _most(iou(regions.boxes, around) * is_rival),
        (inside * is_rival).sum(1).clamp(max=1),
        _most(share_inside(around, regions.boxes).T * is_rival),  # as a sofa holds people
        _most(inside * others),
        _most(iou(regions.moved, around) * others),  # the head is drawn to a neighbour
        _most(share_inside(around, regions.moved).T * others),  # or would take one in
        _most(on_box),  # a candidate bears the box out
        _most(on_box**4 * found.scores.T[labels]),  # and its class
        _most(on_placed**4 * found.scores.T[labels]),  # or bears the suggestion out
    ]
    return torch.stack(cues, 1), rival


def _candidate_cues(setting: _Setting, others: Tensor) -> tuple[Tensor, Tensor]:
    """Cues for boxes to add, and their classes, as if the only labels were the (R,N) `others`."""
    given, around = setting.candidates, setting.labelled.regions.boxes
    logits, alike = _class_logits(given, setting, others)
    labels = logits.where(setting.known, _NEVER).argmax(1)
    is_kin = (setting.labels == labels[:, None]) & others
    overlaps, inside = iou(given.placed, around), share_inside(given.placed, around)
    cues = [
        *_plain_cues(given),
        area(given.placed).clamp(min=1).log(),
        given.scores[torch.arange(len(labels)), labels],
        alike.amax(1),
        _most(overlaps * others),
        _most(overlaps * is_kin),
        _most(inside * others),
        (inside * is_kin).sum(1).clamp(max=1),  # a part of an object
        _most(share_inside(around, given.placed).T * is_kin),  # a group of them
        _most(iou(given.placed, setting.labelled.placed) * others),  # an object with a loose box
    ]
    return torch.stack(cues, 1), labels


def _plain_cues(given: Scored) -> list[Tensor]:
    """Whether each region is an object and fits it: by the head, and then by the adapted one."""
    regions = given.regions
    return [
        regions.background,
        regions.votes,
        regions.fit,
        _overlap(regions.boxes, regions.moved),
        given.scores[:, 0],
        given.fit,
        _overlap(regions.boxes, given.placed),
    ]


def _overlap(boxes: Tensor, others: Tensor) -> Tensor:
    return paired_overlaps(boxes, others)[0]


def _most(values: Tensor) -> Tensor:
    """Each row's largest, or 0."""
    return functional.pad(values, (0, 1)).amax(1)
