"""Output directories that mirror the sources, where no two inputs get one name."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from roicli.errors import UsageError
from roicli.files import Protected, replacing
from roicli.reading.names import marked
from roicli.writing.drawing import is_own_picture
from roicli.writing.labels import has_unscored_boxes

_LONGEST_STEM = 180  # bytes; leaves room for a frame, a rank and a label within 255


class OutputTree:
    """A directory that mirrors the sources."""

    def __init__(self, root: Path, protected: Protected, taken: Iterable[str] = ()) -> None:
        if root.exists() and not root.is_dir():
            raise UsageError(f"{root} is a file, but this output is a directory")
        self.root, self._protected, self._taken = root, protected, set(taken)

    def reserve(self, relative: PurePath, suffix: str) -> PurePath:
        """The input's name with `suffix` for its own, or failing that a longer one."""
        stem = os.fsdecode(os.fsencode(relative.stem)[:_LONGEST_STEM])
        numbered = (f"{stem}-{number}" for number in itertools.count(len(self._taken)))
        stems = itertools.chain([stem, stem + relative.suffix[:10]], numbered)
        names = (relative.parent / (option + suffix) for option in stems)
        name = next(name for name in names if str(name).casefold() not in self._taken)
        self._taken.add(str(name).casefold())
        return name

    def place(self, name: PurePath) -> Path:
        self._protected.check(self.root / name)
        return self.root / name

    def write(self, name: PurePath, data: bytes) -> None:
        with replacing(self.place(name)) as temporary:
            temporary.write_bytes(data)


class LabelTree(OutputTree):
    """Predictions replace earlier predictions, and never labels."""

    def place(self, name: PurePath) -> Path:
        if has_unscored_boxes(path := super().place(name)):
            raise UsageError(
                f"{path} holds labels, which predictions must not replace; choose another --output"
            )
        return path


class PictureTree(OutputTree):
    """Pictures among the photos, or whose name a stranger's file has, get a mark in their name."""

    def __init__(self, root: Path, protected: Protected, sources: Sequence[Path]) -> None:
        super().__init__(root, protected)
        self._sources = {source.resolve() for source in sources}

    def name_for(self, name: PurePath, photo: Path | None) -> PurePath:
        path = self.root / name
        among_photos = self._sources & set(path.resolve().parents) or (
            photo and photo.parent.resolve() == path.parent.resolve()
        )
        is_free = not path.exists() or (
            path.is_file() and path not in self._protected and is_own_picture(path)
        )
        return name if is_free and not among_photos else marked(name)

    def replace_crops(
        self, folder: PurePath, photo: Path | None, crops: list[tuple[str, bytes]]
    ) -> None:
        for old in (self.root / folder).glob("[0-9]*_*"):
            if old.is_file() and old not in self._protected and is_own_picture(old):
                old.unlink()
        beside_photo = photo and photo.parent.resolve() == (self.root / folder).parent.resolve()
        for name, data in crops:
            path = folder / name
            self.write(
                marked(path) if beside_photo else self.name_for(path, photo),
                data,
            )
