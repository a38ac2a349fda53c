"""Named columns: a table with a header, or JSON objects that are each a box."""

import functools
from collections import Counter
from typing import Any

from roicli.errors import InputError
from roicli.reading.boxes.fields import (
    EXTRA_FIELDS,
    FRAME_FIELDS,
    IMAGE_FIELDS,
    ROTATION_FIELDS,
    SIZE_FIELDS,
    find_layout,
    has_box,
    plain_keys,
    plain_name,
)
from roicli.reading.boxes.items import as_items, named_file, plain_objects
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import (
    BoxFile,
)
from roicli.reading.boxes.tables import Table
from roicli.reading.boxes.text import as_label, as_number
from roicli.reading.names import is_image_name

_NUMERIC = {*EXTRA_FIELDS["score"], *ROTATION_FIELDS, *(n for pair in SIZE_FIELDS for n in pair)}
_MEANINGFUL = {*IMAGE_FIELDS, *FRAME_FIELDS, *(n for own in EXTRA_FIELDS.values() for n in own)}


def claims(file: Content) -> bool:
    if isinstance(file.data, Table):
        return file.data.header is not None
    return file.first is not None and has_box(file.first)


def read(file: Content) -> BoxFile:
    data, origin = file.data, file.origin
    if isinstance(data, Table):
        items, lines = table_items(data, origin)
        if not items and set(data.header or ()) & set(IMAGE_FIELDS):
            return BoxFile()
        return named_file(items, origin, file.box_format, lines)
    if isinstance(data, dict):
        return named_file(as_items(plain_keys(data)), origin, file.box_format)
    return named_file(plain_objects(data, origin), origin, file.box_format)


def table_items(table: Table, origin: str) -> tuple[list[dict[str, Any]], list[int]]:
    """The rows below a header as objects, and their lines."""
    names = table.header or []
    layout = find_layout(names)
    assert layout is not None
    for name, count in Counter(names).items():
        if count > 1 and (name in layout.fields or name in _MEANINGFUL):
            raise InputError(f"{origin}: two columns are called {name}")
    label = functools.cache(as_label)
    is_numeric = [name in layout.fields or name in _NUMERIC for name in names]
    starts_with_images = any(is_image_name(cells[0]) for _, cells in table.rows[:1])
    items, lines = [], []
    for line, cells in table.rows:
        if len(cells) > len(names):
            raise InputError(
                f"{origin}: line {line} has {len(cells)} fields, but the header has {len(names)}"
            )
        if len(cells) == 1 and starts_with_images and not is_image_name(cells[0]):
            raise InputError(f"{origin}: line {line} is neither a box nor an image: {cells[0]:.60}")
        item: dict[str, Any] = dict.fromkeys(layout.fields)
        for name, numeric, cell in zip(names, is_numeric, cells, strict=False):
            if cell:
                number = as_number(cell) if numeric else None
                item[name] = label(cell) if number is None else number
        is_text = isinstance(item[layout.fields[0]], str)
        if not (is_text and list(map(plain_name, cells)) == names):  # joined files repeat it
            items.append(item)
            lines.append(line)
    return items, lines
