"""What a layout's reader finds, before images and labels are checked."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from roicli.errors import UsageError
from roicli.reading.boxes.rows import BoxRows
from roicli.reading.boxes.text import read_text
from roicli.reading.boxes.yolo_project import YoloProject
from roicli.reading.names import IMAGE_SUFFIXES, spellings
from roicli.reporting import warn
from roicli.text import counted

EVERY_IMAGE = "all"  # as a split's name
SMALL_FILE = 1 << 20  # bytes: one that costs nothing to read twice
_SPLIT_WORD = re.compile(r"(trainval|train|val|test)(ing|idation|id)?")


@dataclass(frozen=True)
class Request:
    """The split that is asked for, the `defaults` to try if none is, and the labels' format."""

    split: str | None
    defaults: Sequence[str]
    box_format: str | None = None

    @property
    def takes_all(self) -> bool:
        """Whether a dataset that has no splits will do."""
        return self.split in (None, EVERY_IMAGE)

    def choose(self, data: Path, available: Iterable[str]) -> list[str]:
        """One of the dataset's splits, or each for `all`."""
        names = sorted(available)
        if names and self.split == EVERY_IMAGE and self.split not in names:
            return names
        wanted = [self.split] if self.split else self.defaults
        for one in wanted:
            found = [name for name in names if name.casefold() == one.casefold()]
            found = found or [name for name in names if mentions(name, one)]
            if len(found) > 1:
                raise UsageError(
                    f"{data}: the split {one} could be {found[0]} or {found[1]}; name one"
                )
            if found:
                return found
        choices = f"it has {', '.join(names[:12])}" if names else "it has no splits"
        raise UsageError(f"{data}: no split called {' or '.join(wanted)}; {choices}")


@dataclass(frozen=True)
class Listing:
    """`classes` is empty where the layout lists none; labels may be indices into it.

    `files` were read to find the rows, such as a list of the split's images.
    """

    rows: list[tuple[Path, BoxRows]]
    classes: tuple[str, ...] = ()
    category_ids: tuple[int, ...] = ()
    image_ids: dict[Path, int | str] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    project: YoloProject | None = None


def merged(listings: Sequence[Listing], data: Path) -> Listing:
    """Several splits as one. Their image ids are left out, as each split may count anew."""
    first, *others = listings
    if any(
        (one.classes, one.category_ids) != (first.classes, first.category_ids) for one in others
    ):
        raise UsageError(f"{data}: its splits list different classes, so they cannot be joined")
    if not others:
        return first
    rows = {path: own for one in listings for path, own in one.rows}
    files = tuple(file for one in listings for file in one.files)
    return replace(first, rows=list(rows.items()), image_ids={}, files=files)


def child(folder: Path, *names: str) -> Path | None:
    """The first entry with one of `names`, in any letter case."""
    entries = (
        {entry.name.casefold(): entry for entry in folder.iterdir()} if folder.is_dir() else {}
    )
    return next((entries[name.casefold()] for name in names if name.casefold() in entries), None)


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        visible = (entry for entry in entries if not entry.name.startswith("."))
        return sorted(folder / entry.name for entry in visible if os.path.isdir(entry))


def find_image(folders: Sequence[Path], stem: str) -> Path:
    """Where none is found, the name that it should have had."""
    suffixes = [spelling for suffix in IMAGE_SUFFIXES for spelling in spellings(suffix)]
    options = (folder / f"{stem}{suffix}" for folder in folders for suffix in suffixes)
    return next((path for path in options if path.is_file()), folders[0] / f"{stem}.jpg")


def listed_names(path: Path) -> list[str]:
    """A name from each line that has one. Repeats stay, since a class goes by its place."""
    return list(filter(None, map(str.strip, read_text(path).splitlines())))


def split_word(name: str) -> str | None:
    """`val` for `Validation`, and None for a name that is not a split's."""
    return match[1] if (match := _SPLIT_WORD.fullmatch(name.casefold())) else None


def mentions(name: str, split: str) -> bool:
    """`instances_val2017` mentions `valid` and `val2017`; `festival` and `train_val` do not."""
    if word := split_word(split):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
        return "".join(dict.fromkeys(filter(None, map(split_word, words)))) == word
    return name.casefold().endswith(split.casefold())


def report_unlabelled(images: Sequence[Path], fate: str) -> None:
    """One line, since a misnamed or misplaced label file looks just like none."""
    if images:
        warn(f"{counted(len(images), 'image')} with no label file, such as {images[0]}: {fate}")
