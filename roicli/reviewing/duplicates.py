"""Two boxes on one object."""

from collections.abc import Mapping

import torch

from roicli.ops.boxes import iou
from roicli.reviewing.findings import Finding
from roicli.reviewing.images import ReviewedImage

# The IoU at even odds. Objects of two classes overlap more than those of one, as riders do.
_OF_ONE_CLASS, _OF_TWO = 0.8, 0.95
_STEEPNESS = 30
_CLEARLY_BETTER = 0.2  # in the logit of the fit


def duplicates(image: ReviewedImage, others: Mapping[int, Finding]) -> dict[int, Finding]:
    """By the row of the box to remove. `others` are the findings that its boxes have already.

    The later of two goes, unless the first has a doubtful label or fits clearly worse. However many
    one object has, one always stays.
    """
    labels = image.labels
    even_odds = torch.where(labels[:, None] == labels, _OF_ONE_CLASS, _OF_TWO)
    chances = ((iou(image.boxes, image.boxes) - even_odds) * _STEEPNESS).sigmoid().triu(1)
    chances *= image.plain[:, None] & image.plain
    pairs = (chances >= 0.01).nonzero()
    merits = image.evidence.regions.fit[: len(labels)].tolist()
    for row, finding in others.items():
        merits[row] -= 10 * (finding.confidence or 0) * (finding.kind == "wrong-label")
    found: dict[int, Finding] = {}
    for first, later in pairs[chances[*pairs.T].argsort(descending=True, stable=True)].tolist():
        keeps_later = merits[later] > merits[first] + _CLEARLY_BETTER
        kept, gone = (later, first) if keeps_later else (first, later)
        chance, other = chances[first, later], others.get(gone)
        is_likeliest = chance >= min(other.confidence or 0, 0.5) if other else True
        if is_likeliest and kept not in found and gone not in found:
            found[gone] = image.finding("duplicate", chance, gone, duplicate_of=image.id(kept))
    return found
