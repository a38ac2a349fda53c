"""Printing a run's results and its summary."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn

import typer

from roicli.text import printable
from roicli.writing.terminal import say

if TYPE_CHECKING:
    from roicli.running.run import Tally


def print_results(pieces: Iterable[bytes]) -> None:
    for piece in pieces:
        if sys.stdout.isatty():  # as text, which the progress bar keeps above itself
            lines = piece.decode(errors="replace").replace("\r\n", "\n").split("\n")
            print("\n".join(map(printable, lines)), end="")
        else:
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()


def exit_with_summary(tally: "Tally", noun: str, remark: str | None = None) -> NoReturn:
    say(tally.summary(noun))
    if remark:
        say(remark)
    if tally.failed_before:
        say(f"{tally.failed_before:,} had failed before; only a new run tries them again")
    raise typer.Exit(int(bool(tally.failed or tally.failed_before)))
