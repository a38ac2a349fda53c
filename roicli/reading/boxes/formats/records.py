"""Records that each list one image's boxes, such as roicli's own, and mappings from names."""

from typing import Any

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.fields import (
    EXTRA_FIELDS,
    FLAGS,
    FRAME_FIELDS,
    IMAGE_FIELDS,
    LIST_FIELDS,
    ROTATION_FIELDS,
    Item,
    first_present,
    has_box,
    plain_keys,
    plain_value,
    stated_size,
)
from roicli.reading.boxes.items import (
    BOX_MODES,
    as_items,
    failure,
    frame_number,
    named_rows,
    plain_objects,
)
from roicli.reading.boxes.matrices import bare_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import CONVENTIONS, BoxFile, BoxRows, by_frame, by_name

_OTHER_LISTS = ("annotations", "predictions", "shapes")
_FORMAT_FIELDS = ("boxformat", "bboxformat", "format")
_FORMAT_NAMES = {name: name for name in CONVENTIONS if "x" in name} | {
    "coco": "xywh",
    "yolo": "yolo",
}
COLUMNS = {"id": ("ids",), "label": ("labels", "classes"), "score": ("scores", "objectnesslogits")}


def claims(file: Content) -> bool:
    return file.first is not None and not has_box(file.first)


def read(file: Content) -> BoxFile:
    data, origin, box_format = file.data, file.origin, file.box_format
    if not isinstance(data, dict):
        return _listed(plain_objects(data, origin), origin, box_format)
    record = file.first or {}
    if isinstance(first_present(record, IMAGE_FIELDS), str | int):
        return _listed([record], origin, box_format)
    if rows := record_rows(record, origin, box_format):
        return BoxFile(_in_its_frame(rows, record))
    if not all(isinstance(value, list | dict | np.ndarray) for value in data.values()):
        raise InputError(f'{origin}: expected "boxes", or images\' names with their boxes')
    entries = ((str(image), _entry(value, origin, box_format)) for image, value in data.items())
    return BoxFile(by_image=by_name(entries))


def record_rows(record: Item, origin: str, box_format: str | None) -> BoxRows | None:
    """The boxes of one image's record, whose keys are plain; None if it lists none."""
    if failed := failure(record, origin):
        return failed
    if "detections" in record and isinstance(record.get("proposals"), str):  # roicli's own record
        record = {**record, "proposals": None}
    box_format = box_format or _stated_format(record)
    boxes = first_present(record, LIST_FIELDS)
    if boxes is None and has_box(record):
        return named_rows(as_items(record), origin, box_format)
    if boxes is None:
        boxes = first_present(record, _OTHER_LISTS)
        if not isinstance(boxes, list):
            return None
        if not box_format and any(isinstance(box, dict) and "x" in box for box in boxes):
            problem = (
                "its x and y may be a corner or the centre; pass `box_format='xywh'` or cxcywh"
            )
            return BoxRows(origin, problem=problem)
    angles = plain_value(first_present(record, [f"{name}s" for name in ROTATION_FIELDS]))
    if isinstance(angles, list) and any(angles):
        return BoxRows(origin, problem="its boxes are rotated; give the upright boxes around them")
    if isinstance(boxes, list) and (not boxes or isinstance(boxes[0], dict)):
        rows = named_rows(plain_objects(boxes, origin), origin, box_format)
    else:
        columns = {name: first_present(record, fields) for name, fields in COLUMNS.items()}
        flags = {flag: plain_value(first_present(record, EXTRA_FIELDS[flag])) for flag in FLAGS}
        columns |= {flag: own for flag, own in flags.items() if isinstance(own, list)}
        rows = bare_rows(boxes, origin, box_format, **columns)
    return rows.sized(stated_size(record))


def any_rows(value: Any, origin: str, box_format: str | None) -> BoxRows:
    """One image's boxes, in any shape that a collection or a Python caller may give them."""
    if isinstance(value, list) and value and isinstance(value[0], list):
        return bare_rows(value, origin, box_format)
    record = plain_keys(value) if isinstance(value, dict) else {"boxes": value}
    return record_rows(record, origin, box_format) or BoxRows(
        origin, problem='an entry has no "boxes"'
    )


def _stated_format(record: Item) -> str | None:
    if isinstance(mode := record.get("bboxmode"), int):
        return BOX_MODES.get(mode)
    return _FORMAT_NAMES.get(str(first_present(record, _FORMAT_FIELDS)).lower())


def _listed(records: list[dict[str, Any]], origin: str, box_format: str | None) -> BoxFile:
    """Records name their images, or only number the frames of one video."""
    unnamed = ""
    entries = []
    for row, record in enumerate(records):
        image = first_present(record, IMAGE_FIELDS)
        rows = _in_its_frame(_entry(record, origin, box_format), record)
        if image is None and not rows.frames:
            raise InputError(
                f'{origin}: entry {row} has neither a "box" nor an "image" with "boxes"'
            )
        entries.append((unnamed if image is None else str(image), rows))
    by_image = by_name(entries)
    if unnamed in by_image and len(by_image) > 1:
        raise InputError(f"{origin}: some of its entries name their image and some do not")
    return BoxFile(by_image[unnamed]) if unnamed in by_image else BoxFile(by_image=by_image)


def _in_its_frame(rows: BoxRows, record: Item) -> BoxRows:
    number = frame_number(first_present(record, FRAME_FIELDS))
    return rows if number is None else by_frame(rows.origin, {number: rows})


def _entry(value: Any, origin: str, box_format: str | None) -> BoxRows:
    """A fault in one entry of a collection fails only that image."""
    try:
        return any_rows(value, origin, box_format)
    except InputError as error:
        return BoxRows(origin, problem=str(error).removeprefix(f"{origin}: "))
