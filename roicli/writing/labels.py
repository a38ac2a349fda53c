"""One image's detections as a VOC or YOLO label file."""

from collections.abc import Iterable
from xml.etree import ElementTree

import numpy as np

from roicli.results.types import Result
from roicli.text import printable


def voc_xml(result: Result, file_name: str) -> bytes:
    root = ElementTree.Element("annotation")
    _add(root, filename=file_name)
    _add(ElementTree.SubElement(root, "size"), width=result.width, height=result.height, depth=3)
    found = result.detections
    for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True):
        item = ElementTree.SubElement(root, "object")
        _add(item, name=label, score=f"{score:.6f}", pose="Unspecified", truncated=0, difficult=0)
        _add(
            ElementTree.SubElement(item, "bndbox"), **voc_corners(box, result.width, result.height)
        )
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode").encode() + b"\n"


def voc_corners(box: Iterable[float], width: int, height: int) -> dict[str, int]:
    """Whole, 1-based, inclusive pixels, as VOC's readers expect."""
    left, top, right, bottom = map(round, map(float, box))
    left, top = min(left + 1, width), min(top + 1, height)
    return {"xmin": left, "ymin": top, "xmax": max(right, left), "ymax": max(bottom, top)}


def yolo_text(result: Result, _file_name: str) -> bytes:
    """class cx cy w h score, with classes from 0."""
    found, size = result.detections, (result.width, result.height)
    start, end = found.boxes[:, :2] / size, found.boxes[:, 2:] / size
    rows = zip(
        found.class_ids,
        np.column_stack([(start + end) / 2, end - start, found.scores]),
        strict=True,
    )
    return "".join(
        f"{class_id - 1} {' '.join(f'{x:.6f}' for x in row)}\n" for class_id, row in rows
    ).encode()


def _add(parent: ElementTree.Element, **children: object) -> None:
    for tag, value in children.items():
        ElementTree.SubElement(parent, tag).text = printable(value)
