"""CSV, TSV, plain text and spreadsheets, as people save and type them.

A line is left out only if it is blank, a comment or a title. Any other is a row or a mistake.
"""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, takewhile
from typing import NamedTuple

from roicli.errors import InputError
from roicli.reading.boxes.fields import COORDINATES, EXTRA_FIELDS, find_layout, plain_name
from roicli.reading.boxes.text import as_number, count_numbers
from roicli.reading.names import is_image_name

NO_BOXES = "no boxes found; expected lines such as 10,20,110,220"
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
_ERROR_CELL = re.compile(r"#N/A|#[A-Z]+(/0)?[!?]")  # a spreadsheet's, where a number should be
_NARROW_CELL = re.compile(r"#{2,}")  # a number in too narrow a column


class Row(NamedTuple):
    line: int
    cells: list[str]

    def __str__(self) -> str:
        return ",".join(self.cells)[:80]

    def numbers(self) -> list[float] | None:
        """The cells, if all are numbers."""
        numbers = [number for cell in self.cells if (number := as_number(cell)) is not None]
        return numbers if len(numbers) == len(self.cells) else None

    def label_and_numbers(self) -> tuple[str, list[float]]:
        """The words in front, unless they are an image's name, and the numbers after them."""
        words = list(takewhile(lambda cell: as_number(cell) is None, self.cells))
        label, numbers = " ".join(words), Row(self.line, self.cells[len(words) :]).numbers()
        return "" if is_image_name(label) else label, numbers or []


class Table(NamedTuple):
    """`header` holds plain names, if they name a box. A line of other names is `unknown_header`."""

    rows: list[Row]
    header: list[str] | None = None
    unknown_header: Row | None = None


def parse_table(text: str, origin: str) -> Table:
    start = text[:100_000]
    candidates = [mark for mark in _SEPARATORS if mark in start or mark == " "]
    separator = max(candidates, key=lambda mark: _evidence(start, mark))
    # A made-up last row shows a quote that stays open to the end, which swallows it too.
    rows = list(_split(f"{text}\n{separator.join('0000')}", separator))
    if '"' in text:
        _refuse_open_quote(rows, separator, origin)
    if rows.pop().cells != ["0"] * 4:
        raise InputError(f"{origin}: a line is too long to be a box")
    return _table(rows, separator, origin)


def sheet_table(sheets: Mapping[str, Sequence[Sequence[object]]], origin: str) -> Table:
    """The one sheet that holds boxes. Others may hold notes."""
    filled = {
        title: [
            Row(line, cells)
            for line, values in enumerate(sheet, start=1)
            if (cells := _trimmed(["" if value is None else str(value) for value in values]))
        ]
        for title, sheet in sheets.items()
    }
    with_boxes = [
        title for title, rows in filled.items() if any(_likeness(row) >= 4 for row in rows)
    ]
    if len(with_boxes) > 1:
        raise InputError(
            f"{origin}: the sheets {with_boxes[0]} and {with_boxes[1]} both hold boxes; keep one"
        )
    rows = filled[with_boxes[0]] if with_boxes else max(filled.values(), key=len, default=[])
    return _table(rows, ",", origin)


def _split(text: str, separator: str) -> Iterator[Row]:
    if separator == " ":
        text = text.replace("\t", " ")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            if cells := _trimmed(raw):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error:  # a cell grew beyond the reader's limit: pass the rest on, to be refused
        yield Row(line, ["".join(islice(io.StringIO(text, newline=None), line - 1, None))])


def _trimmed(raw: list[str]) -> list[str]:
    cells = [cell.strip() for cell in raw]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _evidence(text: str, separator: str) -> int:
    """How well the first lines read as boxes when split on `separator`."""
    return sum(map(_likeness, islice(_split(text, separator), 50)))


def _likeness(row: Row) -> int:
    numbers = count_numbers(row.cells)
    return 8 if len(row.cells) >= numbers + 4 and _header(row) else min(numbers, 4)


def _header(row: Row) -> list[str] | None:
    names = [plain_name(cell) for cell in row.cells]
    return names if find_layout(names) else None


def _table(rows: list[Row], separator: str, origin: str) -> Table:
    """Finds where the boxes start: below a header, or at the first line with four numbers."""
    while rows and not any(cells[0] for _, cells in rows):  # an empty first column
        rows = [Row(line, cells[1:]) for line, cells in rows]
    _refuse_thousands(rows, separator, origin)
    if rows and _ends_in_total(rows):
        raise InputError(
            f"{origin}: line {rows[-1].line} looks like a spreadsheet's total; delete it"
        )
    starts_with_number = any(as_number(cells[0]) is not None for _, cells in rows[:100])
    for index, row in enumerate(rows):
        if header := _header(row):
            header = header[separator == " " and row.cells[0] == "#" :]  # numpy.savetxt's
            body = _uncommented(rows[index + 1 :], separator, header[0] in COORDINATES)
            return Table(body, header)
        if _is_comment(row.cells, separator, starts_with_number or len(row.cells) <= 4):
            continue
        if count_numbers(row.cells) >= 4:
            above = rows[index - 1] if index else None
            is_header = above and _names_columns(above, len(row.cells), separator)
            empty_images = filter(_names_image, rows[:index]) if is_image_name(row.cells[0]) else ()
            body = _uncommented([*rows[index:], *empty_images], separator, starts_with_number)
            return Table(body, unknown_header=above if is_header else None)
        if _is_spoilt_box(row.cells):
            raise InputError(f"{origin}: line {row.line} is not a box of four numbers: {row}")
    if _uncommented(rows, separator, starts_with_number=True):
        raise InputError(f"{origin}: {NO_BOXES}")
    return Table([])


def _ends_in_total(rows: list[Row]) -> bool:
    """In a column of labels, as of a receipt's fields, the numbers must bear the word out."""
    *above, (_, last) = rows
    if plain_name(last[0]) not in ("total", "totals", "sum", "average", "mean"):
        return False
    header = next(filter(None, map(_header, above)), [""])
    if header[0] not in EXTRA_FIELDS["label"] or count_numbers(last) < 4:
        return True

    def sums_up(column: int) -> bool:
        cells = (cell for row in above for cell in row.cells[column : column + 1])
        numbers = [number for cell in cells if (number := as_number(cell)) is not None]
        stated = as_number(last[column]) or 0
        return bool(numbers) and any(abs(sum(numbers) / n - stated) < 1 for n in (1, len(numbers)))

    return all(sums_up(at) for at, name in enumerate(header[: len(last)]) if name in COORDINATES)


def _uncommented(rows: list[Row], separator: str, starts_with_number: bool) -> list[Row]:
    return [row for row in rows if not _is_comment(row.cells, separator, starts_with_number)]


def _is_comment(cells: list[str], separator: str, starts_with_number: bool) -> bool:
    """Ids (#1), colours (#ff0000), file names and spoilt numbers (####) start with # too."""
    first = cells[0]
    if not first.startswith("#") or _ERROR_CELL.fullmatch(first):
        return False
    if first.startswith(("# ", "## ", "### ")) or (first == "#" and separator == " "):
        return True
    if starts_with_number and as_number(first[1:]) is not None:
        return True  # a row that was switched off
    numbers = count_numbers(cells) + sum(bool(_NARROW_CELL.fullmatch(cell)) for cell in cells[1:])
    return not is_image_name(first) and numbers < (3 if separator == " " else 2)


def _names_image(row: Row) -> bool:
    return len(row.cells) == 1 and is_image_name(row.cells[0])


def _is_spoilt_box(cells: list[str]) -> bool:
    """What is skipped as a title must not be a box with a mistake in it."""
    numbers = count_numbers(cells)
    return (
        2 * numbers > len(cells)
        or as_number(cells[0]) is not None
        or (numbers >= 2 and (is_image_name(cells[0]) or cells[0].startswith("#")))
        or bool(_ERROR_CELL.fullmatch(cells[0]) or _NARROW_CELL.fullmatch(cells[0]))
    )


def _names_columns(above: Row, width: int, separator: str) -> bool:
    """A title is skipped. A header is not, because it may give the numbers another meaning."""
    cells = above.cells
    # Between spaces, a title may have as many words as there are columns.
    fills_columns = len(cells) == width and (separator != " " or max(map(len, cells)) <= 2)
    is_switched_off = cells[0].startswith("#") and count_numbers(cells) >= 3
    return not is_switched_off and (
        fills_columns or sum(bool(_COORDINATE_WORD.search(cell)) for cell in cells) >= 3
    )


def _refuse_open_quote(rows: list[Row], separator: str, origin: str) -> None:
    """A quoted note may span lines, but not lines that are boxes."""
    for line, cells in rows:
        spanning = (cell for cell in cells if "\n" in cell or "\r" in cell)
        parts = (part.split(separator) for cell in spanning for part in cell.splitlines())
        if any(count_numbers(part) >= 4 for part in parts):
            raise InputError(f'{origin}: line {line} opens a quote (") and does not close it')


def _refuse_thousands(rows: list[Row], separator: str, origin: str) -> None:
    for mark, pattern, separators in _THOUSANDS:
        marked = (
            (line, cell)
            for line, cells in (rows if separator in separators else ())
            for cell in cells
            if mark in cell and as_number(cell) is not None
        )
        first = next(marked, None)
        if first and all(pattern.fullmatch(cell) for _, cell in chain([first], marked)):
            raise InputError(
                f"{origin}: line {first[0]}: {first[1]} could be thousands or decimals; save the "
                "numbers with no thousands separator, or with other than three decimals"
            )
