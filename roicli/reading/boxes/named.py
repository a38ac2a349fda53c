"""Rows whose fields have names: a table with a header, or a list of JSON objects."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.bare import with_extras
from roicli.reading.boxes.rows import CONVENTIONS, BoxFile, BoxRows, row_name
from roicli.reading.names import is_image_name, is_video_name, plain_path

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
)
_SPELLINGS = [
    (layout, [f"{prefix}{name}{unit}" for name in fields.split()])
    for prefix in ("", "bbox", "box", "bb", "boundingbox")
    for unit in ("", "px")
    for layout, fields in _LAYOUTS
]
_COORDINATES = {name for _, fields in _SPELLINGS for name in fields}
IMAGE_FIELDS = (
    "image", "filename", "file", "path", "imagepath", "filepath", "imagename", "img", "imageid",
)  # fmt: skip
SCORE_FIELDS = ("score", "confidence", "conf", "objectness", "prob", "probability")
_EXTRA_FIELDS = {
    "id": ("id", "boxid", "objectid", "trackid"),
    "label": ("label", "labelname", "classname", "categoryname", "name",
              "class", "category", "cls", "classid", "categoryid"),
    "score": SCORE_FIELDS,
    "difficult": ("difficult",),
    "crowd": ("iscrowd",),
}  # fmt: skip
_BOX_FIELDS = ("box", "bbox")
_FALSE = re.compile(r"false|no?|f|[0.,]*", re.IGNORECASE)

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
    if len(present := _COORDINATES.intersection(names)) < 4:
        return None
    return next((found for found in _SPELLINGS if present.issuperset(found[1])), None)


def has_box(item: Item) -> bool:
    return any(name in item for name in _BOX_FIELDS) or find_layout(item) is not None


def plain_value(value: Any) -> Any:
    """Arrays, tensors and NumPy's numbers as Python's own."""
    if isinstance(value, np.float32):  # widening would add digits that its owner never saw
        return float(str(value))
    return value.tolist() if hasattr(value, "tolist") else value


def as_items(record: Item) -> list[Item]:
    """One box, or as many as its fields hold if they are whole columns."""
    columns = {name: plain_value(value) for name, value in record.items()}
    layout = find_layout(columns)
    first = columns[layout[1][0]] if layout else first_present(columns, _BOX_FIELDS)
    if not isinstance(first, list) or (first and not layout and not isinstance(first[0], list)):
        return [record]
    split = {
        name
        for name, value in columns.items()
        if isinstance(value, list) and len(value) == len(first)
    }
    return [
        {name: record[name][row] if name in split else value for name, value in columns.items()}
        for row in range(len(first))
    ]


def named_file(
    items: Sequence[Item], origin: str, box_format: str | None, lines: list[int] | None = None
) -> BoxFile:
    """Groups rows by their image, if they name one."""
    groups: dict[str | None, list[int]] = defaultdict(list)
    # A column of any name that holds images' names will do.
    others = [
        name
        for item in items[:1]
        for name, value in item.items()
        if isinstance(value, str) and is_image_name(value)
    ]
    spelling = first_spellings()
    for row, item in enumerate(items):
        image = first_present(item, (*IMAGE_FIELDS, *others))
        groups[None if image is None else spelling(str(image))].append(row)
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
    has_ids = "imageid" in items[0]
    is_coco = has_ids and ("bbox" in items[0] or "categoryid" in items[0])
    return BoxFile(by_image=by_image, sparse=is_coco, has_ids=has_ids)


def first_spellings() -> Callable[[str], str]:
    """Gives `./a.jpg` as `a.jpg` once it has seen that, so that an image's rows stay together."""
    seen: dict[str, str] = {}
    return functools.cache(lambda name: seen.setdefault(plain_path(name), name))


def named_rows(
    items: Sequence[Item], origin: str, box_format: str | None, lines: list[int] | None = None
) -> BoxRows:
    if not items:
        return BoxRows(origin)
    if unusable := unusable_entry(items[0], origin):
        return unusable
    items = [_flattened(item) for item in items]
    layout, fields = find_layout(items[0]) or (None, [])
    boxes = [
        [plain_value(item.get(name)) for name in fields]
        if layout
        else plain_value(first_present(item, _BOX_FIELDS))
        for item in items
    ]
    if boxes == [[None] * 4]:  # how a table lists an image that has no boxes
        return BoxRows(origin)
    if layout and fields[0].replace("1", "3").replace("0", "3") in set(items[0]) - set(fields):
        return BoxRows(origin, problem="its fields are a polygon's corners, not a box's")
    if layout and box_format:
        # Plain x and y may be a corner or the centre; other names leave no doubt.
        is_plain = layout == "xywh" and fields[0].removesuffix("px").endswith("x")
        possible = ("xywh", "cxcywh") if is_plain else (layout,)
        if CONVENTIONS[box_format].layout not in possible:
            return BoxRows(
                origin,
                problem=(
                    f"its fields are {', '.join(fields)}, which is not --box-format {box_format}"
                ),
            )
    for row, box in enumerate(boxes):
        if not _is_box(box):
            place = row_name(row, lines)
            return BoxRows(origin, problem=f"{place} is not four finite numbers: {box!r:.60}")
    if "bbox" in items[0] and ("imageid" in items[0] or "categoryid" in items[0]):
        layout = layout or "xywh"
    values = np.array(boxes, dtype=np.float64)
    # Names settle the layout, but not whether the numbers are pixels.
    certain = bool(box_format or (layout and values.max() > 1.05))
    size = stated_size(items[0]) if layout == "xyxy" else None
    if size and np.allclose(size, values[0, 2:] - values[0, :2], atol=1.01):
        size = None  # the box's own size, not the image's
    rows = BoxRows(
        origin, values, box_format or layout or "xyxy", certain, lines=lines, stated_size=size
    )
    return with_extras(rows, [_extras(item) for item in items])


def has_failed(item: Item) -> bool:
    """A number called `error` is a measurement."""
    return isinstance(item.get("error"), str | dict | bool) and bool(item["error"])


def unusable_entry(item: Item, origin: str) -> BoxRows | None:
    """Rows that only say why, for an error record or a video's frame."""
    if has_failed(item):
        return BoxRows(origin, problem=f"an earlier step failed: {item['error']}", failed=True)
    if item.get("frame") is not None and is_video_name(str(first_present(item, IMAGE_FIELDS))):
        return BoxRows(origin, problem="boxes for video frames are read from standard input only")
    return None


def _is_box(box: Any) -> bool:
    if not isinstance(box, list | tuple) or len(box) != 4:
        return False
    return (
        all(isinstance(x, int | float | np.number) for x in box) and not max(map(abs, box)) > 1e300
    )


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
    if is_image_name(str(item.get("name"))):
        item = {**item, "name": None}
    found = {
        name: plain_value(first_present(item, fields)) for name, fields in _EXTRA_FIELDS.items()
    }
    for flag in ("difficult", "crowd"):
        if isinstance(found[flag], str):
            found[flag] = not _FALSE.fullmatch(found[flag])
    return {name: value for name, value in found.items() if value is not None}
