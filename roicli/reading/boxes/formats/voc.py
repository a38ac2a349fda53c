"""PASCAL VOC's XML: one image, in pixels that count from 1 and include both corners."""

from xml.etree.ElementTree import Element

from roicli.errors import InputError
from roicli.reading.boxes.fields import Item, stated_size
from roicli.reading.boxes.items import shape_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile
from roicli.reading.boxes.shapes import ShapeError, turned
from roicli.reading.boxes.text import as_number


def claims(file: Content) -> bool:
    return isinstance(file.data, Element) and file.data.tag == "annotation"


def read(file: Content) -> BoxFile:
    root = file.data
    objects = list(root.iter("object"))
    shapes = [(owner, box) for owner in objects for box in owner.findall("bndbox") or [None]]
    parts = root.findall(".//part/bndbox")  # a person's head, hands and feet are not objects
    if len(root.findall(".//bndbox")) > len(shapes) + len(parts):
        raise InputError(f"{file.origin}: a <bndbox> lies outside every <object>")
    size = {side: _number(root, f"size/{side}") for side in ("width", "height")}
    return BoxFile(shape_rows(shapes, _item, file.origin, "voc").sized(stated_size(size)))


def _item(shape: tuple[Element, Element | None]) -> Item:
    owner, box = shape
    if owner.find("robndbox") is not None or _number(owner, ".//angle"):
        raise ShapeError("is rotated; give the upright box around it")
    found = [] if box is None else [_number(box, n) for n in ("xmin", "ymin", "xmax", "ymax")]
    corners = [number for number in found if number is not None]
    if len(corners) < 4:
        raise ShapeError("lacks a number for xmin, ymin, xmax or ymax")
    left, top, right, bottom = corners
    degrees = _number(owner, "attributes/attribute[name='rotation']/value")  # as CVAT exports it
    score = _number(owner, "score")
    return {
        "box": turned([left or 1, top or 1, right, bottom], degrees or 0),  # many count from 0
        "rotation": _number(owner, "rotation"),
        "label": _text(owner, "name") or None,
        "score": _number(owner, "confidence") if score is None else score,
        "difficult": _text(owner, "difficult").lower() in ("1", "true"),
        "ignore": _text(owner, "ignore"),
    }


def _text(parent: Element, path: str) -> str:
    return (parent.findtext(path) or "").strip()


def _number(parent: Element, path: str) -> float | None:
    return as_number(_text(parent, path))
