"""PASCAL VOC's XML."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.bare import with_extras
from roicli.reading.boxes.rows import BoxRows


def read_voc(path: Path) -> BoxRows:
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path}: not valid XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(f"{path}: not a VOC file: it starts with <{root.tag}>, not <annotation>")
    boxes, extras = [], []
    for row, item in enumerate(root.findall("object")):
        corners = [_number(item, f"bndbox/{name}") for name in ("xmin", "ymin", "xmax", "ymax")]
        if None in corners:
            raise InputError(f"{path}: object {row} lacks a number for xmin, ymin, xmax or ymax")
        extra: dict[str, Any] = {
            "label": _text(item, "name") or None,
            "score": _number(item, "score"),
        }
        extra["difficult"] = _text(item, "difficult").lower() in ("1", "true") or None
        boxes.append(corners)
        extras.append({name: value for name, value in extra.items() if value is not None})
    values = np.array(boxes, dtype=np.float64).reshape(-1, 4)
    values[:, :2] = np.where(values[:, :2] == 0, 1, values[:, :2])  # many tools count from 0
    size = (_number(root, "size/width") or 0, _number(root, "size/height") or 0)
    return with_extras(BoxRows(str(path), values, "voc", stated_size=size), extras)


def _text(parent: ElementTree.Element, tag: str) -> str:
    return (parent.findtext(tag) or "").strip()


def _number(parent: ElementTree.Element, tag: str) -> float | None:
    try:
        return float(_text(parent, tag).replace(",", "."))
    except ValueError:
        return None
