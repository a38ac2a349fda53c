"""The answer of `score`: one class for each given box, beside the label that it came with."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image

from roicli.reading.images import ImageSource
from roicli.results.class_names import class_numbers
from roicli.results.drawing import draw_boxes
from roicli.results.types import Array, Detections, Proposals, Regions, Result

TOP = 5  # classes listed for each box
_AGREES, _DIFFERS, _UNJUDGED = (110, 230, 130), (255, 95, 85), (215, 215, 215)


@dataclass(frozen=True)
class Scored(Result):
    """A result whose `detections` are the given boxes, unmoved and in order.

    A skipped box has the label "", the class 0 and the score 0.
    """

    @classmethod
    def of(
        cls,
        photo_hw: tuple[int, int],
        classes: tuple[str, ...],
        proposals: Proposals,
        regions: Regions,
        image: ImageSource | None,
    ) -> Self:
        """Gives each region its best class other than the background."""
        rows = np.arange(len(proposals.boxes))
        class_ids = np.where(proposals.skipped, 0, regions.logits[:, 1:].argmax(1) + 1)
        detections = Detections(
            labels=np.array(("", *classes[1:]))[class_ids],
            class_ids=class_ids,
            scores=regions.scores[rows, class_ids],
            boxes=proposals.given,
            indices=rows,
            deltas=np.zeros((len(rows), 4), np.float32),
        )
        return cls(photo_hw[1], photo_hw[0], classes, proposals, regions, detections, image)

    @cached_property
    def source_labels(self) -> list[Any]:
        """Each box's own label, or None."""
        extras = self.proposals.extras or [{}] * len(self.detections)
        return [None if extra.get("label") == "" else extra.get("label") for extra in extras]

    @cached_property
    def source_class_ids(self) -> Array:
        """The class that each box's own label names, or 0 if the model knows none such."""
        return np.array(class_numbers(self.source_labels, self.classes), np.int64)

    @cached_property
    def source_label_scores(self) -> Array:
        """The score of each box's own label, or NaN where there is none to give."""
        own = self.source_class_ids
        scores = self.regions.scores[np.arange(len(own)), own]
        return np.where((own > 0) & ~self.proposals.skipped, scores, np.nan)

    def top(self, count: int = TOP) -> list[dict[str, float]]:
        """For each box, its best `count` classes with their scores, the best first."""
        best = np.argsort(-self.regions.logits[:, 1:], kind="stable")[:, :count] + 1
        scores = np.take_along_axis(self.regions.scores, best, 1)
        return [
            {} if skipped else {self.classes[k]: s for k, s in zip(ids, own, strict=True)}
            for ids, own, skipped in zip(
                best.tolist(), scores.tolist(), self.proposals.skipped, strict=True
            )
        ]

    def drawn_on(self, photo: Image.Image) -> Image.Image:
        """Green where the labels agree, red where they differ, and grey where nobody can say."""
        found, own = self.detections, self.source_class_ids
        differs = (own > 0) & (own != found.class_ids)
        marked = []
        for row in np.lexsort((-found.scores, ~differs)).tolist():
            if self.proposals.skipped[row]:
                continue
            text, colour = f"{found.labels[row]} {found.scores[row]:.2f}", _UNJUDGED
            if own[row]:
                sign, colour = ("→", _DIFFERS) if differs[row] else ("=", _AGREES)
                text = f"{self.source_labels[row]} {sign} {text}"
            elif self.source_labels[row] is not None:
                text = f"{self.source_labels[row]} ? {text}"
            marked.append((self.proposals.boxes[row].tolist(), text, colour))
        return draw_boxes(photo, marked)
