"""Correcting a YOLO file. Only the numbers that change are written anew."""

import io
from collections.abc import Iterable
from pathlib import Path

from roicli.errors import UsageError
from roicli.reading.boxes.formats.yolo import is_outline
from roicli.reading.boxes.tables import Row, parse_table
from roicli.reading.boxes.text import read_text
from roicli.reading.examples import Dataset, Example
from roicli.reviewing.corrections import Corrections
from roicli.reviewing.editors import warn_not_moved
from roicli.reviewing.findings import Box


def corrected(path: Path, changes: list[Corrections], dataset: Dataset) -> bytes:
    (own,), text = changes, read_text(path) if path.exists() else ""
    lines, rows = io.StringIO(text, newline="").readlines(), parse_table(text, str(path)).rows
    keypoints = dataset.project.keypoint_numbers if dataset.project else 0
    for index, row in enumerate(rows):
        cells = list(row.cells)
        if index in own.relabelled:
            cells[0] = str(own.relabelled[index])
        if index in own.moved and _is_polygon(row, keypoints):
            warn_not_moved(path, f"line {row.line}", "a polygon")
        elif index in own.moved:
            cells[1:5] = _shares(_centred(own.moved[index]), own.example)
        lines[row.line - 1] = (
            "" if index in own.removed else _with_cells(lines[row.line - 1], row, cells)
        )
    written, line_end = "".join(lines), "\r\n" if "\r\n" in text else "\n"
    if own.added:
        written += line_end if written and not written.endswith(("\n", "\r")) else ""
        like = rows[0] if rows else _first_row(dataset)
        for box, number in own.added.items():
            cells = [str(number), *_new_cells(box, like, keypoints, own.example)]
            written += " ".join(cells) + line_end
    return written.encode()


def _is_polygon(row: Row, keypoints: int) -> bool:
    return not keypoints and is_outline(row)


def _with_cells(line: str, row: Row, cells: list[str]) -> str:
    pieces = []
    for old, new in zip(row.cells, cells, strict=True):
        between, _, line = line.partition(old)
        pieces += [between, new]
    return "".join(pieces) + line


def _new_cells(box: Box, like: Row, keypoints: int, example: Example) -> list[str]:
    """A new row takes the form of the others, since YOLO's readers want one form throughout."""
    left, top, right, bottom = box
    if _is_polygon(like, keypoints):
        corners = (left, top, right, top, right, bottom, left, bottom)
        return _shares(corners, example) + ["1"] * (1 - len(like.cells) % 2)
    beyond = len(like.cells) - 5 - keypoints
    if beyond > 1:
        raise UsageError(f"{example.path}: its labels have tracks' ids, so add its boxes by hand")
    return _shares(_centred(box), example) + ["0"] * keypoints + ["1"] * beyond


def _first_row(dataset: Dataset) -> Row:
    files = (own.origin.file for own in dataset.examples if own.origin and len(own.boxes))
    path = next(files, None)
    return parse_table(read_text(path), str(path)).rows[0] if path else Row(0, [])


def _centred(box: Box) -> Box:
    left, top, right, bottom = box
    return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top


def _shares(pixels: Iterable[float], example: Example) -> list[str]:
    size = example.width, example.height
    return [f"{value / size[index % 2]:.6f}" for index, value in enumerate(pixels)]
