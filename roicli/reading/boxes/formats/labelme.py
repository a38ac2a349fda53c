"""labelme's JSON: one image's shapes, each as points in pixels."""

import math
from typing import Any

from roicli.reading.boxes.fields import Item, plain_keys, stated_size
from roicli.reading.boxes.items import shape_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile
from roicli.reading.boxes.shapes import Box, ShapeError, around, ellipse, without_area

Shape = dict[str, Any]


def claims(file: Content) -> bool:
    return len(file.objects) == 1 and isinstance(file.objects[0].get("shapes"), list)


def read(file: Content) -> BoxFile:
    (document,) = file.objects
    # Polygons with one label and one group are the pieces of an object that is partly hidden.
    objects: dict[object, list[Shape]] = {}
    for row, shape in enumerate(document["shapes"]):
        is_piece = _kind(shape) == "polygon" and shape.get("group_id") is not None
        key = (shape.get("label"), shape["group_id"]) if is_piece else row
        objects.setdefault(key, []).append(shape)
    rows = shape_rows(objects.values(), _item, file.origin)
    return BoxFile(rows.sized(stated_size(plain_keys(document))))


def _kind(shape: Shape) -> str:
    return shape.get("shape_type") or "polygon"  # the only kind that early versions had


def _item(pieces: list[Shape]) -> Item:
    shape = pieces[0]
    flags = plain_keys(shape.get("flags") or {})
    return {
        "box": _box(_kind(shape), [point for piece in pieces for point in piece["points"]]),
        "label": shape.get("label"),
        "score": shape.get("score"),
        "difficult": shape.get("difficult") or flags.get("difficult"),
        "ignore": shape.get("label") == "__ignore__" or flags.get("ignore"),
    }


def _box(kind: str, points: list[list[float]]) -> Box:
    match kind:
        case "rectangle" | "polygon" | "oriented_rectangle" | "rotation":
            return around(points)  # a rectangle's corners come in the order they were drawn in
        case "circle":
            (x, y), edge = points
            radius = math.dist((x, y), edge)
            return ellipse(x, y, radius, radius)
        case "mask":
            left, top, right, bottom = around(points)  # its first and its last pixel
            return [left, top, right + 1, bottom + 1]
        case "point" | "points" | "line" | "linestrip":
            return without_area(points)
    raise ShapeError(f"is a {kind!r:.40}, which gives no box")
