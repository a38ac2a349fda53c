"""Detections as a start for labelling by hand: a whole COCO file, or Label Studio's tasks."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from urllib.parse import quote

from roicli.results.records import Record, to_line
from roicli.writing.documents import coco_box, json_array


def folder_for_names(images: str, output: Path | None) -> Path | None:
    """The output's folder, or the one above its annotations/, if the `images` lie within that."""
    if output is None:
        return None
    folder = Path(os.path.abspath(output)).parent
    options = [folder, folder.parent] if folder.name.lower() == "annotations" else [folder]
    inside = Path(os.path.abspath(images))
    return next((option for option in options if inside.is_relative_to(option)), None)


def coco_dataset(
    lines: Iterable[bytes], category_ids: Mapping[str, int], folder: Path | None
) -> Iterator[bytes]:
    """The images come last, so that the annotations need not be held in memory."""
    images: list[Record] = []

    def annotations() -> Iterator[Record]:
        for name, record in _named_records(lines, folder):
            size = {"width": record["width"], "height": record["height"]}
            images.append({"id": len(images) + 1, "file_name": name, **size})
            for found in record["detections"]:
                box = coco_box(found["box"])
                yield {
                    "image_id": len(images),
                    "category_id": category_ids[found["label"]],
                    "bbox": box,
                    "area": round(box[2] * box[3], 2),
                    "iscrowd": 0,
                    "segmentation": [],
                    "score": found["score"],
                }

    sections = {
        "categories": ({"id": number, "name": name} for name, number in category_ids.items()),
        "annotations": ({"id": number, **own} for number, own in enumerate(annotations(), 1)),
        "images": images,
    }
    yield b'{"info": {"description": "model-labelled by roicli"}, "licenses": []\n'
    for title, entries in sections.items():
        yield f', "{title}": '.encode()
        yield from json_array(map(to_line, entries))
    yield b"}\n"


def label_studio_tasks(lines: Iterable[bytes], folder: Path | None) -> Iterator[bytes]:
    """For Label Studio's template of bounding boxes, whose tags are called image and label."""

    def task(name: str, record: Record) -> Record:
        address = "/data/local-files/?d=" + quote(os.fsencode(name.lstrip("/")))
        found = record["detections"]
        regions = [_region(row, own, record) for row, own in enumerate(found)]
        prediction: Record = {"model_version": "roicli", "result": regions}
        if found:  # Label Studio can sort its tasks by this
            prediction["score"] = round(sum(own["score"] for own in found) / len(found), 6)
        return {"data": {"image": address}, "predictions": [prediction]}

    return json_array(to_line(task(*named)) for named in _named_records(lines, folder))


def _region(row: int, found: Record, record: Record) -> Record:
    width, height = record["width"], record["height"]
    sides = zip(
        ("x", "y", "width", "height"), coco_box(found["box"]), (width, height) * 2, strict=True
    )
    percents = {name: round(100 * pixels / whole, 6) for name, pixels, whole in sides}
    return {
        "id": f"box{row}",
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": width,
        "original_height": height,
        "image_rotation": 0,
        "value": {**percents, "rotation": 0, "rectanglelabels": [found["label"]]},
        "score": found["score"],
    }


def _named_records(lines: Iterable[bytes], folder: Path | None) -> Iterator[tuple[str, Record]]:
    """Each image once. One that failed is left out, or it would pass for having no objects."""
    seen = set()
    for record in map(json.loads, lines):
        name = os.path.relpath(record["image"], folder) if folder else record["image"]
        if "error" not in record and (path := os.path.abspath(record["image"])) not in seen:
            seen.add(path)
            yield PurePath(name).as_posix(), record
