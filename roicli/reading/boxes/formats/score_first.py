"""Lines of `label score x1 y1 x2 y2`, where the label is a word."""

from dataclasses import replace

from roicli.errors import InputError
from roicli.reading.boxes.fields import Item
from roicli.reading.boxes.items import shape_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile, are_shares
from roicli.reading.boxes.shapes import ShapeError
from roicli.reading.boxes.tables import Row
from roicli.reading.boxes.text import may_be_stem


def claims(file: Content) -> bool:
    """The number after the word must be a score, or it could be `stem x1 y1 x2 y2 class`."""
    table = file.bare_table
    if not table or table.unknown_header or not _fits(table.rows[0]):
        return False
    if (file.box_format or "").startswith("class-score-"):
        return True
    found = [row.label_and_numbers() for row in table.rows if _fits(row)]
    may_be_stems = all(
        own[4].is_integer() and (max(own[:4]) <= 1 or (own[0].is_integer() and may_be_stem(word)))
        for word, own in found
    )
    return all(0 <= own[0] <= 1 for _, own in found) and not may_be_stems


def read(file: Content) -> BoxFile:
    rows, asked = file.data.rows, file.box_format
    box_format = (asked or "xyxy").removeprefix("class-score-")
    found = shape_rows(rows, _item, file.origin, box_format, [row.line for row in rows])
    if are_shares(found.values) and asked != "class-score-yolo":
        raise InputError(
            f"{file.origin}: any number after the label could be the score; pass "
            "`box_format='class-score-yolo'`, or name the columns in a header line"
        )
    return BoxFile(replace(found, certain=bool(asked)))


def _fits(row: Row) -> bool:
    label, numbers = row.label_and_numbers()
    return bool(label) and len(numbers) == 5


def _item(row: Row) -> Item:
    if not _fits(row):
        raise ShapeError(f"is not a label, a score and a box like the first one: {row}")
    label, (score, *box) = row.label_and_numbers()
    return {"box": box, "label": label, "score": score}
