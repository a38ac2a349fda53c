"""Pickled proposals: detectron2's lists of ids and arrays, and mmdetection's list of arrays."""

from typing import Any

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.fields import first_present, plain_keys
from roicli.reading.boxes.formats.records import COLUMNS
from roicli.reading.boxes.items import BOX_MODES
from roicli.reading.boxes.matrices import bare_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile, by_name


def claims(file: Content) -> bool:
    is_mapping = isinstance(file.data, dict)
    return _are_arrays((file.first or {}).get("boxes") if is_mapping else file.data)


def read(file: Content) -> BoxFile:
    origin = file.origin
    if not isinstance(file.data, dict):
        return BoxFile(in_order=[bare_rows(own, origin, file.box_format) for own in file.data])
    record = plain_keys(file.data)
    ids, boxes = first_present(record, ("ids", "indexes")), record["boxes"]
    scores = first_present(record, COLUMNS["score"])
    scores = [None] * len(boxes) if scores is None else scores
    box_format = BOX_MODES.get(record.get("bboxmode", 0))
    if ids is None or not len(ids) == len(boxes) == len(scores) or not box_format:
        raise InputError(
            f"{origin}: expected equally long ids, boxes and scores, in absolute pixels"
        )
    entries = (
        (str(key), bare_rows(own, origin, box_format, score=score))
        for key, own, score in zip(ids, boxes, scores, strict=True)
    )
    return BoxFile(by_image=by_name(entries))


def _are_arrays(value: Any) -> bool:
    """A matrix for each image, of which an empty one may have any shape."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(own, np.ndarray) and (own.ndim == 2 or not own.size) for own in value)
    )
