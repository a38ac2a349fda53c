"""CSV, TSV and plain text, as people save and type them."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from roicli.errors import InputError
from roicli.reading.boxes.bare import bare_file, bare_rows
from roicli.reading.boxes.named import (
    IMAGE_FIELDS,
    SCORE_FIELDS,
    find_layout,
    first_spellings,
    named_file,
    plain_name,
)
from roicli.reading.boxes.rows import BoxFile, BoxRows
from roicli.reading.names import is_image_name

_SEPARATORS = ("\t", ";", ",", "|", " ")
# Each mark, how thousands look with it, and the separators beside which it may mean either.
_THOUSANDS = (
    (",", re.compile(r"[1-9]\d{0,2},\d{3}"), "\t,| "),
    (".", re.compile(r"[1-9]\d?\.\d{3}"), "\t;"),
)
_COORDINATE_WORD = re.compile(
    r"(?<![a-z])(c?[xywh]c?|[xy](min|max))(?![a-z])|box.?\d"
    r"|left|top|right|bottom|width|height|cent(er|re)",
    re.IGNORECASE,
)
# A spreadsheet writes #N/A or #DIV/0! where a number should be, and that row must not vanish.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z]+(/0)?[!?]$)")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")

Row = tuple[int, list[str]]


def read_text(path: Path) -> str:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8")
    return text


def guard_cell(text: str) -> str:
    """A leading quote stops spreadsheets from running a cell as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def parse_table(text: str, origin: str, box_format: str | None) -> BoxFile:
    try:
        separator = max(_SEPARATORS, key=lambda candidate: _evidence(text, candidate))
        rows = list(_rows(text, separator))
    except csv.Error as error:
        raise InputError(f"{origin}: {error}") from None
    _refuse_thousands(rows, separator, origin)
    if box_format == "yolo" and separator == " " and rows and rows[0][1][0].isdigit():
        rows = [(line, _around_polygon(cells)) for line, cells in rows]
    if rows and plain_name(rows[-1][1][0]) in ("total", "totals", "sum", "average", "mean"):
        raise InputError(
            f"{origin}: line {rows[-1][0]} looks like a spreadsheet's total; delete it"
        )
    for index, (line, cells) in enumerate(rows):
        if find_layout(names := [plain_name(cell) for cell in cells]):
            names = names[separator == " " and cells[0] == "#" :]  # as numpy.savetxt writes it
            return _with_header(names, _uncommented(rows[index + 1 :]), origin, box_format)
        numbers = sum(_number(cell) is not None for cell in cells)
        if _COMMENT.match(cells[0]):
            continue
        if numbers >= 4:
            if index and not box_format:
                _refuse_unknown_header(rows[index - 1], len(cells), separator, origin)
            empty_images = [
                row
                for row in rows[:index]
                if len(row[1]) == 1 and is_image_name(row[1][0]) and is_image_name(cells[0])
            ]
            return _without_header(_uncommented(rows[index:] + empty_images), origin, box_format)
        # What is skipped as a title must not be a box with a mistake in it.
        if (numbers and (2 * numbers > len(cells) or _number(cells[0]) is not None)) or (
            numbers >= 2 and is_image_name(cells[0])
        ):
            raise InputError(f"{origin}: line {line} is not a box of four numbers: {_shown(cells)}")
    if _uncommented(rows):
        raise InputError(f"{origin}: no boxes found; expected lines such as 10,20,110,220")
    return BoxFile(BoxRows(origin))


def _rows(text: str, separator: str) -> Iterator[Row]:
    if separator == " ":
        text = text.replace("\t", " ")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _uncommented(rows: list[Row]) -> list[Row]:
    return [
        (line, cells)
        for line, cells in rows
        if not _COMMENT.match(cells[0]) or is_image_name(cells[0])
    ]


def _evidence(text: str, separator: str) -> int:
    """How well the first lines read as boxes when split on `separator`."""
    return sum(
        8
        if find_layout([plain_name(cell) for cell in cells])
        else min(sum(_number(c) is not None for c in cells), 4)
        for _, cells in islice(_rows(text[:100_000], separator), 50)
    )


def _number(cell: str) -> float | None:
    try:
        return None if "_" in cell else float(cell.replace(",", "."))
    except ValueError:
        return None


def _refuse_thousands(rows: list[Row], separator: str, origin: str) -> None:
    for mark, pattern, separators in _THOUSANDS:
        marked = (
            (line, cell)
            for line, cells in (rows if separator in separators else ())
            for cell in cells
            if mark in cell and _number(cell) is not None
        )
        first = next(marked, None)
        if first and all(pattern.fullmatch(cell) for _, cell in chain([first], marked)):
            raise InputError(
                f"{origin}: line {first[0]}: {first[1]} could be thousands or decimals; save the "
                "numbers with no thousands separator, or with other than three decimals"
            )


def _refuse_unknown_header(above: Row, width: int, separator: str, origin: str) -> None:
    """A title is skipped. A header is not, because it may give the numbers another meaning."""
    line, cells = above
    # Between spaces, a title may have as many words as there are columns.
    fills_columns = len(cells) == width and (separator != " " or max(map(len, cells)) <= 2)
    if fills_columns or sum(bool(_COORDINATE_WORD.search(cell)) for cell in cells) >= 3:
        raise InputError(
            f"{origin}: line {line}: the columns {_shown(cells)} do not name a box; "
            "call them x1,y1,x2,y2 or x,y,w,h, or pass --box-format"
        )


def _around_polygon(cells: list[str]) -> list[str]:
    """YOLO's class, points and perhaps a score become the class, the points' box and the score."""
    end = len(cells) - (1 - len(cells) % 2)
    points = [number for cell in cells[1:end] if (number := _number(cell)) is not None]
    is_tracked_box = len(cells) == 7 and cells[6].isdigit() and cells[6] != "0"
    if len(points) < max(end - 1, 6) or is_tracked_box or not all(abs(x) < 2 for x in points):
        return cells
    (left, right), (top, bottom) = ((min(axis), max(axis)) for axis in (points[::2], points[1::2]))
    box = ((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)
    return [cells[0], *map(str, box), *cells[end:]]


def _text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _label(cell: str) -> int | str:
    whole = re.fullmatch(r"(0|[1-9][0-9]{0,17})(\.0)?", cell)  # pandas writes 1.0 beside gaps
    return int(whole[1]) if whole else _text(cell)


def _with_header(names: list[str], rows: list[Row], origin: str, box_format: str | None) -> BoxFile:
    layout = find_layout(names)
    assert layout is not None
    if twice := [name for name in layout[1] if names.count(name) > 1]:
        raise InputError(f"{origin}: two columns are called {twice[0]}")
    numeric = {*layout[1], *SCORE_FIELDS, "width", "height"}
    items: list[dict[str, Any]] = []
    lines = []
    for line, cells in rows:
        if len(cells) > len(names):
            raise InputError(
                f"{origin}: line {line} has {len(cells)} fields, but the header has {len(names)}"
            )
        if (
            cells[0][:1].isdigit() or [plain_name(cell) for cell in cells] != names
        ):  # joined files repeat it
            item: dict[str, Any] = dict.fromkeys(layout[1])
            for name, cell in zip(names, cells, strict=False):
                if cell:
                    number = _number(cell) if name in numeric else None
                    item[name] = _label(cell) if number is None else number
            items.append(item)
            lines.append(line)
    if not items and set(names) & set(IMAGE_FIELDS):
        return BoxFile()
    return named_file(items, origin, box_format, lines)


def _without_header(rows: list[Row], origin: str, box_format: str | None) -> BoxFile:
    """Numbers, perhaps after an image's name and before a label, as in keras-frcnn's lists."""
    first = rows[0][1]
    indexed = not first[0]
    if len(rows) > 1 and first[indexed:] == [str(column) for column in range(len(first) - indexed)]:
        if not indexed:
            raise InputError(
                f"{origin}: line {rows[0][0]} could be a box or the columns' numbers; start with "
                "the line x1,y1,x2,y2"
            )
        rows = [(line, cells[1:]) for line, cells in rows[1:]]  # pandas numbered rows and columns
        first = rows[0][1]
    keyed = _number(first[0]) is None
    labelled = len(first) - keyed > 4 and (
        (keyed and len(first) == 6 and first[5].isdigit()) or _number(first[-1]) is None
    )
    if keyed and not (labelled or is_image_name(first[0])):
        raise InputError(
            f"{origin}: line {rows[0][0]}: is {first[0]!r:.40} an image or a label? "
            "Add a header such as label,x1,y1,x2,y2"
        )
    groups: dict[str, list[tuple[int, list[Any], int | str]]] = defaultdict(list)
    spelling = first_spellings()
    for line, cells in rows:
        group = groups[spelling(_text(cells[0])) if keyed else ""]
        if keyed and len(cells) == 1 and is_image_name(cells[0]):
            continue
        numbers = [_number(cell) for cell in cells[keyed : len(cells) - labelled]]
        if len(cells) != len(first) or None in numbers:
            raise InputError(
                f"{origin}: line {line} is not a box like the first one: {_shown(cells)}"
            )
        group.append((line, numbers, _label(cells[-1])))

    def columns(image: str) -> dict[str, Any]:
        lines, matrix, labels = ([row[part] for row in groups[image]] for part in range(3))
        return {"matrix": matrix, "lines": lines, "label": labels if labelled else None}

    if not keyed:
        return bare_file(origin=origin, box_format=box_format, **columns(""))
    return BoxFile(
        by_image={
            image: bare_rows(origin=origin, box_format=box_format, **columns(image))
            for image in groups
        }
    )


def _shown(cells: list[str]) -> str:
    return ",".join(cells)[:80]
