"""Open Images' CSV: corners as shares of the image, and classes by codes such as /m/01yrx."""

import csv
import io
from dataclasses import replace
from pathlib import Path

from roicli.reading.boxes.formats.named import table_items
from roicli.reading.boxes.items import named_file
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile
from roicli.reading.boxes.tables import Table
from roicli.reading.boxes.text import as_number, read_text

_CORNERS = ("xmin", "xmax", "ymin", "ymax")


def claims(file: Content) -> bool:
    """Some tools keep the header and write pixels; those are only named columns."""
    table = file.data
    header = (table.header or []) if isinstance(table, Table) else []
    if not {"imageid", "labelname", *_CORNERS} <= set(header):
        return False
    columns = [header.index(name) for name in _CORNERS]
    cells = (cell for _, own in table.rows[:1000] for at in columns for cell in own[at : at + 1])
    return all((as_number(cell) or 0) < 2 for cell in cells)


def read(file: Content) -> BoxFile:
    items, lines = table_items(file.data, file.origin)
    if not items:
        return BoxFile()
    names = _class_names(Path(file.origin).absolute().parent)
    for item in items:
        item["label"] = names.get(item.get("labelname", ""))
    found = named_file(items, file.origin, file.box_format or "xyxy-norm", lines)
    return replace(found, has_ids=False)  # ImageID is the file's stem, not a number of COCO's


def _class_names(folder: Path) -> dict[str, str]:
    """From the descriptions that come with the dataset, or that FiftyOne keeps in metadata/."""
    paths = [*folder.glob("*class-descriptions*.csv"), *folder.parent.glob("metadata/classes.csv")]
    rows = (row for path in sorted(paths) for row in csv.reader(io.StringIO(read_text(path))))
    return {row[0]: row[1] for row in rows if len(row) == 2}
