"""Refinement (Gidaris and Komodakis 2015): a second look at the best boxes, and a vote on each."""

import torch
from torch import Tensor

from roicli.inference.candidates import Candidates, joined
from roicli.inference.encoded import EncodedImage
from roicli.inference.tiles import TiledImage
from roicli.model.head import Scores
from roicli.ops.boxes import iou

# Fixed, so that a higher threshold only ever removes detections and never moves them.
LEAST_VOTER = 0.01
_REGIONS_PER_SECOND_LOOK, _LEAST_SECOND_LOOKS = 8, 100
_VOTING_IOU = 0.5


def second_look(
    image: EncodedImage | TiledImage, found: Candidates, first_look: Scores
) -> Candidates:
    """The best candidates are scored again where their deltas moved them, and move once more.

    Where the head says how well a box fits, a score is multiplied by that, so that the box which
    fits best is the one that NMS keeps.
    """
    found = found.best_first()
    count = max(first_look.logits.shape[0] // _REGIONS_PER_SECOND_LOOK, _LEAST_SECOND_LOOKS)
    best, rest = found.take(slice(count)), found.take(slice(count, None))
    again = image.score(best.boxes)
    own = torch.arange(best.boxes.shape[0], device=best.boxes.device), best.classes
    scores = (best.scores + again.logits.softmax(1)[own]) / 2
    boxes = image.coder.decode(best.boxes, again.deltas[own])
    if first_look.fit is not None and again.fit is not None:
        scores = scores * again.fit.sigmoid()
        rest = rest._replace(scores=rest.scores * first_look.fit.sigmoid()[rest.rows])
    counts = best.scores >= LEAST_VOTER
    best = best._replace(
        scores=torch.where(counts, scores, best.scores),
        boxes=torch.where(counts[:, None], boxes, best.boxes),
    )
    return joined(best, rest).with_area()


def voted(kept: Candidates, found: Candidates, nms: float) -> Candidates:
    """Each box that NMS kept becomes the score-weighted mean of its class's boxes around it."""
    voters = found.where(found.scores >= LEAST_VOTER)
    weights = voters.scores.clamp(min=0).double()

    def mean_around(boxes: Tensor, classes: Tensor) -> Tensor:
        near = iou(boxes, voters.boxes) >= max(_VOTING_IOU, nms)
        votes = (near & (classes[:, None] == voters.classes)) * weights
        return votes @ voters.boxes / votes.sum(1, keepdim=True)

    if torch.compiler.is_exporting():  # a graph cannot loop over a number that it does not know
        means = mean_around(kept.boxes, kept.classes)
    else:
        means = torch.cat(list(map(mean_around, kept.boxes.split(256), kept.classes.split(256))))
    return kept._replace(boxes=torch.where(kept.scores[:, None] >= LEAST_VOTER, means, kept.boxes))
