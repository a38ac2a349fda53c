"""Correcting a COCO file. Every other value and the order of all stay as they were."""

import itertools
import json
import re
from collections import defaultdict
from pathlib import Path

from roicli.reading.boxes.fields import plain_keys, plain_name
from roicli.reading.boxes.text import read_text
from roicli.reading.examples import Dataset
from roicli.results.records import Record
from roicli.reviewing.corrections import Corrections
from roicli.reviewing.editors import warn_not_moved
from roicli.reviewing.findings import Box
from roicli.writing.documents import coco_box


def corrected(path: Path, changes: list[Corrections], dataset: Dataset) -> bytes:
    text = read_text(path)
    document = json.loads(text)
    key = next((key for key in document if plain_name(key) == "annotations"), "annotations")
    annotations: list[Record] = document.get(key, [])
    by_image = defaultdict(list)
    for entry in annotations:
        by_image[entry["image_id"]].append(entry)
    taken = (int(own["id"]) for own in annotations if str(own.get("id")).isdecimal())
    new_ids = itertools.count(max(taken, default=0) + 1)
    has_masks = any("segmentation" in own for own in annotations)
    empty_mask: Record = {"segmentation": []} if has_masks else {}
    in_shares = any(own.origin and own.origin.box_format == "xywh-norm" for own in dataset.examples)
    removed, added = set[int](), []
    for own in changes:
        entries = by_image[own.origin.coco_image_id]
        unit = (own.example.width, own.example.height) if in_shares else None
        removed |= {id(entries[row]) for row in own.removed}
        for row, number in own.relabelled.items():
            _relabel(entries[row], number, dataset)
        for row, box in own.moved.items():
            attributes = entries[row].get("attributes")
            if isinstance(attributes, dict) and attributes.get("rotation"):
                warn_not_moved(path, f"annotation {entries[row].get('id', row)}", "rotated")
            else:
                _move(entries[row], box, unit)
        for box, number in own.added.items():
            entry = {"id": next(new_ids), "image_id": own.origin.coco_image_id, "category_id": None}
            added.append(entry := entry | {"bbox": None, "area": None, "iscrowd": 0} | empty_mask)
            _relabel(entry, number, dataset)
            _move(entry, box, unit)
    document[key] = [entry for entry in annotations if id(entry) not in removed] + added
    return _laid_out_like(text, document)


def _relabel(entry: Record, number: int, dataset: Dataset) -> None:
    """Some tools repeat the category's name in each annotation."""
    name = dataset.classes[number]
    entry |= {key: name for key in entry if plain_name(key) == "categoryname"}
    entry["category_id"] = dataset.category_ids[number]


def _move(entry: Record, box: Box, unit: tuple[int, int] | None) -> None:
    """The area of an annotation with a mask is the mask's, which stays."""
    pixels = coco_box(box)
    entry["bbox"] = [round(x / unit[i % 2], 6) for i, x in enumerate(pixels)] if unit else pixels
    if "area" in entry and not plain_keys(entry).get("segmentation"):
        entry["area"] = round(pixels[2] * pixels[3], 2)


def _laid_out_like(text: str, document: Record) -> bytes:
    """With the original's indent, spaces and line ends, so that a diff shows only the changes."""
    indent = re.match(r"\s*\{\r?\n([ \t]*)", text)
    colon = ": " if re.match(r'\s*\{\s*"[^"]*": ', text) else ":"
    written = json.dumps(
        document,
        indent=indent[1] if indent else None,
        separators=(", " if colon == ": " and not indent else ",", colon),
        ensure_ascii=text.isascii(),
    )
    written = written.replace("\n", "\r\n") if "\r\n" in text else written
    return (written + text[len(text.rstrip()) :]).encode(errors="backslashreplace")
