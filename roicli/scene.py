"""One encoded image and the questions that can be put to it, in NumPy and photo pixels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roicli.errors import InputError, UsageError
from roicli.inference.candidates import Candidates
from roicli.inference.encoded import EncodedImage
from roicli.inference.selection import Selection, select
from roicli.inference.tiles import TiledImage
from roicli.model.coder import BoxCoder
from roicli.model.head import Scores
from roicli.ops.boxes import clip, deltas_between, has_area
from roicli.ops.devices import to_host
from roicli.reading.boxes import CONVENTIONS, BoxRows, any_rows
from roicli.reading.images import ImageSource
from roicli.results.scored import Scored
from roicli.results.types import Array, Detections, Features, Proposals, Regions, Result
from roicli.speed.threads import within_allowed_cores

MAX_FEATURE_BYTES = 4 << 30
_CANDIDATE_ROOM = 4096  # on a GPU; an image with more is selected from a second time
WIDER_PRECISION = "the network's outputs are not finite; try `precision='fp32'`"


class Scene:
    """An image after the backbone. Its methods take `boxes` in `box_format`, or use the RPN's."""

    def __init__(
        self,
        encoded: EncodedImage | TiledImage,
        classes: tuple[str, ...],
        selection: Selection,
        max_proposals: int,
        image: ImageSource | None = None,
    ) -> None:
        self.encoded, self._classes, self._image = encoded, classes, image
        self._selection, self._max_proposals = selection, max_proposals
        self.height, self.width = encoded.photo_hw

    @within_allowed_cores()
    @torch.inference_mode()
    def propose(self, boxes: Any = None, box_format: str | None = None) -> Proposals:
        """The RPN's boxes, or the given ones checked and clipped."""
        if isinstance(boxes, Proposals):
            return boxes
        if boxes is None:
            return _from_rpn(*to_host(*self._rpn()))
        if box_format not in (None, *CONVENTIONS):
            raise UsageError(
                f"unknown box format {box_format!r}; choose from {', '.join(CONVENTIONS)}"
            )
        rows = boxes if isinstance(boxes, BoxRows) else any_rows(boxes, "boxes", box_format)
        given = rows.in_pixels(self.width, self.height)
        clipped = clip(torch.from_numpy(given), self.encoded.photo_hw).numpy()
        return Proposals(rows.origin, clipped, given, extras=rows.extras)

    @within_allowed_cores()
    @torch.inference_mode()
    def detect(self, boxes: Any = None, box_format: str | None = None) -> Result:
        """Every region's scores, and the detections among them."""
        given = None if boxes is None else self.propose(boxes, box_format)
        proposed = self._rpn() if given is None else (self._on_device(given),)
        scores, room = self.encoded.score(proposed[0]), _CANDIDATE_ROOM
        while True:
            found, needed = select(self.encoded, proposed[0], scores, self._selection, room)
            needed, *on_host = to_host(needed, *found, *proposed, *scores.columns())
            if found.scores.is_cpu or int(needed) <= room:
                break
            room = int(needed)
        candidates, rest = Candidates(*on_host[:4]), on_host[4:]
        proposals = given or _from_rpn(*rest[:2])
        regions = self._regions(proposals, Scores(*rest[len(proposed) :]))
        detections = self._detections(candidates, proposals, regions)
        return Result(
            self.width, self.height, self._classes, proposals, regions, detections, self._image
        )

    @within_allowed_cores()
    @torch.inference_mode()
    def score(self, boxes: Any, box_format: str | None = None) -> Scored:
        """One class for each given box: nothing is moved, merged or dropped."""
        if boxes is None:
            raise InputError("there are no boxes to score; give them as `proposals=`")
        given = self.propose(boxes, box_format)
        scores = self.encoded.classify(self._on_device(given))
        regions = self._regions(given, Scores(*to_host(*scores.columns())))
        return Scored.of(self.encoded.photo_hw, self._classes, given, regions, self._image)

    @within_allowed_cores()
    @torch.inference_mode()
    def features(
        self, boxes: Any = None, box_format: str | None = None, layer: str | None = None
    ) -> Features:
        """Each box's values at one of the head's layers."""
        layer = self.encoded.model.head.feature_layer(layer)
        proposals = self.propose(boxes, box_format)
        rows = self._on_device(proposals)
        if len(rows) * self.encoded.features(rows[:1], layer).nbytes > MAX_FEATURE_BYTES:
            raise InputError(
                f"{len(rows):,} boxes would give over {MAX_FEATURE_BYTES >> 30} GB of {layer} "
                "features"
            )
        values = _checked(self.encoded.features(rows, layer).cpu(), proposals)
        return Features(proposals.boxes.astype(np.float32), values, proposals.skipped)

    def _rpn(self) -> tuple[Tensor, Tensor]:
        if self.encoded.model.rpn is None:
            raise UsageError("these weights have no RPN, so they need boxes: give `proposals=`")
        return self.encoded.propose(self._max_proposals)

    def _on_device(self, proposals: Proposals) -> Tensor:
        return torch.from_numpy(proposals.boxes).to(self.encoded.device, non_blocking=True)

    def _regions(self, proposals: Proposals, scores: Scores) -> Regions:
        columns = [scores.logits, scores.logits.softmax(1), scores.deltas]
        columns += [] if scores.fit is None else [scores.fit.sigmoid()]
        logits, shares, deltas, *fit = (
            _checked(column[: len(proposals.boxes)], proposals) for column in columns
        )
        decode: Callable[[], Array] = partial(_decoded, self.encoded.coder, proposals, deltas)
        return Regions(logits, shares, deltas, decode, *fit)

    def _detections(self, found: Candidates, proposals: Proposals, regions: Regions) -> Detections:
        if found.scores.isnan().any() or found.boxes[found.scores >= 0].isnan().any():
            raise InputError(WIDER_PRECISION)
        found = found.where(found.scores >= 0)
        rows, class_ids = found.rows.numpy(), found.classes.numpy()
        return Detections(
            labels=np.array(self._classes)[class_ids],
            class_ids=class_ids,
            scores=found.scores.numpy(),
            boxes=found.boxes.numpy(),
            indices=rows,
            deltas=(
                deltas_between(torch.from_numpy(proposals.boxes[rows]), found.boxes).numpy()
                if self._selection.refine
                else regions.deltas[rows, class_ids]
            ),
        )


def _from_rpn(boxes: Tensor, scores: Tensor) -> Proposals:
    if not scores.isfinite().all():
        raise InputError(WIDER_PRECISION)
    usable = has_area(boxes)
    found = boxes[usable].numpy()
    return Proposals("rpn", found, found, scores[usable].numpy())


def _checked(rows: Tensor, proposals: Proposals) -> Array:
    """A row for each proposal, with zeros for the skipped ones. Overflow is an error."""
    values = rows.numpy()
    values[proposals.skipped] = 0
    if not rows.sum().isfinite():
        raise InputError(WIDER_PRECISION)
    return values


@within_allowed_cores()
def _decoded(coder: BoxCoder, proposals: Proposals, deltas: Array) -> Array:
    boxes = coder.decode(torch.from_numpy(proposals.boxes)[:, None], torch.from_numpy(deltas))
    boxes.numpy()[proposals.skipped] = 0
    return boxes.numpy()
