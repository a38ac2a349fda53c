"""Lists and mappings of boxes, as JSON, .npz and pickle files hold them."""

import io
import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.bare import bare_file, bare_rows
from roicli.reading.boxes.named import (
    IMAGE_FIELDS,
    Item,
    as_items,
    first_present,
    has_box,
    has_failed,
    named_file,
    named_rows,
    plain_keys,
    stated_size,
    unusable_entry,
)
from roicli.reading.boxes.rows import BoxFile, BoxRows

_LIST_FIELDS = ("boxes", "bboxes", "proposals", "rois", "detections", "objects", "arr0")
_COLUMNS = {"id": ("ids",), "label": ("labels", "classes"), "score": ("scores", "objectnesslogits")}
_DETECTRON2_BOX_MODES = {0: "xyxy", 1: "xywh"}


def parse_json(text: str, origin: str, box_format: str | None) -> BoxFile:
    """One JSON document, or one on each line."""
    try:
        return parse_document(json.loads(text), origin, box_format)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and text.strip():
            raise InputError(
                f"{origin}: line {error.lineno} is not valid JSON: {error.msg}"
            ) from None
    documents = []
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            documents += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise InputError(f"{origin}: line {number} is not valid JSON: {error.msg}") from None
    return parse_document(documents, origin, box_format)


def parse_document(document: Any, origin: str, box_format: str | None) -> BoxFile:
    if isinstance(document, dict):
        return _from_mapping(document, origin, box_format)
    if not isinstance(document, list | tuple | np.ndarray):
        raise InputError(f"{origin}: holds no list of boxes")
    if isinstance(document, np.ndarray) or not document:
        return bare_file(document, origin, box_format)
    if all(isinstance(entry, np.ndarray) and entry.ndim == 2 for entry in document):
        return BoxFile(in_order=[bare_rows(entry, origin, box_format) for entry in document])
    if not isinstance(document[0], dict):
        return bare_file(document, origin, box_format)
    items = _objects(document, origin)
    if has_box(items[0]):
        return named_file(items, origin, box_format)
    by_image: dict[str, BoxRows] = {}
    for row, item in enumerate(items):
        image = first_present(item, IMAGE_FIELDS)
        if image is None:
            raise InputError(
                f'{origin}: entry {row} has neither a "box" nor an "image" with "boxes"'
            )
        rows = unusable_entry(item, origin) or _entry_rows(item, origin, box_format)
        if str(image) in by_image and not rows.problem:
            rows = BoxRows(origin, problem=f"{image} is listed twice")
        by_image[str(image)] = rows
    return BoxFile(by_image=by_image)


def record_rows(record: Item, origin: str, box_format: str | None) -> BoxRows | None:
    """The boxes of one image's record, whose keys are plain; None if it lists none."""
    if has_failed(record):
        return unusable_entry(record, origin)
    if "detections" in record and isinstance(record.get("proposals"), str):  # roicli's own record
        record = {**record, "proposals": None}
    boxes = first_present(record, _LIST_FIELDS)
    if boxes is None:
        return named_rows(as_items(record), origin, box_format) if has_box(record) else None
    if isinstance(boxes, list) and (not boxes or isinstance(boxes[0], dict)):
        rows = named_rows(_objects(boxes, origin), origin, box_format)
    else:
        columns = {name: first_present(record, fields) for name, fields in _COLUMNS.items()}
        rows = bare_rows(boxes, origin, box_format, **columns)
    return replace(rows, stated_size=stated_size(record))


def any_rows(value: Any, origin: str, box_format: str | None) -> BoxRows:
    """One image's boxes, in any shape that a collection or a Python caller may give them."""
    record = plain_keys(value) if isinstance(value, dict) else {"boxes": value}
    return record_rows(record, origin, box_format) or BoxRows(
        origin, problem='an entry has no "boxes"'
    )


def _entry_rows(value: Any, origin: str, box_format: str | None) -> BoxRows:
    """A fault in one entry of a collection fails only that image."""
    try:
        return any_rows(value, origin, box_format)
    except InputError as error:
        return BoxRows(origin, problem=str(error).removeprefix(f"{origin}: "))


def _objects(entries: Any, origin: str) -> list[dict[str, Any]]:
    for row, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise InputError(f"{origin}: row {row} is not an object like the first one")
    return [plain_keys(entry) for entry in entries]


def _from_mapping(document: dict[Any, Any], origin: str, box_format: str | None) -> BoxFile:
    record = plain_keys(document)
    if "images" in record and ("annotations" in record or "categories" in record):
        return _coco_annotations(record, origin)
    boxes = record.get("boxes")
    if isinstance(boxes, list) and boxes and isinstance(boxes[0], np.ndarray):
        return _detectron(record, origin)
    if has_box(record):
        return named_file(as_items(record), origin, box_format)
    if isinstance(first_present(record, IMAGE_FIELDS), str | int):
        return parse_document([document], origin, box_format)
    if rows := record_rows(record, origin, box_format):
        return BoxFile(rows)
    if not all(isinstance(value, list | dict | np.ndarray) for value in document.values()):
        raise InputError(f'{origin}: expected "boxes", or images\' names with their boxes')
    return BoxFile(
        by_image={
            str(image): _entry_rows(value, origin, box_format) for image, value in document.items()
        }
    )


def _coco_annotations(document: Item, origin: str) -> BoxFile:
    try:
        categories = {entry["id"]: str(entry["name"]) for entry in document.get("categories", [])}
        images = {entry["id"]: entry for entry in document["images"]}
        by_id = defaultdict(list)
        for entry in document.get("annotations", []):
            if entry["image_id"] not in images:
                raise InputError(f"{origin}: image_id {entry['image_id']} is not among its images")
            by_id[entry["image_id"]].append(
                {"categoryname": categories.get(entry.get("category_id"))} | plain_keys(entry)
            )
        names = {key: str(entry.get("file_name", key)) for key, entry in images.items()}
        categories = dict(sorted(categories.items()))
        if _has_placeholder_category(document):
            del categories[0]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{origin}: not a whole COCO file: an entry lacks or garbles {error}"
        ) from None
    if len(set(names.values())) < len(names):
        raise InputError(f"{origin}: two of its images have the same file_name")
    by_image = {
        name: replace(named_rows(by_id[key], origin, None), stated_size=stated_size(images[key]))
        for key, name in names.items()
    }
    return BoxFile(
        by_image=by_image,
        image_ids={name: key for key, name in names.items()},
        categories=categories,
    )


def _has_placeholder_category(document: Item) -> bool:
    """Roboflow lists the project as category 0, above the real ones, and labels nothing with it."""
    parents = {
        entry.get("supercategory") for entry in document.get("categories", []) if entry["id"]
    }
    return any(
        entry["id"] == 0 and entry.get("supercategory") == "none" and entry["name"] in parents
        for entry in document.get("categories", [])
    ) and all(entry.get("category_id") != 0 for entry in document.get("annotations", []))


def _detectron(record: Item, origin: str) -> BoxFile:
    ids, boxes = first_present(record, ("ids", "indexes")), record["boxes"]
    scores = first_present(record, _COLUMNS["score"])
    scores = [None] * len(boxes) if scores is None else scores
    box_format = _DETECTRON2_BOX_MODES.get(record.get("bboxmode", 0))
    lengths = {
        len(part) if isinstance(part, list | tuple) or np.ndim(part) else None
        for part in (ids, boxes, scores)
    }
    if len(lengths) > 1 or not box_format:
        raise InputError(
            f"{origin}: expected equally long ids, boxes and scores, in absolute pixels"
        )
    entries = zip(ids, boxes, scores, strict=True)
    return BoxFile(
        by_image={
            str(key): bare_rows(rows, origin, box_format, score=score)
            for key, rows, score in entries
        }
    )
