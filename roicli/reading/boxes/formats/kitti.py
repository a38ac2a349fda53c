"""KITTI's labels: a class, 14 numbers of which the fourth to seventh are the box, and a score."""

from roicli.reading.boxes.fields import Item
from roicli.reading.boxes.items import shape_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile
from roicli.reading.boxes.shapes import ShapeError
from roicli.reading.boxes.tables import Row


def claims(file: Content) -> bool:
    table = file.bare_table
    return table is not None and _fits(table.rows[0])


def read(file: Content) -> BoxFile:
    rows = file.data.rows
    return BoxFile(shape_rows(rows, _item, file.origin, lines=[row.line for row in rows]))


def _fits(row: Row) -> bool:
    label, numbers = row.label_and_numbers()
    return bool(label) and len(numbers) in (14, 15)


def _item(row: Row) -> Item:
    if not _fits(row):
        raise ShapeError(f"is not KITTI's class and 14 numbers: {row}")
    label, numbers = row.label_and_numbers()
    return {
        "box": numbers[3:7],
        "label": label,
        "score": numbers[14] if len(numbers) == 15 else None,
        "ignore": label.lower() == "dontcare",
    }
