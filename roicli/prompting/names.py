"""The user's names, as typed or in a file."""

import os
from collections.abc import Iterable
from pathlib import Path

from roicli.choices import BACKGROUND
from roicli.errors import InputError, UsageError
from roicli.reading.boxes.text import read_text
from roicli.results.class_names import plain_name

MAX_NAMES = 10_000
_LIST_SUFFIXES = (".txt", ".names", ".csv", ".lst", ".list")

Names = str | os.PathLike[str] | Iterable[str]


def names_file(prompt: object) -> Path | None:
    """The file that `prompt=` means, if any. A folder called zebra does not count."""
    if isinstance(prompt, os.PathLike):
        return Path(prompt)
    if not isinstance(prompt, str):
        return None
    is_there = os.path.exists(prompt) and not os.path.isdir(prompt)
    looks_like_one = prompt.lower().endswith(_LIST_SUFFIXES) or prompt.startswith(
        ("/", "./", "../")
    )
    return Path(prompt) if is_there or looks_like_one else None


def read_names(prompt: Names) -> tuple[str, ...]:
    """From a list, from text with commas between names, or from a file with one on each line."""
    if path := names_file(prompt):
        try:
            lines = enumerate(read_text(path).splitlines(), start=1)
        except (OSError, InputError) as error:
            problem = f"{path}: {error.strerror}" if isinstance(error, OSError) else error
            raise UsageError(f"`prompt=`: {problem}") from error
        return _checked(str(path), {f"line {n}": line for n, line in lines if line.strip()})
    assert not isinstance(prompt, os.PathLike)
    listed = prompt.split(",") if isinstance(prompt, str) else prompt
    return _checked("`prompt=`", {f"name {n}": name for n, name in enumerate(listed, start=1)})


def _checked(origin: str, by_place: dict[str, str]) -> tuple[str, ...]:
    if not 0 < len(by_place) <= MAX_NAMES:
        raise UsageError(f"{origin} has {len(by_place):,} names; give from 1 to {MAX_NAMES:,}")
    places: dict[str, str] = {}
    for place, name in by_place.items():
        if not isinstance(name, str):
            raise UsageError(f"{origin}: {place} is {name!r}, which is not text")
        if not name.strip():
            raise UsageError(f"{origin}: {place} is empty; remove it")
        if name.strip() == BACKGROUND:
            raise UsageError(f"{origin}: {place} is {BACKGROUND}, which roicli adds; remove it")
        if (first := places.setdefault(plain_name(name), place)) != place:
            raise UsageError(f"{origin}: {place}, {name.strip()!r}, repeats {first}; remove one")
    return tuple(str(name).strip() for name in by_place.values())
