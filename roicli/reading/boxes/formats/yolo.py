"""YOLO's text: a class, then a box, a polygon, or a box and keypoints, and perhaps a score.

All are shares of the image's size. Nothing in the file says so: the user does, or a data.yaml or
list of classes nearby.
"""

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.matrices import bare_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile, are_shares
from roicli.reading.boxes.shapes import around
from roicli.reading.boxes.tables import Row


def claims(file: Content) -> bool:
    table = file.bare_table
    first = table.rows[0].numbers() if table else None
    if not table or not first or len(first) < 5 or not first[0].is_integer():
        return False
    if file.box_format or not file.project or table.unknown_header:
        return file.box_format == "yolo"
    return are_shares(np.array(first[1:5])) and (len(first) != 6 or file.project.scores_last)


def read(file: Content) -> BoxFile:
    rows = file.data.rows
    matrix = [_as_box(row, file) for row in rows]
    for row, numbers in zip(rows, matrix, strict=True):
        if len(numbers) != len(matrix[0]):
            raise InputError(f"{file.origin}: line {row.line} is not like the first one: {row}")
    return BoxFile(bare_rows(matrix, file.origin, "yolo", [row.line for row in rows]))


def is_outline(row: Row) -> bool:
    """Whether a row without keypoints is longer than a box with a score and a tracker's id."""
    cells = row.cells
    return len(cells) > 7 or (len(cells) == 7 and not (cells[6].isdigit() and int(cells[6])))


def _as_box(row: Row, file: Content) -> list[float]:
    """The class, centre and size, then any score and tracker's id."""
    numbers = row.numbers() or []
    keypoints = file.project.keypoint_numbers if file.project else 0
    place = f"{file.origin}: line {row.line}"
    if len(numbers) < 5:
        raise InputError(f"{place} is not a class and a box: {row}")
    if keypoints and 0 <= len(numbers) - 5 - keypoints <= 2:
        return numbers[:5] + numbers[5 + keypoints :]
    if not is_outline(row):
        return numbers
    if keypoints:
        raise InputError(
            f"{place} has {len(numbers)} numbers, but kpt_shape asks for {5 + keypoints}"
        )
    end = len(numbers) - (1 - len(numbers) % 2)
    if not all(abs(share) < 2 for share in numbers[1:end]):
        raise InputError(
            f"{place} is neither a box nor a polygon in shares of the image; if it has keypoints, "
            "put a data.yaml with kpt_shape beside it"
        )
    left, top, right, bottom = around(zip(numbers[1:end:2], numbers[2:end:2], strict=True))
    box = ((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)
    return [numbers[0], *box, *numbers[end:]]
