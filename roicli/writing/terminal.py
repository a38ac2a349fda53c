"""What a person reads: tables on stdout; messages and progress on stderr."""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from roicli import reporting
from roicli.errors import with_flags
from roicli.text import printable

Item = TypeVar("Item")


def say(message: object) -> None:
    print(printable(with_flags(message)), file=sys.stderr, flush=True)


def warn(message: object) -> None:
    say(f"warning: {message}")


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        (warn if record.levelno >= logging.WARNING else say)(record.getMessage())


@contextmanager
def showing_reports() -> Iterator[None]:
    """Puts the library's notes, warnings and progress on stderr."""
    logger, handler = reporting.logger, _Messages()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with reporting.progress_shown_by(progress):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def table(rows: Sequence[Sequence[object]], header: Sequence[str], left_columns: int = 1) -> str:
    """Text columns first, then numbers, aligned by their width on a terminal."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column < left_columns else gap + cell

    return "".join(
        "  ".join(padded(*cell) for cell in enumerate(row)).rstrip() + "\n" for row in cells
    )


def detection_tables(lines: Iterable[bytes]) -> Iterator[bytes]:
    for record in map(json.loads, lines):
        title = printable(record["image"]) + (
            f" frame {record['frame']}" if "frame" in record else ""
        )
        if "error" in record:
            text = f"{title}: failed\n"
        elif found := record["detections"]:
            rows = [
                ("", d["label"], f"{d['score']:.3f}", *(f"{x:.1f}" for x in d["box"]), d["index"])
                for d in found
            ]
            header = ("", "label", "score", "x1", "y1", "x2", "y2", "index")
            text = f"{title} ({record['width']}x{record['height']})\n{table(rows, header, 2)}"
        else:
            text = f"{title}: nothing found\n"
        yield text.encode()


@contextmanager
def progress(
    title: str, total: int | None, done: int = 0, shown: bool = True
) -> Iterator[Callable[..., None]]:
    """Yields `advance(note="")`. The bar shows only on a terminal."""
    if not (shown and sys.stderr.isatty()):
        yield lambda note="": None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn(title, markup=False),
        bars.BarColumn(20),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[rate]}"),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
    )
    console = Console(stderr=True, soft_wrap=True)
    with bars.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("", total=total, completed=done, rate="", note="")

        def advance(note: str = "") -> None:
            bar.advance(task)
            bar.update(task, rate=f"{bar.tasks[0].speed or 0:.1f}/s", note=note)

        yield advance


def track(items: Sequence[Item], title: str) -> Iterator[Item]:
    with progress(title, len(items)) as advance:
        for item in items:
            yield item
            advance()
