"""The images under review, each in a fold, and the classes that have boxes enough to be judged."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from roicli.ops.boxes import iou, share_inside
from roicli.reading.examples import Dataset, Example
from roicli.reviewing.evidence import Evidence
from roicli.reviewing.findings import Finding, Kind, as_box, labels_checksum

FOLDS = 10
LEAST_BOXES, LEAST_FOLDS = 5, 3  # of a class, for it to be judged
BACKGROUND_IOU = 0.3  # a box that overlaps every label by less shows none of them


@dataclass(frozen=True)
class ReviewedImage:
    """`classes` are the dataset's names, which `labels` count from 1."""

    example: Example
    evidence: Evidence
    fold: int
    classes: tuple[str, ...]

    @property
    def boxes(self) -> Tensor:
        return self.evidence.regions.boxes[: self.evidence.labelled]

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.example.labels)

    @property
    def plain(self) -> Tensor:
        """True for the boxes that are neither difficult nor crowds."""
        return torch.from_numpy(~self.example.difficult)

    def clear_of_labels(self, boxes: Tensor, overlap: float) -> Tensor:
        """True for a box that lies in no crowd, and whose IoU with every label is below this."""
        crowds = self.boxes[torch.from_numpy(self.example.crowd)]
        in_crowd = (share_inside(boxes, crowds) > 0.5).any(1)
        return (iou(boxes, self.boxes) < overlap).all(1) & ~in_crowd

    def name(self, label: Tensor) -> str:
        return self.classes[int(label) - 1]

    def id(self, row: int) -> int | str:
        assert self.example.origin
        return self.example.origin.ids[row]

    def finding(self, kind: Kind, chance: Tensor, row: int | None, **more: Any) -> Finding:
        """About the box in `row`, or one that is not there."""
        if row is not None:
            box, label = as_box(self.example.boxes[row]), self.name(self.labels[row])
            more |= {"id": self.id(row), "box": box, "label": label}
        return Finding(
            str(self.example.path), kind, round(float(chance), 4), checksum=self._checksum, **more
        )

    @cached_property
    def _checksum(self) -> str:
        return labels_checksum(self.example, self.classes)


def in_folds(dataset: Dataset, evidence: Sequence[Evidence | None]) -> list[ReviewedImage]:
    """The images that were read. Those of a rare class are dealt out to different folds."""
    seen = [(one, own) for one, own in zip(dataset.examples, evidence, strict=True) if own]
    counts = Counter(label for example, _ in seen for label in example.labels.tolist())
    rarest = [min(((counts[k], k) for k in one.labels.tolist()), default=(0, 0)) for one, _ in seen]
    dealt = sorted(range(len(seen)), key=rarest.__getitem__)
    folds = {row: turn % FOLDS for turn, row in enumerate(dealt)}
    return [ReviewedImage(*own, folds[row], dataset.classes) for row, own in enumerate(seen)]


def known_classes(images: list[ReviewedImage], count: int) -> Tensor:
    """(1+count,), true for each class that can be judged. Class 0, the background, is not one."""
    boxes = torch.zeros(FOLDS, 1 + count)
    for image in images:
        boxes[image.fold] += torch.bincount(image.labels[image.plain], minlength=1 + count)
    return (boxes.sum(0) >= LEAST_BOXES) & ((boxes > 0).sum(0) >= LEAST_FOLDS)
