"""Boxes of objects that a dataset's labels leave out, such as another detector found."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from roicli.errors import InputError, UsageError, naming
from roicli.ops.boxes import clip, iou, nms, sizes
from roicli.reading.boxes import BoxRows
from roicli.reading.datasets.load import rows_by_example
from roicli.reading.examples import Dataset, Example
from roicli.results.class_names import match_classes

UNSURE = -1  # the label of a box that is said to have one of the classes, but was not labelled
_LEAST_SCORE, _LEAST_UNSURE_SCORE = 0.4, 0.8
_SAME_OBJECT_IOU, _LEAST_SIDE = 0.5, 4


def with_other_objects(dataset: Dataset, path: Path) -> Dataset:
    """The dataset with those of the file's boxes that it lacks, labelled 0 or `UNSURE`."""
    entries = rows_by_example(dataset, path, None, "proposals")
    if all(isinstance(rows, InputError) for rows in entries):
        raise UsageError(f"{path} has boxes for none of these images, such as {dataset.photos[0]}")
    found = [BoxRows(str(path)) if isinstance(rows, InputError) else rows for rows in entries]
    names = {str(extra.get("label")) for rows in found for extra in rows.extras or ()}
    spelled = match_classes(names, dataset.classes, {})[0]
    known = {name for name in names if spelled[name] in dataset.classes}
    return replace(
        dataset,
        examples=[
            _extended(example, rows, known)
            for example, rows in zip(dataset.examples, found, strict=True)
        ],
    )


def _extended(example: Example, rows: BoxRows, known: set[str]) -> Example:
    with naming(example.path, UsageError):
        boxes = torch.from_numpy(rows.in_pixels(example.width, example.height))
    boxes, extras = clip(boxes, (example.height, example.width)), rows.extras or [{}] * len(boxes)
    scores = boxes.new_tensor([extra.get("score", 1) for extra in extras])
    unsure = torch.tensor([str(extra.get("label")) in known for extra in extras], dtype=torch.bool)
    is_new = (
        (scores >= torch.where(unsure, _LEAST_UNSURE_SCORE, _LEAST_SCORE))
        & (iou(boxes, torch.from_numpy(example.boxes)) < _SAME_OBJECT_IOU).all(1)
        & (sizes(boxes) > _LEAST_SIDE).all(1)
    )
    kept = is_new.nonzero()[:, 0][nms(boxes[is_new], scores[is_new], _SAME_OBJECT_IOU)]
    neither = np.zeros(len(kept), bool)
    return replace(
        example,
        boxes=np.concatenate([example.boxes, boxes[kept].numpy()]),
        labels=np.concatenate([example.labels, unsure[kept].numpy() * UNSURE]),
        difficult=np.concatenate([example.difficult, neither]),
        crowd=np.concatenate([example.crowd, neither]),
    )
