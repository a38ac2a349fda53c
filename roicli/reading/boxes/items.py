"""From objects with named fields to rows. Most formats put their shapes as such objects."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.fields import (
    BOX_FIELDS,
    EXTRA_FIELDS,
    FLAGS,
    FRAME_FIELDS,
    IMAGE_FIELDS,
    ROTATION_FIELDS,
    SIZE_FIELDS,
    Item,
    Layout,
    find_layout,
    first_present,
    first_spellings,
    plain_keys,
    plain_value,
    stated_size,
)
from roicli.reading.boxes.rows import (
    CONVENTIONS,
    BoxFile,
    BoxRows,
    Floats,
    are_shares,
    by_frame,
    row_name,
)
from roicli.reading.boxes.shapes import GARBLED, explain
from roicli.reading.boxes.text import as_number
from roicli.reading.names import is_image_name, is_video_name

Shape = TypeVar("Shape")
Lines = list[int] | None

BOX_MODES = {0: "xyxy", 1: "xywh"}  # detectron2's bbox_mode
# With what Open Images, R and Python write for "not known".
_FALSE = re.compile(r"false|no?|f|[0.,]*|-1(\.0)?|n/?a|nan|none|null", re.IGNORECASE)


def plain_objects(entries: Sequence[Any], origin: str) -> list[dict[str, Any]]:
    for row, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise InputError(f"{origin}: row {row} is not an object like the first one")
    return [plain_keys(entry) for entry in entries]


def as_items(record: Item) -> list[Item]:
    """One box, or as many as its fields hold if they are whole columns."""
    columns = {name: plain_value(value) for name, value in record.items()}
    layout = find_layout(columns)
    first = columns[layout.fields[0]] if layout else first_present(columns, BOX_FIELDS)
    if not isinstance(first, list) or (first and not layout and not isinstance(first[0], list)):
        return [columns]
    split = {
        name
        for name, value in columns.items()
        if isinstance(value, list) and len(value) == len(first)
    }
    return [
        {name: value[row] if name in split else value for name, value in columns.items()}
        for row in range(len(first))
    ]


def named_file(
    items: Sequence[Item], origin: str, box_format: str | None, lines: Lines = None
) -> BoxFile:
    """Groups rows by their image, if they name one."""
    # A column of any name that holds images' names will do.
    others = [
        name
        for item in items[:1]
        for name, value in item.items()
        if isinstance(value, str) and (is_image_name(value) or is_video_name(value))
    ]
    present = set().union(*items)
    others.sort(key=lambda name: is_video_name(items[0][name]))
    images = _column(items, present, (*IMAGE_FIELDS, *others)) or []
    if not any(image is not None for image in images):
        return BoxFile(named_rows(items, origin, box_format, lines))
    if None in images:
        row = images.index(None)
        raise InputError(
            f"{origin}: {f'line {lines[row]}' if lines else f'row {row}'} names no image"
        )
    groups = _grouped(map(first_spellings(), map(str, images)), items, lines)
    by_image = {image: named_rows(own, origin, box_format, at) for image, own, at in groups}
    has_ids = "imageid" in items[0]
    is_coco = has_ids and ("bbox" in items[0] or "categoryid" in items[0])
    return BoxFile(by_image=by_image, sparse=is_coco, has_ids=has_ids)


def shape_rows(
    shapes: Iterable[Shape],
    as_item: Callable[[Shape], Item],
    origin: str,
    box_format: str | None = "xyxy",
    lines: Lines = None,
) -> BoxRows:
    """A row for each of a tool's shapes. One that `as_item` cannot read is refused by its row."""
    items: list[Item] = []
    try:
        for shape in shapes:
            items.append(as_item(shape))
    except GARBLED as error:
        return BoxRows(origin, problem=f"{row_name(len(items), lines)} {explain(error)}")
    return named_rows(items, origin, box_format, lines)


def named_rows(
    items: Sequence[Item], origin: str, box_format: str | None, lines: Lines = None
) -> BoxRows:
    """One image's rows, or one video's if they number their frames."""
    present = set().union(*items)
    numbers = _column(items, present, FRAME_FIELDS) or []
    if all(number is None or is_image_name(str(number)) for number in numbers):
        return _still_rows(items, present, origin, box_format, lines)
    for row, number in enumerate(numbers):
        if frame_number(number) is None:
            problem = f"{row_name(row, lines)} has the frame {number!r:.40}; expected 0, 1, 2, ..."
            return failure(items[row], origin) or BoxRows(origin, problem=problem)
    groups = _grouped(map(frame_number, numbers), items, lines)
    return by_frame(
        origin, {n: _still_rows(own, present, origin, box_format, at) for n, own, at in groups}
    )


def frame_number(value: Any) -> int | None:
    number = as_number(str(value))
    return int(number) if number is not None and number >= 0 and number.is_integer() else None


def failure(item: Item, origin: str) -> BoxRows | None:
    """Rows that only say why, for an error record. A number called `error` is a measurement."""
    if isinstance(error := item.get("error"), str | dict | bool) and error:
        return BoxRows(origin, problem=f"an earlier step failed: {error}", failed=True)
    return None


def _still_rows(
    items: Sequence[Item], present: set[str], origin: str, box_format: str | None, lines: Lines
) -> BoxRows:
    if not items:
        return BoxRows(origin)
    if failed := failure(items[0], origin):
        return failed
    if isinstance(first_present(items[0], BOX_FIELDS), dict):
        items = [_flattened(item) for item in items]
        present = set().union(*items)
    layout = find_layout(items[0])
    boxes: list[Any] = (
        [[item.get(name) for name in layout.fields] for item in items]
        if layout
        else [first_present(item, BOX_FIELDS) for item in items]
    )
    if len(boxes) == 1 and layout and all(number is None for number in boxes[0]):
        return BoxRows(origin)  # how a table lists an image that has no boxes
    try:
        values = _values(boxes, lines)
        _refuse_rotation(_column(items, present, ROTATION_FIELDS) or [], lines)
        own_format = _own_format(items, layout, box_format)
    except InputError as error:
        return BoxRows(origin, problem=str(error))
    # Names settle the layout, but not whether the numbers are pixels.
    certain = bool(box_format or (own_format and not are_shares(values)))
    rows = BoxRows(origin, values, box_format or own_format or "xyxy", certain, lines=lines)
    return replace(rows, stated_size=_image_size(items, layout, rows)).with_extras(
        _extras(items, present)
    )


def _column(items: Sequence[Item], present: set[str], names: Iterable[str]) -> list[Any] | None:
    """Each item's value under the first of `names` that it has."""
    found = [name for name in names if name in present]
    return [first_present(item, found) for item in items] if found else None


def _grouped(
    keys: Iterable[Any], items: Sequence[Item], lines: Lines
) -> Iterable[tuple[Any, list[Item], Lines]]:
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    for key, rows in groups.items():
        yield key, [items[row] for row in rows], lines and [lines[row] for row in rows]


def _flattened(item: Item) -> Item:
    box = first_present(item, BOX_FIELDS)
    return {**item, **plain_keys(box)} if isinstance(box, dict) else item


def _values(boxes: list[Any], lines: Lines) -> Floats:
    for row, box in enumerate(boxes):
        if not _is_box(box):
            boxes[row] = box = plain_value(box)
            if isinstance(box, list | tuple):
                boxes[row] = box = [plain_value(number) for number in box]
            if not _is_box(box):
                raise InputError(f"{row_name(row, lines)} is not four finite numbers: {box!r:.60}")
    return np.array(boxes, dtype=np.float64)


def _is_box(box: Any) -> bool:
    return (
        isinstance(box, list | tuple)
        and len(box) == 4
        and {int, float}.issuperset(map(type, box))
        and not max(map(abs, box)) > 1e300
    )


def _refuse_rotation(angles: list[Any], lines: Lines) -> None:
    """Tools differ in its unit, its direction and the point that the box turns about."""
    for row, angle in enumerate(angles):
        text = str(plain_value(angle))
        # A word such as "front" is the camera's angle.
        if re.search(r"\d", text) and as_number(text) != 0:
            raise InputError(
                f"{row_name(row, lines)} is rotated by {angle!s:.20}; give the upright box around "
                "it, or rename the field if it means something else"
            )


def _own_format(items: Sequence[Item], layout: Layout | None, asked: str | None) -> str | None:
    """The format that the fields themselves state, which must not contradict the one asked for."""
    first = items[0]
    if layout is None:
        if "bboxmode" in first:
            modes = {BOX_MODES.get(item.get("bboxmode", -1)) for item in items}
            if len(modes) > 1 or None in modes:
                raise InputError("its bbox_mode must be 0 (xyxy) or 1 (xywh) in every row")
            return modes.pop()
        is_coco = "bbox" in first and ("imageid" in first or "categoryid" in first)
        return "xywh" if is_coco else None
    own, fields = layout
    if fields[0].replace("1", "3").replace("0", "3") in set(first) - set(fields):
        raise InputError("its fields are a polygon's corners, not a box's")
    if "originalwidth" in first and fields[0] == "x" and not asked:
        raise InputError(
            "beside original_width, x and y may be Label Studio's percentages; give its JSON "
            "export, or pass `box_format='xywh'` if they are pixels"
        )
    # Plain x and y may be a corner or the centre; other names leave no doubt.
    is_plain = own == "xywh" and fields[0].removesuffix("px").endswith("x")
    if asked and CONVENTIONS[asked].layout not in (("xywh", "cxcywh") if is_plain else (own,)):
        raise InputError(f"its fields are {', '.join(fields)}, which is not `box_format={asked!r}`")
    return own


def _image_size(
    items: Sequence[Item], layout: Layout | None, rows: BoxRows
) -> tuple[float, float] | None:
    """Plain `width` and `height` are the image's only beside corners that they do not measure."""
    if size := stated_size(items[0], SIZE_FIELDS[:-1]):
        return size
    if not layout or layout.box_format != "xyxy" or not (size := stated_size(items[0])):
        return None
    is_constant = all(stated_size(item) == size for item in items)
    sides = rows.values[:, 2:] - rows.values[:, :2]
    is_own = (np.abs(sides - size) <= 1.01).all() or CONVENTIONS[rows.box_format].normalised
    return size if is_constant and not is_own else None


def _extras(items: Sequence[Item], present: set[str]) -> dict[str, list[Any] | None]:
    if is_image_name(str(items[0].get("name"))):
        present = present - {"name"}
    columns = {name: _column(items, present, fields) for name, fields in EXTRA_FIELDS.items()}
    for flag in FLAGS:
        if values := columns[flag]:
            columns[flag] = [_is_set(value) or None for value in values]
    return columns


def _is_set(flag: Any) -> bool:
    value = plain_value(flag)
    return bool(value) and not _FALSE.fullmatch(str(value))
