"""From a file's bytes to plain data, which says nothing yet about what its numbers mean."""

import io
import json
import re
import warnings
import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.fields import LIST_FIELDS, plain_keys
from roicli.reading.boxes.tables import Table, parse_table, sheet_table
from roicli.reading.boxes.text import read_text
from roicli.reading.boxes.yolo_project import YoloProject
from roicli.reading.pickles import read_plain_pickle

MAX_FILE_BYTES = 4 << 30
_JSON_START = re.compile(r'\s*(\{|\[\s*[\[\]{\d"-])')
_DAMAGE = (
    ValueError, TypeError, LookupError, EOFError, OSError, MemoryError, SyntaxError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip

Use = Literal["proposals", "labels", "detections"]


@dataclass(frozen=True)
class Content:
    """An opened file, and what the user has said about it.

    `data` is a `Table`, an XML element, `Variables`, or arrays, lists and mappings. `project` is
    the YOLO dataset that the file lies in.
    """

    data: Any
    origin: str
    box_format: str | None
    use: Use
    project: YoloProject | None

    @property
    def bare_table(self) -> Table | None:
        """The data, if it is rows under no header."""
        is_bare = isinstance(self.data, Table) and not self.data.header and self.data.rows
        return self.data if is_bare else None

    @cached_property
    def first(self) -> dict[str, Any] | None:
        """The mapping that the data is or starts with, under plain keys."""
        first = self.data[0] if isinstance(self.data, list | tuple) and self.data else self.data
        return plain_keys(first) if isinstance(first, dict) else None

    @cached_property
    def objects(self) -> list[dict[Any, Any]]:
        """The data, if it is one mapping or a list of them, and so may be a tool's export.

        A record with a plain list of boxes is not, whatever other fields it has.
        """
        if self.first is None or not self.first.keys().isdisjoint(LIST_FIELDS):
            return []
        entries = self.data if isinstance(self.data, list | tuple) else [self.data]
        return list(entries) if all(isinstance(entry, dict) for entry in entries) else []


class Variables(NamedTuple):
    """What a MATLAB file holds."""

    by_name: dict[str, Any]


def open_file(path: Path) -> Any:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_FILE_BYTES >> 30} GB; split it")
    return _OPENERS.get(path.suffix.lower(), _any_text)(path)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Left to itself, Python would keep only the last value of a repeated key."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key!r:.80} has two entries in one object; join them")
    return mapping


def _any_text(path: Path) -> Any:
    text = read_text(path)
    return (_parse_json if _JSON_START.match(text) else parse_table)(text, str(path))


def _table(path: Path) -> Table:
    return parse_table(read_text(path), str(path))


def _json(path: Path) -> Any:
    return _parse_json(read_text(path), str(path))


def _parse_json(text: str, origin: str) -> Any:
    """One document, or a list of those on each line."""
    decode = json.JSONDecoder(object_pairs_hook=unique_keys).decode
    try:
        return decode(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and text.strip():
            raise InputError(
                f"{origin}: line {error.lineno} is not valid JSON: {error.msg}"
            ) from None
    except ValueError as error:
        raise InputError(f"{origin}: {error}") from None
    documents = []
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            documents += [decode(line)] if line.strip() else []
        except ValueError as error:
            reason = getattr(error, "msg", error)
            raise InputError(f"{origin}: line {number} is not valid JSON: {reason}") from None
    return documents


def _xml(path: Path) -> ElementTree.Element:
    """With tags in lower case and without namespaces."""
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path}: not valid XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _numpy(path: Path) -> Any:
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(stored, np.ndarray):
            with stored:
                _check_unpacked_size(stored.zip, path)
                return {name: stored[name] for name in stored.files if name != "features"}
        if names := stored.dtype.names:
            return [dict(zip(names, row, strict=True)) for row in stored.ravel().tolist()]
        return np.array(stored)
    except _DAMAGE as error:
        raise InputError(
            f"{path}: not a NumPy file of plain numbers; save a float (N,4) array"
        ) from error


def _matlab(path: Path) -> Variables:
    from scipy.io.matlab import MatReadError, loadmat

    try:
        stored = loadmat(path)
    except NotImplementedError:
        raise InputError(f"{path}: MATLAB 7.3 files are not read; save it with -v7") from None
    except (MatReadError, *_DAMAGE) as error:
        raise InputError(f"{path}: not a whole MATLAB file") from error
    return Variables({name: value for name, value in stored.items() if not name.startswith("__")})


def _workbook(path: Path) -> Table:
    import openpyxl

    sheets = {}
    try:
        with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):  # about styles
            _check_unpacked_size(zipfile.ZipFile(stream), path)
            for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs state too few rows
                sheets[sheet.title] = list(sheet.iter_rows(values_only=True))
    except _DAMAGE as error:
        raise InputError(f"{path}: not a whole Excel workbook; save it again as .xlsx") from error
    return sheet_table(sheets, str(path))


def _check_unpacked_size(archive: zipfile.ZipFile, path: Path) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
        raise InputError(f"{path}: unpacks to over {MAX_FILE_BYTES >> 30} GB")


_OPENERS = {
    ".json": _json,
    ".jsonl": _json,
    ".csv": _table,
    ".tsv": _table,
    ".txt": _any_text,
    ".xlsx": _workbook,
    ".npy": _numpy,
    ".npz": _numpy,
    ".mat": _matlab,
    ".xml": _xml,
    ".pkl": read_plain_pickle,
    ".pickle": read_plain_pickle,
}
BOX_SUFFIXES = tuple(_OPENERS)
