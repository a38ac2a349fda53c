"""Box files of every kind, for proposals, labels and detections alike.

`opening` turns a file into plain data, `files` finds its format in the table of `formats/`, and
that gives `rows`: each image's numbers, which become pixels once the image's size is known.
A format gets there through `items` if its fields have names, and else through `matrices`.
"""

from roicli.reading.boxes.fields import plain_keys
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.formats.records import any_rows, record_rows
from roicli.reading.boxes.opening import unique_keys
from roicli.reading.boxes.rows import CONVENTIONS, BoxFile, BoxRows
from roicli.reading.boxes.text import guard_cell

__all__ = [
    "CONVENTIONS", "BoxFile", "BoxRows", "any_rows", "guard_cell", "plain_keys", "read_box_file",
    "record_rows", "unique_keys",
]  # fmt: skip
