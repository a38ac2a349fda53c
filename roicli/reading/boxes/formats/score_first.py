"""Lines of `label score x1 y1 x2 y2`, where the label is a word."""

import re
from dataclasses import replace

from roicli.errors import InputError
from roicli.reading.boxes.fields import Item
from roicli.reading.boxes.items import shape_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile, are_shares
from roicli.reading.boxes.shapes import ShapeError
from roicli.reading.boxes.tables import Row
from roicli.reading.boxes.text import may_be_stem

_NUMBERED = re.compile(r"\d{3}")  # as images are, and classes seldom


def claims(file: Content) -> bool:
    """The number after the word must be a score, or it could be `stem x1 y1 x2 y2 class`."""
    table = file.bare_table
    if not table or table.unknown_header or not _fits(table.rows[0]):
        return False
    if (file.box_format or "").startswith("class-score-"):
        return True
    found = [row.label_and_numbers() for row in table.rows if _fits(row)]
    are_scores = all(0 <= numbers[0] <= 1 for _, numbers in found)
    return are_scores and not all(_may_end_in_class(*row) for row in found)


def read(file: Content) -> BoxFile:
    rows, asked = file.data.rows, file.box_format
    words = [row.label_and_numbers()[0] for row in rows]
    if not (asked or "").startswith("class-score-") and all(map(_NUMBERED.search, words)):
        raise InputError(  # VOC's results have a file for each class, and an image in each row
            f"{file.origin}: is {words[0]!r:.40} an image or a label? Add a header such as image "
            "score x1 y1 x2 y2, or pass `box_format='class-score-xyxy'` if it is a label"
        )
    box_format = (asked or "xyxy").removeprefix("class-score-")
    found = shape_rows(rows, _item, file.origin, box_format, [row.line for row in rows])
    if are_shares(found.values) and asked != "class-score-yolo":
        raise InputError(
            f"{file.origin}: any number after the label could be the score; pass "
            "`box_format='class-score-yolo'`, or name the columns in a header line"
        )
    return BoxFile(replace(found, certain=bool(asked)))


def _may_end_in_class(word: str, numbers: list[float]) -> bool:
    first, _, top, _, last = numbers
    is_edge = first.is_integer() and (may_be_stem(word) or last < top)
    return last.is_integer() and (is_edge or max(numbers[:4]) <= 1)


def _fits(row: Row) -> bool:
    label, numbers = row.label_and_numbers()
    return bool(label) and len(numbers) == 5


def _item(row: Row) -> Item:
    if not _fits(row):
        raise ShapeError(f"is not a label, a score and a box like the first one: {row}")
    label, (score, *box) = row.label_and_numbers()
    return {"box": box, "label": label, "score": score}
