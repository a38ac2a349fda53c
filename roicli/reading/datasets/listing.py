"""What a layout's reader finds, before images and labels are checked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from roicli.errors import UsageError
from roicli.reading.boxes.rows import BoxRows
from roicli.reading.boxes.text import read_text
from roicli.reading.names import IMAGE_SUFFIXES, spellings

EVERY_IMAGE = "all"  # as a split's name


@dataclass(frozen=True)
class Listing:
    """`classes` is empty where the layout lists none; labels may be indices into it."""

    rows: list[tuple[Path, BoxRows]]
    classes: tuple[str, ...] = ()
    category_ids: tuple[int, ...] = ()
    image_ids: dict[Path, int | str] = field(default_factory=dict)


def child(folder: Path, *names: str) -> Path | None:
    """The first entry with one of `names`, in any letter case."""
    entries = (
        {entry.name.casefold(): entry for entry in folder.iterdir()} if folder.is_dir() else {}
    )
    return next((entries[name.casefold()] for name in names if name.casefold() in entries), None)


def find_image(folders: Sequence[Path], stem: str) -> Path:
    """Where none is found, the name that it should have had."""
    suffixes = [spelling for suffix in IMAGE_SUFFIXES for spelling in spellings(suffix)]
    options = (folder / f"{stem}{suffix}" for folder in folders for suffix in suffixes)
    return next((path for path in options if path.is_file()), folders[0] / f"{stem}.jpg")


def listed_names(path: Path) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, read_text(path).splitlines()))))


def choose_split(
    data: Path, available: Iterable[str], split: str | None, defaults: Sequence[str]
) -> str | None:
    """None if the dataset has no splits and none was asked for."""
    names = {name.casefold(): name for name in available}
    if not names and split is None:
        return None
    wanted = [split.casefold()] if split else defaults
    if found := next((names[name] for name in wanted if name in names), None):
        return found
    choices = f"it has {', '.join(sorted(names.values())[:12])}" if names else "it has no splits"
    raise UsageError(f"{data}: no split called {' or '.join(wanted)}; {choices}")
