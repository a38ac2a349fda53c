"""One suspected mistake, and the JSONL in which findings are kept."""

import io
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from roicli.errors import InputError, UsageError
from roicli.reading.boxes.text import read_text
from roicli.reading.examples import Dataset, Example
from roicli.results.records import Record

Kind = Literal["wrong-label", "not-an-object", "loose", "missing", "duplicate"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Box = tuple[float, float, float, float]

_OF_A_BOX = ("id", "box", "label")
_NEEDED = {
    "wrong-label": (*_OF_A_BOX, "suggested_label"),
    "not-an-object": _OF_A_BOX,
    "loose": (*_OF_A_BOX, "suggested_box"),
    "missing": ("suggested_box", "suggested_label"),
    "duplicate": _OF_A_BOX,
}


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    """`id`, `box` and `label` are a box as it is now. `checksum` is that of the image's labels."""

    image: str
    kind: Kind
    confidence: float | None = None
    id: int | str | None = None
    box: Box | None = None
    label: str | None = None
    suggested_box: Box | None = None
    suggested_label: str | None = None
    duplicate_of: int | str | None = None
    checksum: str | None = None

    def __post_init__(self) -> None:
        if lacking := [name for name in _NEEDED[self.kind] if getattr(self, name) is None]:
            raise ValueError(f"the kind {self.kind} needs {' and '.join(lacking)}")

    def record(self) -> Record:
        fields = msgspec.structs.asdict(self).items()
        return {k: list(v) if isinstance(v, tuple) else v for k, v in fields if v is not None}


@dataclass(frozen=True)
class Review:
    """The findings, most certain first, and what a report shows beside them.

    `trusted` has a few of each class's surest boxes. `too_few` are the classes that could not be
    judged, and `failed` counts the images that could not be read.
    """

    dataset: Dataset
    findings: list[Finding]
    trusted: dict[str, list[tuple[Example, Box]]]
    too_few: list[str]
    failed: int = 0


def as_box(corners: Any) -> Box:
    left, top, right, bottom = (round(float(side), 2) for side in corners)
    return left, top, right, bottom


def labels_checksum(example: Example, classes: Sequence[str]) -> str:
    """Tells whether a finding was made from these labels, even one about a box that they lack."""
    labels = [example.boxes.round(2).tolist(), [classes[label - 1] for label in example.labels]]
    return f"{zlib.crc32(json.dumps(labels).encode()):08x}"


def read_findings(path: Path) -> Iterator[tuple[str, Finding]]:
    """Each finding of a JSONL or JSON file, with its place for messages."""
    try:
        text = read_text(path)
    except InputError as error:
        raise UsageError(str(error)) from error
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    is_array = text.lstrip().startswith("[")
    for number, line in enumerate([text] if is_array else io.StringIO(text, newline=None), start=1):
        try:
            parsed = json.loads(line) if line.strip() else []
        except (ValueError, RecursionError) as error:
            number += getattr(error, "lineno", 1) - 1 if is_array else 0
            raise UsageError(
                f"{path}: line {number} is not JSON; expected a whole finding on each line"
            ) from None
        if isinstance(parsed, list):
            yield from listed_findings(parsed, str(path))
        else:
            yield _checked(parsed, f"{path}: line {number}")


def listed_findings(records: Iterable[Any], origin: str) -> Iterator[tuple[str, Finding]]:
    return (_checked(record, f"{origin}: row {row}") for row, record in enumerate(records))


def _checked(record: Any, place: str) -> tuple[str, Finding]:
    if isinstance(record, dict):  # pandas writes 17.0 in a column that has gaps
        ids = ((name, record.get(name)) for name in ("id", "duplicate_of"))
        record = record | {k: int(v) for k, v in ids if isinstance(v, float) and v.is_integer()}
    try:
        return place, msgspec.convert(record, Finding)
    except msgspec.ValidationError as error:
        raise UsageError(f"{place} is not a finding: {error}") from None
