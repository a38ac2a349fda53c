"""The two kinds of mistake that are the user's to mend. Any other exception is a bug.

A message names an option as Python does, in backticks: `size=`, `tile=True`, `precision='fp32'`.
The command line passes it through `with_flags`, so there it reads --size, --tile and so on.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_KEYWORD = re.compile(r"`([a-z_]+)=([^`]*)`")
_FLAG_OF_KEYWORD = {"family": "from"}  # a reserved word in Python


class RoicliError(Exception):
    """A problem described in one line: the file, the place and the mend."""


class UsageError(RoicliError):
    """The request itself is wrong, so nothing can be done (exit code 2)."""


class InputError(RoicliError):
    """One input cannot be used; the others still can (exit code 1)."""


@contextmanager
def naming(subject: object, kind: type[RoicliError] = InputError) -> Iterator[None]:
    """An InputError from the block is raised again as `kind`, and says which input it is about."""
    try:
        yield
    except InputError as error:
        raise kind(f"{subject}: {error}") from error


def check_choice(keyword: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"`{keyword}=` must be one of {', '.join(choices)}, not {value!r}")


def check_range(keyword: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise UsageError(f"`{keyword}=` must be from {least} to {most:,}, not {value}")


def with_flags(message: object) -> str:
    """A message with its keywords spelled as the command line's flags."""

    def flag(match: re.Match[str]) -> str:
        name, value = _FLAG_OF_KEYWORD.get(match[1], match[1]).replace("_", "-"), match[2]
        if value == "False":
            return f"--no-{name}"
        return f"--{name}" if value in ("", "True") else f"--{name} " + value.strip("'\"")

    return _KEYWORD.sub(flag, str(message))
