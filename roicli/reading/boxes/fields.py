"""The names that a box's fields go by, in a table's header or a JSON object."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from roicli.reading.names import plain_path

Item = Mapping[str, Any]  # an object whose keys are plain names


class Layout(NamedTuple):
    box_format: str
    fields: list[str]


# Corners come first: beside them, `width` and `height` are the image's.
_NAMES = (
    ("xyxy", "x0 y0 x1 y1"),
    ("xyxy", "x1 y1 x2 y2"),
    ("xyxy", "xmin ymin xmax ymax"),
    ("xyxy", "minx miny maxx maxy"),
    ("xyxy", "left top right bottom"),
    ("xyxy", "xtl ytl xbr ybr"),
    ("xywh", "bx by width height"),  # ImageJ's, beside which X and Y are the centroid
    *(
        (box_format, f"{start} {size}")
        for size in ("w h", "width height")
        for box_format, start in (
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
_LAYOUTS = [
    Layout(box_format, [f"{prefix}{name}{unit}" for name in names.split()])
    for prefix in ("", "bbox", "box", "bb", "boundingbox")
    for unit in ("", "px")
    for box_format, names in _NAMES
]
COORDINATES = frozenset(name for layout in _LAYOUTS for name in layout.fields)

BOX_FIELDS = ("box", "bbox")
LIST_FIELDS = ("boxes", "bboxes", "proposals", "rois", "detections", "objects", "arr0")
IMAGE_FIELDS = (
    "image", "filename", "file", "path", "imagepath", "filepath", "imagename", "img", "imageid",
    "video",
)  # fmt: skip
FRAME_FIELDS = ("frame", "frameid", "frameindex", "frameidx", "framenumber", "framenum", "frameno")
ROTATION_FIELDS = ("rotation", "angle", "theta")
SIZE_FIELDS = (
    ("imagewidth", "imageheight"), ("imgwidth", "imgheight"), ("imagew", "imageh"),
    ("imgw", "imgh"), ("width", "height"),
)  # fmt: skip
EXTRA_FIELDS = {
    "id": ("id", "boxid", "objectid", "trackid"),
    "label": ("label", "labelname", "classname", "categoryname", "name",
              "class", "category", "cls", "classid", "categoryid"),
    "score": ("score", "confidence", "conf", "objectness", "prob", "probability"),
    "difficult": ("difficult",),
    "crowd": ("iscrowd", "isgroupof"),
    "ignore": ("ignore", "ignored", "ignoreflag"),
}  # fmt: skip
FLAGS = ("difficult", "crowd", "ignore")


@functools.lru_cache(1024)
def plain_name(name: object) -> str:
    """`X_min`, `x-min` and `# xmin` are one name."""
    return re.sub(r"[^a-z0-9]", "", str(name).lower()).replace("centre", "center")


def plain_keys(item: Mapping[Any, Any]) -> dict[str, Any]:
    return {plain_name(key): value for key, value in item.items()}


def plain_value(value: Any) -> Any:
    """Arrays, tensors and NumPy's numbers as Python's own."""
    if not hasattr(value, "tolist"):
        return value
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    array = np.asarray(value)
    with np.errstate(over="ignore"):
        if array.dtype.kind == "f" and (array.astype(np.float32) == array).all():
            # Widening a float32 would add digits that its owner never saw.
            array = array.astype(np.float32).astype(str).astype(float)
    return array.tolist()


def first_present(item: Item, names: Iterable[str]) -> Any:
    for name in names:
        if (value := item.get(name)) is not None:
            return value
    return None


def find_layout(names: Collection[str]) -> Layout | None:
    """The first layout that these names spell."""
    present = COORDINATES.intersection(names)
    if len(present) < 4:
        return None
    return next((layout for layout in _LAYOUTS if present.issuperset(layout.fields)), None)


def has_box(item: Item) -> bool:
    return any(name in item for name in BOX_FIELDS) or find_layout(item) is not None


def stated_size(
    item: Item, fields: Iterable[tuple[str, str]] = SIZE_FIELDS
) -> tuple[float, float] | None:
    """The image's width and height. Tools that do not know them write 0."""
    for width, height in fields:
        try:
            size = float(item[width]), float(item[height])
        except (KeyError, TypeError, ValueError, OverflowError):
            continue
        if all(1 <= side < 1e9 for side in size):
            return size
    return None


def first_spellings() -> Callable[[str], str]:
    """Gives `./a.jpg` as `a.jpg` once it has seen that, so that an image's rows stay together."""
    seen: dict[str, str] = {}
    return functools.cache(lambda name: seen.setdefault(plain_path(name), name))
