"""Rows whose fields have names: a table with a header, or a list of JSON objects."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.bare import with_extras
from roicli.reading.boxes.rows import CONVENTIONS, BoxFile, BoxRows

# Corners come first: beside them, `width` and `height` are the image's.
_LAYOUTS = (
    ("xyxy", "x0 y0 x1 y1"),
    ("xyxy", "x1 y1 x2 y2"),
    ("xyxy", "xmin ymin xmax ymax"),
    ("xyxy", "minx miny maxx maxy"),
    ("xyxy", "left top right bottom"),
    ("xyxy", "xtl ytl xbr ybr"),
    *(
        (layout, f"{start} {size}")
        for size in ("w h", "width height")
        for layout, start in (
            ("cxcywh", "cx cy"),
            ("cxcywh", "xc yc"),
            ("cxcywh", "xcenter ycenter"),
            ("cxcywh", "centerx centery"),
            ("xywh", "x y"),
            ("xywh", "x1 y1"),
            ("xywh", "xmin ymin"),
            ("xywh", "left top"),
        )
    ),
    ("xywh", "bboxx bboxy bboxwidth bboxheight"),
)
IMAGE_FIELDS = (
    "image",
    "filename",
    "file",
    "path",
    "imagepath",
    "filepath",
    "imagename",
    "img",
    "imageid",
)
_EXTRA_FIELDS = {
    "id": ("id", "boxid", "objectid", "trackid"),
    "label": ("label", "labelname", "classname", "categoryname", "name",
              "class", "category", "cls", "classid", "categoryid"),
    "score": ("score", "confidence", "conf", "objectness", "prob", "probability"),
    "difficult": ("difficult",),
    "crowd": ("iscrowd",),
}  # fmt: skip
_BOX_FIELDS = ("box", "bbox")

Item = Mapping[str, Any]


@functools.lru_cache(1024)
def plain_name(name: object) -> str:
    """`X_min`, `x-min` and `# xmin` are one name."""
    return re.sub(r"[^a-z0-9]", "", str(name).lower()).replace("centre", "center")


def plain_keys(item: Mapping[Any, Any]) -> dict[str, Any]:
    return {plain_name(key): value for key, value in item.items()}


def first_present(item: Item, names: Iterable[str]) -> Any:
    return next((item[name] for name in names if item.get(name) is not None), None)


def find_layout(names: Collection[str]) -> tuple[str, list[str]] | None:
    """The layout that these field names spell, and its four fields."""
    layouts = ((layout, fields.split()) for layout, fields in _LAYOUTS)
    return next((found for found in layouts if all(name in names for name in found[1])), None)


def has_box(item: Item) -> bool:
    return any(name in item for name in _BOX_FIELDS) or find_layout(item) is not None


def named_file(
    items: Sequence[Item], origin: str, box_format: str | None, lines: list[int] | None = None
) -> BoxFile:
    """Groups rows by their image, if they name one."""
    groups: dict[str | None, list[int]] = defaultdict(list)
    for row, item in enumerate(items):
        image = first_present(item, IMAGE_FIELDS)
        groups[None if image is None else str(image)].append(row)
    if not set(groups) - {None}:
        return BoxFile(named_rows(items, origin, box_format, lines))
    if None in groups:
        row = groups[None][0]
        raise InputError(
            f"{origin}: {f'line {lines[row]}' if lines else f'row {row}'} names no image"
        )
    by_image = {
        str(image): named_rows(
            [items[row] for row in rows], origin, box_format, lines and [lines[row] for row in rows]
        )
        for image, rows in groups.items()
    }
    return BoxFile(by_image=by_image, sparse="imageid" in items[0] and "bbox" in items[0])


def named_rows(
    items: Sequence[Item], origin: str, box_format: str | None, lines: list[int] | None = None
) -> BoxRows:
    if not items:
        return BoxRows(origin)
    if any(item.get("frame") is not None for item in items):
        return BoxRows(origin, problem="boxes for video frames are read from standard input only")
    if error := items[0].get("error"):
        return BoxRows(origin, problem=f"an earlier step failed: {error}")
    items = [_flattened(item) for item in items]
    first = items[0]
    found = find_layout(first)
    if found:
        layout, fields = found
        boxes = [[item.get(name) for name in fields] for item in items]
        if boxes == [[None] * 4]:  # how a table lists an image that has no boxes
            return BoxRows(origin)
        agrees = box_format is not None and CONVENTIONS[box_format].layout == layout
        # Names settle the layout; only whether the numbers are pixels is left open.
        chosen = box_format if box_format and agrees else layout
    else:
        boxes = [first_present(item, _BOX_FIELDS) for item in items]
        is_coco = "bbox" in first and ("imageid" in first or "categoryid" in first)
        chosen = "xywh" if is_coco else box_format or "xyxy"
        agrees = is_coco or box_format is not None
    rows = BoxRows(origin, lines=lines)
    for row, box in enumerate(boxes):
        if (
            not isinstance(box, list | tuple)
            or len(box) != 4
            or not all(type(x) in (int, float) and not abs(x) > 1e300 for x in box)
        ):
            problem = (
                f"{rows.place(row).removeprefix(f'{origin}: ')} is not four finite numbers: "
                f"{box!r:.60}"
            )
            return BoxRows(origin, problem=problem)
    values = np.array(boxes, dtype=np.float64)
    certain = agrees or (found is not None and bool(values.max() > 1.05))
    size = stated_size(first) if chosen == "xyxy" and found else None
    rows = BoxRows(origin, values, chosen, certain, lines=lines, stated_size=size)
    return with_extras(rows, [_extras(item) for item in items])


def stated_size(item: Item) -> tuple[float, float] | None:
    width, height = item.get("width"), item.get("height")
    return (
        (width, height)
        if isinstance(width, int | float) and isinstance(height, int | float)
        else None
    )


def _flattened(item: Item) -> Item:
    box = first_present(item, _BOX_FIELDS)
    return {**item, **plain_keys(box)} if isinstance(box, dict) else item


def _extras(item: Item) -> dict[str, Any]:
    found = {name: first_present(item, fields) for name, fields in _EXTRA_FIELDS.items()}
    return {name: value for name, value in found.items() if value is not None}
