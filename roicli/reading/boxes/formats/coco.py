"""COCO's annotation files, and results that have only a mask. Boxes are x, y, w, h in pixels."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.fields import Item, plain_keys, stated_size
from roicli.reading.boxes.items import named_file, shape_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile
from roicli.reading.boxes.shapes import Box, ShapeError, around, turned

Json = dict[str, Any]


def claims(file: Content) -> bool:
    keys = file.first or {}
    if isinstance(file.data, dict):
        return "images" in keys and ("annotations" in keys or "categories" in keys)
    return "imageid" in keys and "segmentation" in keys


def read(file: Content) -> BoxFile:
    origin = file.origin
    if not isinstance(file.data, dict):
        return named_file([_item(entry) for entry in file.data], origin, file.box_format)
    document = plain_keys(file.data)
    images, listed = document["images"], document.get("categories", [])
    names = [str(image.get("file_name", image["id"])) for image in images]
    _refuse_repeats((image["id"] for image in images), "images have the id", origin)
    _refuse_repeats(names, "images have the file_name", origin)
    _refuse_repeats((category["id"] for category in listed), "categories have the id", origin)
    categories = dict(sorted((category["id"], str(category["name"])) for category in listed))
    by_id = defaultdict(list)
    for entry in document.get("annotations", []):
        by_id[entry["image_id"]].append(entry)

    def item(entry: Json) -> Item:
        name = categories.get(entry.get("category_id"))
        return _item(entry) if name is None else {**_item(entry), "label": name}

    box_format = file.box_format if file.box_format == "xywh-norm" else None
    by_image = {}
    for name, image in zip(names, images, strict=True):
        rows = shape_rows(by_id.pop(image["id"], []), item, origin, box_format)
        by_image[name] = replace(rows.sized(stated_size(image)), coco_image_id=image["id"])
    for stray in by_id:
        raise InputError(f"{origin}: image_id {stray} is not among its images")
    if _has_placeholder_category(document):
        del categories[0]
    image_ids = {name: image["id"] for name, image in zip(names, images, strict=True)}
    return BoxFile(by_image=by_image, image_ids=image_ids, categories=categories)


def _refuse_repeats(values: Iterable[Any], what: str, origin: str) -> None:
    for value, count in Counter(values).most_common(1):
        if count > 1:
            raise InputError(f"{origin}: {count} {what} {value}; give each its own")


def _item(entry: Json) -> Item:
    item, box, attributes = plain_keys(entry), entry.get("bbox"), entry.get("attributes")
    if any(entry.get("segmentation") or ()) and not (box and any(box)):
        item["bbox"] = _with_size(_around_mask(entry["segmentation"]))
    elif isinstance(attributes, dict) and attributes.get("rotation"):  # CVAT's, about the centre
        x, y, width, height = entry["bbox"]
        item["bbox"] = _with_size(turned([x, y, x + width, y + height], attributes["rotation"]))
    return item


def _with_size(box: Box) -> Box:
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def _around_mask(mask: Any) -> Box:
    """A mask is polygons, or the lengths of runs that are out and in by turns, down each column."""
    if isinstance(mask, list):
        polygons = mask if isinstance(mask[0], list) else [mask]
        return around(xy for own in polygons for xy in zip(own[::2], own[1::2], strict=True))
    (height, width), counts = mask["size"], mask["counts"]
    runs = np.array(_unpacked(counts) if isinstance(counts, str) else counts, np.int64)
    if runs.sum() != height * width or (runs < 0).any():
        raise ShapeError("has a mask whose runs do not fill its size")
    ends, lengths = runs.cumsum()[1::2], runs[1::2]
    if not lengths.any():
        return [0, 0, 0, 0]
    first_x, first_y = np.divmod((ends - lengths)[lengths > 0], height)
    last_x, last_y = np.divmod(ends[lengths > 0] - 1, height)
    wraps = (first_x < last_x).any()  # such a run touches both the bottom and the top
    top, bottom = (0, height) if wraps else (first_y.min(), last_y.max() + 1)
    return [float(side) for side in (first_x.min(), top, last_x.max() + 1, bottom)]


def _unpacked(text: str) -> list[int]:
    """Signed numbers, five bits to a letter. From the fourth, each adds to the last but one."""
    runs: list[int] = []
    value = shift = 0
    for letter in text:
        code = ord(letter) - 48
        value, shift = value | (code & 31) << shift, shift + 5
        if shift > 60:
            raise ShapeError("has a mask that is garbled")
        if not code & 32:  # the number's last letter, whose top bit is the sign
            value -= 1 << shift if code & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def _has_placeholder_category(document: Item) -> bool:
    """Roboflow lists the project as category 0, above the real ones, and labels nothing with it."""
    parents = {
        entry.get("supercategory") for entry in document.get("categories", []) if entry["id"]
    }
    return any(
        entry["id"] == 0 and entry.get("supercategory") == "none" and entry["name"] in parents
        for entry in document.get("categories", [])
    ) and all(entry.get("category_id") != 0 for entry in document.get("annotations", []))
