"""Text files, and what one cell of a table holds."""

import math
import re
from pathlib import Path

from charset_normalizer import from_bytes

from roicli.errors import InputError
from roicli.reporting import warn

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the last two are Excel's "Unicode text" and CSV
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_WHOLE = re.compile(r"(0|[1-9][0-9]{0,17})(\.0)?")  # pandas writes 1.0 beside gaps

_folders_in_1252: set[Path] = set()  # a folder of a thousand such files is worth one line


def read_text(path: Path) -> str:
    # The first that fits, not the likeliest: rows of numbers and names do not look like a language.
    fitting = from_bytes(
        path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    found = min(fitting, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if found is None or "\0" in str(found):
        raise InputError(f"{path}: not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    if found.encoding == "cp1252" and path.absolute().parent not in _folders_in_1252:
        _folders_in_1252.add(path.absolute().parent)
        warn(f"{path} is read as Windows-1252; if its letters come out wrong, save it as UTF-8")
    return str(found)


def guard_cell(text: str) -> str:
    """A leading quote stops spreadsheets from running a cell as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def as_text(cell: str) -> str:
    """Undoes `guard_cell`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def as_number(cell: str) -> float | None:
    try:
        return None if "_" in cell else float(cell.replace(",", "."))
    except ValueError:
        return None


def as_label(cell: str) -> int | str:
    """A whole number where nothing is lost by it, so 007 stays text."""
    whole = _WHOLE.fullmatch(cell)
    return int(whole[1]) if whole else as_text(cell)


def may_be_stem(word: str) -> bool:
    """Images' names have digits or folders in them, as labels seldom do."""
    return bool(re.search(r"[\d/\\]", word))


def count_numbers(cells: list[str]) -> int:
    return sum(as_number(cell) is not None for cell in cells)
