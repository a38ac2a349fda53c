"""How the library tells what it is doing without printing.

Notes and warnings go to the `roicli` logger. Progress goes nowhere until a display is set, which
only the command line does.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Advance = Callable[..., None]
Display = Callable[[str, int | None, int], AbstractContextManager[Advance]]

logger = logging.getLogger("roicli")
logger.addHandler(logging.NullHandler())
_display: ContextVar[Display | None] = ContextVar("display", default=None)


def note(message: str) -> None:
    logger.info(message)


def warn(message: str) -> None:
    logger.warning(message)


def error(message: str) -> None:
    """For one input that failed while the rest goes on."""
    logger.error(message)


@contextmanager
def progress_shown_by(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def is_progress_shown() -> bool:
    return _display.get() is not None


def progress(title: str, total: int | None, done: int = 0) -> AbstractContextManager[Advance]:
    """A block of `total` steps. It yields `advance(note="")`, to call after each."""
    display = _display.get()
    return display(title, total, done) if display else nullcontext(lambda note="": None)


def track(items: Iterable[Item], title: str, total: int | None = None) -> Iterator[Item]:
    """The items, as steps of a progress block. `total` is for those that have no length."""
    with progress(title, len(items) if isinstance(items, Sized) else total) as advance:
        for item in items:
            yield item
            advance()
