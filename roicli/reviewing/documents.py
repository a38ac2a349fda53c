"""The formats of findings, and the file that they go to."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from roicli.errors import check_choice
from roicli.files import Protected, check_output_file, is_device, locked
from roicli.results.records import Record, to_line
from roicli.reviewing.findings import Box, Finding, Review
from roicli.reviewing.report import html_report
from roicli.writing.documents import csv_header, csv_rows, json_array
from roicli.writing.journal import Journal
from roicli.writing.tables import table

_CORNERS = ("x1", "y1", "x2", "y2")
_SUGGESTED_CORNERS = tuple(f"suggested_{name}" for name in _CORNERS)
_CSV_HEADER = (
    "image", "kind", "confidence", "id", "label", *_CORNERS, "suggested_label",
    *_SUGGESTED_CORNERS, "duplicate_of",
)  # fmt: skip
_TABLE_ROWS = 50  # a terminal would show only the end of more, where the least certain ones are


def jsonl(review: Review) -> Iterator[bytes]:
    return (to_line(finding.record()) for finding in review.findings)


def csv_table(review: Review) -> Iterator[bytes]:
    def row(finding: Finding) -> Record:
        corners = zip(_CORNERS, finding.box or (), strict=False)
        suggested = zip(_SUGGESTED_CORNERS, finding.suggested_box or (), strict=False)
        return finding.record() | dict(corners) | dict(suggested)

    yield csv_header(_CSV_HEADER)
    yield csv_rows(list(map(row, review.findings)), _CSV_HEADER)


def text_table(review: Review) -> Iterator[bytes]:
    def corners(box: Box | None) -> str:
        return ",".join(f"{side:.0f}" for side in box or ())

    def row(own: Finding) -> tuple[object, ...]:
        mend = f"{own.suggested_label or ''} {corners(own.suggested_box)}".strip() or "remove"
        place = "" if own.id is None else own.id
        return (
            f"{own.confidence:.2f}",
            own.kind,
            own.image,
            place,
            own.label or "",
            corners(own.box),
            mend,
        )

    header = ("confidence", "kind", "image", "id", "label", "box", "suggestion")
    if review.findings:
        yield table(map(row, review.findings[:_TABLE_ROWS]), header, len(header)).encode()
    if (more := len(review.findings) - _TABLE_ROWS) > 0:
        yield f"... and {more:,} less certain, which the other formats hold\n".encode()


FORMATS: dict[str, Callable[[Review], Iterable[bytes]]] = {
    "jsonl": jsonl,
    "json": lambda review: json_array(jsonl(review)),
    "table": text_table,
    "csv": csv_table,
    "html": html_report,
}


def choose_format(name: str | None, output: Path | None) -> str:
    """The format called `name`, else the one that the output's suffix selects, else JSONL."""
    check_choice("format", name and name.lower(), list(FORMATS))
    suffix = output.suffix.lower()[1:] if output else ""
    by_suffix = "html" if suffix == "htm" else suffix if suffix in FORMATS else "jsonl"
    return name.lower() if name else by_suffix


@contextmanager
def writing_to(
    output: Path | None, name: str, read: Protected
) -> Iterator[Callable[[Review], None]]:
    """Refuses an output before the long work, and holds its lock. Yields what writes the review."""
    if output is None or is_device(output):

        def stream(review: Review) -> None:
            if output:
                with output.open("ab") as device:
                    device.writelines(FORMATS[name](review))

        yield stream
        return
    check_output_file(output)
    read.check(output)

    def write(review: Review) -> None:
        journal = Journal(output, lambda _: FORMATS[name](review), {"findings": name}, resume=False)
        journal.check_output_is_ours()
        journal.finish()

    with locked(output):
        Journal(output, iter, {}, resume=False).check_output_is_ours()
        yield write
