"""Lines of `label score x1 y1 x2 y2`, where the label is a word."""

from dataclasses import replace

from roicli.reading.boxes.fields import Item
from roicli.reading.boxes.formats.named import shape_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile
from roicli.reading.boxes.shapes import ShapeError
from roicli.reading.boxes.tables import Row


def claims(file: Content) -> bool:
    """The number after the word must be a score, or it could be `stem x1 y1 x2 y2 class`."""
    table = file.bare_table
    if not table or table.unknown_header or not _fits(table.rows[0]):
        return False
    if (file.box_format or "").startswith("class-score-"):
        return True
    found = [row.label_and_numbers()[1] for row in table.rows if _fits(row)]
    # With shares in front, a whole last number is a class.
    ends_in_class = all(max(own[:4]) <= 1 and own[4].is_integer() for own in found)
    return all(0 <= own[0] <= 1 for own in found) and not ends_in_class


def read(file: Content) -> BoxFile:
    rows = file.data.rows
    box_format = (file.box_format or "xyxy").removeprefix("class-score-")
    found = shape_rows(rows, _item, file.origin, box_format, [row.line for row in rows])
    return BoxFile(replace(found, certain=bool(file.box_format)))


def _fits(row: Row) -> bool:
    label, numbers = row.label_and_numbers()
    return bool(label) and len(numbers) == 5


def _item(row: Row) -> Item:
    if not _fits(row):
        raise ShapeError(f"is not a label, a score and a box like the first one: {row}")
    label, (score, *box) = row.label_and_numbers()
    return {"box": box, "label": label, "score": score}
