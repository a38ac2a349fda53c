"""One encoded image and the questions that can be put to it, in NumPy and photo pixels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from roicli.choices import FEATURE_LAYERS
from roicli.errors import InputError, UsageError
from roicli.model.encoded import EncodedImage
from roicli.model.tiles import TiledImage
from roicli.ops.boxes import clip, encode
from roicli.reading.boxes import CONVENTIONS, BoxRows, any_rows
from roicli.results.selection import Selection, select
from roicli.results.types import Array, Detections, Features, Proposals, Regions, Result

MAX_FEATURE_BYTES = 4 << 30


class Scene:
    """`boxes` are rows of numbers in `box_format`; without them the RPN's are used."""

    def __init__(
        self,
        encoded: EncodedImage | TiledImage,
        classes: tuple[str, ...],
        selection: Selection,
        max_proposals: int,
    ) -> None:
        self.encoded, self._classes = encoded, classes
        self._selection, self._max_proposals = selection, max_proposals
        self.height, self.width = encoded.photo_hw

    @torch.inference_mode()
    def propose(self, boxes: Any = None, box_format: str | None = None) -> Proposals:
        """The RPN's boxes, or the given ones checked and clipped."""
        if isinstance(boxes, Proposals):
            return boxes
        if boxes is None:
            found, scores = self.encoded.propose(self._max_proposals)
            return Proposals("rpn", found.numpy(), found.numpy(), scores.numpy())
        if box_format not in (None, *CONVENTIONS):
            raise UsageError(
                f"unknown box format {box_format!r}; choose from {', '.join(CONVENTIONS)}"
            )
        rows = boxes if isinstance(boxes, BoxRows) else any_rows(boxes, "boxes", box_format)
        given = rows.in_pixels(self.width, self.height)
        clipped = clip(torch.from_numpy(given), self.encoded.photo_hw).numpy()
        return Proposals(rows.origin, clipped, given, extras=rows.extras)

    @torch.inference_mode()
    def detect(self, boxes: Any = None, box_format: str | None = None) -> Result:
        proposals = self.propose(boxes, box_format)
        usable = torch.from_numpy(proposals.boxes[~proposals.skipped])
        logits, deltas = self.encoded.score(usable)
        if not (logits.sum() + deltas.sum()).isfinite():
            raise InputError("the network's outputs are not finite; try --precision fp32")
        scores, moved = logits.softmax(1), self.encoded.decode(usable[:, None], deltas)
        found = select(scores, moved, self._rescore, self._selection)
        refined = self._selection.refine
        detections = Detections(
            labels=np.array(self._classes)[found.classes.numpy()],
            class_ids=found.classes.numpy(),
            scores=found.scores.numpy(),
            boxes=found.boxes.numpy(),
            indices=np.flatnonzero(~proposals.skipped)[found.rows.numpy()],
            deltas=(
                encode(usable[found.rows], found.boxes)
                if refined
                else deltas[found.rows, found.classes]
            ).numpy(),
        )
        regions = Regions(
            *(_with_skipped(part, proposals) for part in (logits, scores, deltas, moved))
        )
        return Result(self.width, self.height, self._classes, proposals, regions, detections)

    @torch.inference_mode()
    def features(
        self, boxes: Any = None, box_format: str | None = None, layer: str = "fc7"
    ) -> Features:
        if layer not in FEATURE_LAYERS:
            raise UsageError(f"unknown layer {layer!r}; choose from {', '.join(FEATURE_LAYERS)}")
        proposals = self.propose(boxes, box_format)
        usable = torch.from_numpy(proposals.boxes[~proposals.skipped])
        if len(usable) * self.encoded.features(usable[:1], layer).nbytes > MAX_FEATURE_BYTES:
            raise InputError(
                f"{len(usable):,} boxes would give over {MAX_FEATURE_BYTES >> 30} GB of {layer} "
                "features"
            )
        values = _with_skipped(self.encoded.features(usable, layer), proposals)
        return Features(proposals.boxes.astype(np.float32), values, proposals.skipped)

    def _rescore(self, boxes: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        logits, deltas = self.encoded.score(boxes)
        rows = torch.arange(len(boxes))
        return logits.softmax(1)[rows, classes], self.encoded.decode(boxes, deltas[rows, classes])


def _with_skipped(values: Tensor, proposals: Proposals) -> Array:
    if not proposals.skipped.any():
        return values.numpy()
    every_row = np.zeros((len(proposals.boxes), *values.shape[1:]), values.numpy().dtype)
    every_row[~proposals.skipped] = values.numpy()
    return every_row
