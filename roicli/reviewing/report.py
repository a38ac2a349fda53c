"""The findings as one web page. `page/` has its markup, style and script."""

import base64
import hashlib
import io
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image

from roicli.concurrency import map_ahead
from roicli.reading.examples import Example
from roicli.reading.images import read_named_image
from roicli.reporting import progress
from roicli.results.records import Record, to_line
from roicli.results.types import Array
from roicli.reviewing.findings import KINDS, Box, Finding, Review, as_box
from roicli.text import printable

MOST_CARDS = 2000
_CARD_SIDE, _EXAMPLE_SIDE = 360, 96  # pixels
_SURROUNDINGS = 1.7  # a card shows this many times its boxes' size
_LEAST_VIEW = 100  # pixels of the image across a card
_MOST_NEIGHBOURS = 40

View = tuple[str, Box, int]  # an image, the part of it, and the longer side of its picture


def html_report(review: Review) -> Iterator[bytes]:
    page = files("roicli.reviewing") / "page"
    script, style = ((page / name).read_text("utf-8") for name in ("report.js", "report.css"))
    parts = {
        "SCRIPT_HASH": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "STYLE": style,
        "SCRIPT": script,
        # With no < in it, no label or file name can end the element that holds it.
        "DATA": json.dumps(_page_data(review), separators=(",", ":")).replace("<", "\\u003c"),
    }
    yield (page / "report.html").read_text("utf-8").format_map(parts).encode()


def _page_data(review: Review) -> Record:
    dataset, shown = review.dataset, review.findings[:MOST_CARDS]
    examples = {str(example.path): example for example in dataset.examples}
    views = [(own.image, _around(own, examples[own.image]), _CARD_SIDE) for own in shown]
    trusted = {
        name: [(str(own.path), box, _EXAMPLE_SIDE) for own, box in review.trusted.get(name, ())]
        for name in {own.suggested_label or own.label or "" for own in shown}
    }
    pictures = _pictures([*views, *(view for own in trusted.values() for view in own)], examples)
    boxes = Counter(int(label) for example in dataset.examples for label in example.labels)
    numbers = {name: number for number, name in enumerate(dataset.classes)}
    return {
        "images": len(dataset.examples),
        "total": len(review.findings),
        "kinds": KINDS,
        "classes": [
            {
                "name": printable(name),
                "boxes": boxes[number + 1],
                "judged": name not in review.too_few,
                "examples": [pictures[view] for view in trusted.get(name, ())],
            }
            for name, number in numbers.items()
        ],
        "findings": [
            _card(own, examples[own.image], numbers) | {"view": view[1], "picture": pictures[view]}
            for own, view in zip(shown, views, strict=True)
        ],
    }


def _card(finding: Finding, example: Example, numbers: dict[Any, int]) -> Record:
    """`line` is saved as it is, since JavaScript would round a long id. `key` names the choice."""
    record, (left, top, right, bottom) = finding.record(), _around(finding, example)
    boxes = example.boxes
    in_view = (boxes[:, :2] < (right, bottom)).all(1) & (boxes[:, 2:] > (left, top)).all(1)
    return {
        "line": to_line(record).decode(),
        "key": hashlib.sha256(to_line(record | {"confidence": None})).hexdigest()[:20],
        "kind": finding.kind,
        "confidence": finding.confidence,
        "place": printable(finding.image + ("" if finding.id is None else f", id {finding.id}")),
        "label": numbers.get(finding.label),
        "suggestedLabel": numbers.get(finding.suggested_label),
        "box": finding.box,
        "suggestedBox": finding.suggested_box,
        "neighbours": list(map(as_box, boxes[in_view][:_MOST_NEIGHBOURS])),
    }


def _around(finding: Finding, example: Example) -> Box:
    """The part of the image that a card shows: 4:3 around its boxes, as far as the image goes."""
    corners = np.array([box for box in (finding.box, finding.suggested_box) if box]).reshape(-1, 2)
    low, high, image = corners.min(0), corners.max(0), np.array([example.width, example.height])
    across = max(*((high - low) * _SURROUNDINGS * (1, 4 / 3)), _LEAST_VIEW)
    size = np.minimum((across, across * 3 / 4), image)
    start = ((low + high - size) / 2).clip(0, image - size)
    return as_box([*start, *(start + size)])


def _pictures(views: list[View], examples: dict[str, Example]) -> dict[View, str]:
    """Each view as a data address. An image is decoded once, and no more finely than needed."""
    by_image = defaultdict(list)
    for view in dict.fromkeys(views):
        by_image[view[0]].append(view)

    def of_image(name: str) -> dict[View, str]:
        example = examples[name]
        zoom = max(side / max(x2 - x1, y2 - y1, 1) for _, (x1, y1, x2, y2), side in by_image[name])
        enough = round(zoom * min(example.width, example.height)) + 1
        pixels = read_named_image(example.path, enough).pixels
        scale = np.tile(np.divide(pixels.size, (example.width, example.height)), 2)
        return {view: _cut(pixels, scale * view[1], view[2]) for view in by_image[name]}

    pictures: dict[View, str] = {}
    with progress("Report", len(by_image)) as advance:
        for own in map_ahead(of_image, by_image, threads=min(os.cpu_count() or 1, 8), depth=16):
            pictures |= own
            advance()
    return pictures


def _cut(pixels: Image.Image, box: Array, longer_side: int) -> str:
    """Never enlarged, which the browser does as well at no cost in bytes."""
    left, top, right, bottom = box.clip(0, pixels.size * 2).tolist()
    zoom = min(longer_side / max(right - left, bottom - top, 1), 1)
    size = max(round((right - left) * zoom), 1), max(round((bottom - top) * zoom), 1)
    picture, stream = pixels.resize(size, box=(left, top, right, bottom)), io.BytesIO()
    picture.save(stream, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()
