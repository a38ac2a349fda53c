"""Messages and progress on stderr, for the command line."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from roicli import reporting
from roicli.errors import with_flags
from roicli.text import printable


def say(message: object) -> None:
    print(printable(with_flags(message)), file=sys.stderr, flush=True)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        say(kind + record.getMessage())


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


@contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(note="")`. The bar shows only on a terminal, and not for one step."""
    if total == 1 or not sys.stderr.isatty():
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
