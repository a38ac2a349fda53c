"""Box files of every kind, for proposals, labels and detections alike."""

from roicli.reading.boxes.documents import any_rows, record_rows
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.named import plain_keys
from roicli.reading.boxes.rows import CONVENTIONS, BoxFile, BoxRows
from roicli.reading.boxes.text import guard_cell

__all__ = [
    "CONVENTIONS", "BoxFile", "BoxRows", "any_rows", "guard_cell", "plain_keys", "read_box_file",
    "record_rows",
]  # fmt: skip
