"""Tables for people to read."""

import io
from collections.abc import Iterable, Sequence

from roicli.text import printable

_WIDTH = 10_000  # so that rich never wraps or cuts a cell


def table(rows: Iterable[Sequence[object]], header: Sequence[str], left_columns: int = 1) -> str:
    """Plain text, with `left_columns` of words and then numbers."""
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        grid.add_column(title, justify="left" if index < left_columns else "right")
    for row in rows:
        grid.add_row(*map(printable, row))
    text = io.StringIO()
    Console(
        file=text, width=_WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False
    ).print(grid)
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())
