"""A labelled dataset, whatever format it came in."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from roicli.reading.boxes.yolo_project import YoloProject


@dataclass(frozen=True)
class Origin:
    """Where an image's labels are written. `file` is None if it has no label file.

    For each box, `rows` has its place among the image's boxes in that file, and `ids` has what
    people know it by: COCO's annotation id, or else that row.
    """

    file: Path | None
    box_format: str
    rows: list[int]
    ids: list[int | str]
    coco_image_id: int | str | None


@dataclass(frozen=True)
class Example:
    """`labels` count from 1. `crowd` boxes hold many objects, or are to be ignored.

    They are also `difficult`.
    """

    path: Path
    width: int
    height: int
    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    difficult: NDArray[np.bool_]
    crowd: NDArray[np.bool_]
    image_id: int | str | None = None
    proposals: NDArray[np.float64] | None = None
    origin: Origin | None = None


@dataclass(frozen=True)
class Dataset:
    """`classes` leaves out the background. `category_ids` are COCO's numbers for them, if any.

    Without those, the dataset's own files count its classes from `first_number`. A YOLO
    dataset's `project` tells how to read detections that are written as its labels are.
    """

    classes: tuple[str, ...]
    examples: list[Example]
    category_ids: tuple[int, ...] = ()
    label_files: frozenset[Path] = frozenset()
    first_number: int = 1
    project: YoloProject | None = None

    @property
    def photos(self) -> list[Path]:
        return [example.path for example in self.examples]

    @property
    def with_objects(self) -> list[Example]:
        return [example for example in self.examples if not example.crowd.all()]
