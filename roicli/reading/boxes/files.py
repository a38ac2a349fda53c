"""Chooses the reader for a box file."""

import re
from pathlib import Path

from roicli.errors import InputError
from roicli.reading.boxes.arrays import MAX_FILE_BYTES, read_matlab, read_numpy
from roicli.reading.boxes.documents import parse_document, parse_json
from roicli.reading.boxes.rows import BoxFile
from roicli.reading.boxes.text import parse_table, read_text
from roicli.reading.boxes.voc import read_voc
from roicli.reading.pickles import read_plain_pickle

BOX_SUFFIXES = (
    ".json",
    ".jsonl",
    ".csv",
    ".tsv",
    ".txt",
    ".npy",
    ".npz",
    ".mat",
    ".xml",
    ".pkl",
    ".pickle",
)
_JSON_START = re.compile(r'\s*(\{|\[\s*[\[\]{\d"-])')


def read_box_file(path: Path, box_format: str | None = None) -> BoxFile:
    origin, suffix = str(path), path.suffix.lower()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: over the limit of {MAX_FILE_BYTES >> 30} GB; split it")
        if suffix in (".npy", ".npz"):
            return read_numpy(path, box_format)
        if suffix == ".mat":
            return read_matlab(path, box_format)
        if suffix == ".xml":
            return BoxFile(read_voc(path))
        if suffix in (".pkl", ".pickle"):
            return parse_document(read_plain_pickle(path), origin, box_format)
        text = read_text(path)
        is_json = suffix in (".json", ".jsonl") or (
            suffix not in (".csv", ".tsv") and _JSON_START.match(text)
        )
        return (parse_json if is_json else parse_table)(text, origin, box_format)
    except RecursionError:
        raise InputError(f"{path}: nested too deeply to be a list of boxes") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
