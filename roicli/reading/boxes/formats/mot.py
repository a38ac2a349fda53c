"""MOTChallenge's `frame, id, x, y, w, h, score, ...`, with frames and pixels counted from 1.

In true labels the seventh number is 0 for a box to ignore. Of nine numbers, the eighth is a class.
"""

from dataclasses import replace
from pathlib import Path

from roicli.errors import InputError
from roicli.reading.boxes.fields import Item
from roicli.reading.boxes.items import named_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile
from roicli.reading.boxes.tables import Row
from roicli.reading.boxes.text import read_text


def claims(file: Content) -> bool:
    return file.box_format == "mot" and file.bare_table is not None


def read(file: Content) -> BoxFile:
    rows = file.data.rows
    names = _class_names(Path(file.origin).with_name("labels.txt"))
    items = [_item(row, names, file) for row in rows]
    if file.use == "labels" and all(one["label"] in (1, None) or one["ignore"] for one in items):
        # The challenge's own class 1, and the only one of its first year, is a pedestrian.
        items = [{**one, "label": "person"} if one["label"] in (1, None) else one for one in items]
    found = named_rows(items, file.origin, "mot", [row.line for row in rows])
    return BoxFile(replace(found, first_frame=int(0 not in (found.frames or ()))))


def _class_names(path: Path) -> dict[int, str]:
    """CVAT writes them beside gt.txt."""
    lines = read_text(path).splitlines() if path.is_file() else []
    return {number: line.strip() for number, line in enumerate(lines, start=1)}


def _item(row: Row, names: dict[int, str], file: Content) -> Item:
    numbers = row.numbers() or []
    if len(numbers) < 6 or not (numbers[0].is_integer() and numbers[1].is_integer()):
        raise InputError(
            f"{file.origin}: line {row.line} is not frame,id,x,y,w,h,score, as "
            f"`box_format='mot'` is: {row}"
        )
    has_class = len(numbers) in (8, 9) and numbers[7] >= 0 and numbers[7].is_integer()
    are_labels, seventh = file.use == "labels", numbers[6] if len(numbers) > 6 else None
    return {
        "frame": int(numbers[0]),
        "id": int(numbers[1]) if numbers[1] >= 0 else None,
        "box": numbers[2:6],
        "label": names.get(int(numbers[7]), int(numbers[7])) if has_class else None,
        "score": None if are_labels else seventh,
        "ignore": are_labels and seventh == 0,
    }
