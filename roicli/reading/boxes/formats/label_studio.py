"""Label Studio's JSON and JSON-MIN: tasks with regions, in percent of the image's size."""

import re
from collections import Counter
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from roicli.errors import InputError
from roicli.reading.boxes.fields import Item, has_box, stated_size
from roicli.reading.boxes.items import shape_rows
from roicli.reading.boxes.opening import Content, Use
from roicli.reading.boxes.rows import BoxFile, BoxRows, by_name
from roicli.reading.boxes.shapes import Box, ShapeError, around, ellipse, turned, without_area
from roicli.reading.names import is_image_name, is_video_name
from roicli.reporting import warn

Json = dict[str, Any]

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_GEOMETRY = ("x", "points", "rle", "sequence", "vertices", "imageDataURL")
_MIN_MARKS = {"annotation_id", "annotator", "lead_time"}
_SIZE = ("original_width", "original_height")


def claims(file: Content) -> bool:
    first = file.first or {}
    if has_box(first):  # a list of regions, unless the user says what its numbers are
        is_region = bool(file.objects) and _is_region(file.objects[0])
        return is_region and ("rectanglelabels" in first or not file.box_format)
    return any(
        _is_task(entry) or _is_region(entry) or _flat_regions(entry) or entry.keys() >= _MIN_MARKS
        for entry in file.objects[:100]
    )


def read(file: Content) -> BoxFile:
    entries, origin = file.objects, file.origin
    if any(map(_is_region, entries)):
        return BoxFile(_rows({"result": entries}, origin))
    places = [_place(entry, row, origin) for row, entry in enumerate(entries)]
    names, aliases = _names(places)
    found = [(name, _task_rows(entry, file)) for name, entry in zip(names, entries, strict=True)]
    if file.use == "labels" and (left := sum(rows is None for _, rows in found)):
        warn(f"{origin}: {left:,} of {len(found):,} tasks have no annotation and are left out")
    by_image = by_name((name, rows) for name, rows in found if rows)
    aliases = {alias: name for alias, name in aliases.items() if name in by_image}
    return BoxFile(by_image=by_image, aliases=aliases)


def _is_task(entry: Json) -> bool:
    """Also an annotation that holds its task, as cloud storage receives them."""
    if isinstance(entry.get("task"), dict):
        return isinstance(entry.get("result"), list)
    return isinstance(entry.get("data"), dict) and any(
        key in entry for key in ("annotations", "completions", "predictions")
    )


def _is_region(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    if isinstance(entry.get("value"), dict):
        return "from_name" in entry or _SIZE[0] in entry
    numbers = [entry.get("x"), entry.get("y"), entry.get("width", 0), entry.get("height", 0)]
    in_percent = all(isinstance(number, int | float) and number <= 101 for number in numbers)
    return (
        "rectanglelabels" in entry
        or "framesCount" in entry
        or (_SIZE[0] in entry and (in_percent or "points" in entry or "rle" in entry))
    )


def _flat_regions(entry: Json) -> list[Json]:
    """JSON-MIN lists them under the names of the project's controls."""
    lists = (value for value in entry.values() if isinstance(value, list) and value)
    return [region for value in lists if _is_region(value[0]) for region in value]


def _place(entry: Json, row: int, origin: str) -> str:
    """The path in the address of a task's image."""
    data = entry["task"]["data"] if "result" in entry and _is_task(entry) else entry.get("data")
    for address in (data if isinstance(data, dict) else entry).values():
        if isinstance(address, str):
            url = urlsplit(address)
            path = parse_qs(url.query).get("d", [unquote(url.path)])[0]  # /data/local-files/?d=
            if is_image_name(path) or is_video_name(path):
                return path.lstrip("/")
    raise InputError(f"{origin}: task {row} names no image")


def _names(places: list[str]) -> tuple[list[str], dict[str, str]]:
    """The shortest names that tell the images apart, and the names that uploads were stored under.

    The folders are the server's, and it puts eight random digits before an uploaded file's name.
    Elsewhere, eight decimal digits are a date.
    """
    stored = {place: PureWindowsPath(place).name for place in places}
    own = {
        place: name
        if name[:8].isdigit() and "upload/" not in place
        else _UPLOAD_PREFIX.sub("", name)
        for place, name in stored.items()
    }
    names = {place: place for place in places}
    for shorter in (stored, own):
        counts = Counter(shorter.values())
        names |= {place: name for place, name in shorter.items() if counts[name] == 1}
    aliases = {stored[p]: name for p, name in names.items() if name == own[p] != stored[p]}
    return [names[place] for place in places], aliases


def _task_rows(entry: Json, file: Content) -> BoxRows | None:
    """None for a task that nobody has labelled, which is not the same as one with no objects."""
    if not _is_task(entry):
        regions = _flat_regions(entry)
        is_labelled = regions or entry.get("annotation_id")
        return _rows({"result": regions}, file.origin) if is_labelled else None
    answers = _answers({"annotations": [entry]} if "result" in entry else entry, file.use)
    if len(answers) > 1:
        problem = f"task {entry.get('id')} has {len(answers)} answers; keep one"
        return BoxRows(file.origin, problem=f"{problem}, or mark it as the ground truth")
    return _rows(answers[0], file.origin) if answers else None


def _answers(task: Json, use: Use) -> list[Json]:
    people = task.get("annotations") or task.get("completions") or []
    people = [one for one in people if not one.get("was_cancelled")]
    people = [one for one in people if one.get("ground_truth")] or people
    models = [one for one in task.get("predictions") or [] if isinstance(one, dict)]  # or only ids
    return {"labels": people, "detections": models, "proposals": people or models}[use]


def _rows(answer: Json, origin: str) -> BoxRows:
    """A region has a result for each control that says something of it, all under one id."""
    regions: dict[object, Json] = {}
    for row, result in enumerate(answer["result"]):
        flat = result | result.get("value", {})
        if any(key in flat for key in _GEOMETRY):  # the others describe the whole image
            key = repr([flat.get("id", row), *map(flat.get, _GEOMETRY), flat.get("y")])
            regions.setdefault(key, {"score": answer.get("score")}).update(flat)
    size = stated_size(next(iter(regions.values()), {}), [_SIZE])
    return shape_rows(regions.values(), _item, origin, "xyxy-norm").sized(size)


def _item(region: Json) -> Item:
    labels = [label for key, own in region.items() if key.endswith("labels") for label in own]
    if len(set(labels)) > 1:
        raise ShapeError(f"has several labels, {', '.join(labels):.60}; keep one")
    if region.get("image_rotation"):
        raise ShapeError("was drawn on a turned image; turn it back in Label Studio")
    # A turn keeps its shape only in pixels.
    width, height = (region[side] for side in _SIZE) if region.get("rotation") else (1, 1)
    left, top, right, bottom = _box(region, width / 100, height / 100)
    return {
        "box": [left / width, top / height, right / width, bottom / height],
        "id": region.get("id"),
        "label": labels[0] if labels else None,
        "score": region.get("score"),
    }


def _box(region: Json, across: float, down: float) -> Box:
    if "points" in region:
        return around((x * across, y * down) for x, y in region["points"])
    if "x" not in region:
        raise ShapeError("is a brush mask or a video's track, which roicli does not read")
    x, y, degrees = region["x"] * across, region["y"] * down, region.get("rotation") or 0
    if "radiusX" in region:
        return ellipse(x, y, region["radiusX"] * across, region["radiusY"] * down, degrees)
    if "keypointlabels" in region or region.get("type") == "keypoint":
        return without_area([(x, y)])
    upright = around([(x, y), (x + region["width"] * across, y + region["height"] * down)])
    return turned(upright, degrees, pivot=(x, y))
