"""Rows of bare numbers, perhaps after an image's name and before a label."""

from collections import defaultdict
from typing import Any

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.fields import first_spellings
from roicli.reading.boxes.matrices import bare_file, bare_rows, starts_with_score
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile, BoxRows, are_shares
from roicli.reading.boxes.tables import Row, Table
from roicli.reading.boxes.text import as_label, as_number, as_text, may_be_stem
from roicli.reading.names import is_image_name


def claims(file: Content) -> bool:
    return isinstance(file.data, Table | list | tuple | np.ndarray)


def read(file: Content) -> BoxFile:
    data, origin, box_format = file.data, file.origin, file.box_format
    if not isinstance(data, Table):
        return bare_file(data, origin, box_format)
    if not data.rows:
        return BoxFile(BoxRows(origin))
    if (above := data.unknown_header) and not box_format:
        raise InputError(
            f"{origin}: line {above.line}: the columns {above} do not name a box; "
            "call them x1,y1,x2,y2 or x,y,w,h, or pass `box_format=`"
        )
    return _from_text(_without_pandas_numbers(data.rows, origin), origin, box_format)


def _without_pandas_numbers(rows: list[Row], origin: str) -> list[Row]:
    """Left to itself, pandas numbers the columns in the first line, and the rows in front."""
    line, first = rows[0]
    indexed = not first[0]
    if len(rows) == 1 or first[indexed:] != [str(n) for n in range(len(first) - indexed)]:
        return rows
    if not indexed:
        raise InputError(
            f"{origin}: line {line} could be a box or the columns' numbers; start with the line "
            "x1,y1,x2,y2"
        )
    return [Row(line, cells[1:] or [""]) for line, cells in rows[1:]]


def _from_text(rows: list[Row], origin: str, box_format: str | None) -> BoxFile:
    """The first row says whether there are names and labels, as in keras-frcnn's lists."""
    first = rows[0].cells
    keyed = as_number(first[0]) is None
    ends_in_word = len(first) - keyed > 4 and as_number(first[-1]) is None
    labelled = ends_in_word or (keyed and len(first) == 6 and first[5].isdigit())
    is_stem = ends_in_word or (labelled and may_be_stem(first[0]))
    if keyed and not is_image_name(first[0]) and (first[0].startswith("#") or not is_stem):
        raise InputError(
            f"{origin}: line {rows[0].line}: is {first[0]!r:.40} an image or a label? "
            "Add a header such as label,x1,y1,x2,y2"
        )
    if keyed and labelled and not box_format:
        _question_label(rows, origin)
    groups: dict[str, dict[str, Any]] = defaultdict(lambda: {"matrix": [], "lines": []})
    spelling = first_spellings()
    for row in rows:
        line, cells = row
        group = groups[spelling(as_text(cells[0])) if keyed else ""]
        if keyed and len(cells) == 1 and is_image_name(cells[0]):
            continue
        numbers = list(map(as_number, cells[keyed : len(cells) - labelled]))
        if len(cells) != len(first) or None in numbers:
            raise InputError(f"{origin}: line {line} is not a box like the first one: {row}")
        group["matrix"].append(numbers)
        group["lines"].append(line)
        if labelled:
            group.setdefault("label", []).append(as_label(cells[-1]))
    if not keyed:
        return bare_file(origin=origin, box_format=box_format, **groups[""])
    return BoxFile(
        by_image={
            image: bare_rows(origin=origin, box_format=box_format, **group)
            for image, group in groups.items()
        }
    )


def _question_label(rows: list[Row], origin: str) -> None:
    """After an image's name, a box and a class may really be a score and a box."""
    found = [Row(line, cells[1:]).numbers() for line, cells in rows if len(cells) == 6]
    if found and None not in found:
        numbers = np.array(found)
        if starts_with_score(numbers) and not are_shares(numbers[:, :4]):
            raise InputError(
                f"{origin}: a score seems to come before the box; add a header that names the "
                "columns, such as image,score,x1,y1,x2,y2"
            )
