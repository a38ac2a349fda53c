"""The user's names, as typed or in a file."""

import os
from collections.abc import Iterable
from pathlib import Path

from roicli.choices import BACKGROUND
from roicli.errors import InputError, UsageError
from roicli.files import Place
from roicli.reading.boxes.text import read_text
from roicli.results.class_names import plain_name

MAX_NAMES = 10_000
_LIST_SUFFIXES = (".txt", ".names", ".csv", ".lst", ".list")
_OTHER_SUFFIXES = (".yaml", ".yml", ".json", ".xml", ".xlsx")

Names = Place | Iterable[str]


def names_file(prompt: object) -> Path | None:
    """The file that `prompt=` means, if any. A folder called zebra does not count."""
    if isinstance(prompt, os.PathLike):
        return Path(prompt)
    if not isinstance(prompt, str):
        return None
    is_there = os.path.exists(prompt) and not os.path.isdir(prompt)
    looks_like_one = prompt.lower().endswith(_LIST_SUFFIXES + _OTHER_SUFFIXES) or prompt.startswith(
        ("/", "./", "../")
    )
    return Path(prompt) if is_there or looks_like_one else None


def read_names(prompt: Names) -> tuple[str, ...]:
    """From a list, from text with commas between names, or from a file with one on each line."""
    if not (path := names_file(prompt)):
        assert not isinstance(prompt, os.PathLike)
        return _listed("`prompt=`", prompt.split(",") if isinstance(prompt, str) else prompt)
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise UsageError(f"{path}: `prompt=` takes a plain text file, with a name on each line")
    try:
        lines = enumerate(read_text(path).splitlines(), start=1)
    except (OSError, InputError) as error:
        problem = f"{path}: {error.strerror}" if isinstance(error, OSError) else error
        raise UsageError(f"`prompt=`: {problem}") from error
    by_line = {f"line {number}": line for number, line in lines if line.strip()}
    if len(by_line) == 1:  # as on the command line
        return _listed(str(path), next(iter(by_line.values())).split(","))
    return _checked(str(path), by_line)


def _listed(origin: str, names: Iterable[str]) -> tuple[str, ...]:
    return _checked(origin, {f"name {number}": name for number, name in enumerate(names, start=1)})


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
