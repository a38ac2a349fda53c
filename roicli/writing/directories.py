"""Output directories that mirror the sources: of label or feature files, and of pictures."""

import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from roicli.errors import UsageError
from roicli.files import Protected, replacing, write_whole
from roicli.reading.names import OUTPUT_MARK, marked
from roicli.results.drawing import is_own_picture
from roicli.writing.ownership import Ledger, NotOursError

_LONGEST_STEM = 180  # bytes; leaves room for a frame, a rank and a label within 255
_FRAME_NAME = re.compile(r"(.*)_\d{6,}(\.png|_crops)", re.DOTALL | re.IGNORECASE)


class UniqueNames:
    """Gives each input a name that no other has, even on a disk that ignores case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._frame_stems: dict[PurePath, str] = {}

    def __contains__(self, name: PurePath) -> bool:
        return str(name).casefold() in self._taken

    def reserve(self, relative: PurePath, frame: int | None, suffix: str) -> PurePath:
        """The input's name with `suffix` for its own, or failing that a longer one."""
        stem = relative.stem
        while len(os.fsencode(stem)) > _LONGEST_STEM:
            stem = stem[:-1]
        if frame is not None:
            # The whole file takes its name first, as it does in a shard that leaves it unopened.
            if relative not in self._frame_stems:
                whole = self.reserve(relative, None, suffix)
                self._frame_stems[relative] = whole.name.removesuffix(suffix)
            stem = f"{self._frame_stems[relative]}_{frame:06d}"
        numbered = (f"{stem}-{number}" for number in itertools.count(len(self._taken)))
        stems = itertools.chain([stem, stem + relative.suffix[:10]], numbered)
        names = (relative.parent / (option + suffix) for option in stems)
        name = next(name for name in names if name not in self)
        self._taken.add(str(name).casefold())
        return name


class ResultDirectory:
    """A label or feature file for each input, among files that may be someone else's.

    A file that replaces an earlier result waits in a hidden folder until the run has ended.
    """

    def __init__(self, root: Path, suffix: str, protected: Protected, shard_index: int) -> None:
        self.root, self.suffix, self._protected = root, suffix, protected
        self._ledger = Ledger(root, shard_index)
        self._staging = root / f".staged-{shard_index}"
        self._class_list: tuple[PurePath, list[str]] | None = None
        self._added: list[Path] = []

    def new_names(self) -> UniqueNames:
        return UniqueNames([str(self._class_list[0])] if self._class_list else [])

    def check(self, name: PurePath) -> bool:
        """Refuses a name that is not ours to write. Returns whether an earlier result has it."""
        path = self.root / name
        if not os.path.lexists(path):
            return False
        self._protected.check(path)
        if not self._ledger.is_ours(name):
            raise NotOursError.of(path)
        return True

    def list_classes(self, name: str, classes: Sequence[str], inputs: Iterable[PurePath]) -> None:
        """Plans a file of class names. Someone else's may stay if it lists the same ones.

        Ours may change only if the run's `inputs` replace every file whose numbers it explains.
        """
        self._class_list = PurePath(name), list(classes)
        path = self.root / name
        if not os.path.lexists(path) or self._has_class_list():
            return
        renewed = {name, *(relative.as_posix() for relative in inputs)}
        left = (file for file, source in self._ledger.sources().items() if source not in renewed)
        if not self._ledger.is_ours(PurePath(name)) or any(
            file.endswith(self.suffix) and (self.root / file).exists() for file in left
        ):
            raise UsageError(
                f"{path} lists other classes than these weights; choose another output"
            )

    def write(self, name: PurePath, source: PurePath, data: bytes) -> None:
        path = (self._staging if self.check(name) else self.root) / name
        with replacing(path) as temporary:
            temporary.write_bytes(data)
            self._ledger.add(name, source.as_posix(), temporary)
        self._added.append(path)

    def results_of(self, sources: set[str]) -> Iterator[tuple[PurePath, str]]:
        """Our files for any of these inputs, each with its input."""
        for file, source in self._ledger.sources().items() if sources else ():
            if source in sources and file.endswith(self.suffix):
                name = PurePath(file)
                if self._ledger.is_ours(name) and self.root / name not in self._protected:
                    yield name, source

    def finish(self) -> None:
        if self._class_list and not self._has_class_list():
            name, classes = self._class_list
            self.write(name, name, "".join(f"{label}\n" for label in classes).encode())
        files = (path for path in self._staging.rglob("*") if path.is_file())
        staged = [path.relative_to(self._staging) for path in files if path.suffix != ".tmp"]
        for name in staged:
            self.check(name)
        for name in staged:
            os.replace(self._staging / name, self.root / name)
        self.clear_staged()
        self._ledger.tidy()

    def undo(self) -> None:
        """Takes back every file that this process wrote."""
        for path in self._added:
            path.unlink(missing_ok=True)
            with suppress(OSError):  # up to the first folder that has other files
                os.removedirs(path.parent)
        self._ledger.tidy()

    def clear_staged(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def _has_class_list(self) -> bool:
        assert self._class_list is not None
        name, classes = self._class_list
        path = self.root / name
        lines = path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else []
        return [line.strip() for line in lines if line.strip()] == classes


class PictureDirectory:
    """Drawings or crops. One among the photos, or whose name is taken, gets a mark in its name."""

    def __init__(self, root: Path, protected: Protected, sources: Sequence[Path]) -> None:
        self.root, self.names, self._protected = root, UniqueNames(), protected
        self._sources = {source.resolve() for source in sources}

    def path_for(self, name: PurePath, photo: Path | None) -> Path:
        folder = (self.root / name).parent.resolve()
        among_photos = not self._sources.isdisjoint([folder, *folder.parents]) or (
            photo is not None and photo.parent.resolve() == folder
        )
        return self._free(marked(name) if among_photos else name)

    def video_path(self, name: PurePath) -> Path:
        """A drawn video's name is always marked, which is what makes it ours."""
        self._protected.check(self.root / name)
        return self.root / name

    def write(self, name: PurePath, photo: Path | None, data: bytes) -> None:
        write_whole(self.path_for(name, photo), data)

    def crops_in(self, folder: PurePath) -> list[Path]:
        return list(filter(self._is_ours, (self.root / folder).glob("[0-9]*_*")))

    def earlier_frames(self, inputs: set[PurePath]) -> Iterator[tuple[Path, PurePath]]:
        """Our pictures of these inputs' frames that this run has not met, each with its input."""
        by_stem = {(relative.parent, relative.stem): relative for relative in inputs}
        for folder in {relative.parent for relative in inputs}:
            for path in (self.root / folder).glob("*_[0-9]*"):
                name = folder / path.name.replace(OUTPUT_MARK, "")
                frame = _FRAME_NAME.fullmatch(name.name)
                if frame and (folder, frame[1]) in by_stem and name not in self.names:
                    for picture in filter(self._is_ours, [path, *self.crops_in(name)]):
                        yield picture, by_stem[folder, frame[1]]

    def replace_crops(
        self, folder: PurePath, photo: Path | None, crops: list[tuple[str, bytes]]
    ) -> None:
        for old in self.crops_in(folder):
            old.unlink()
        beside_photo = photo and photo.parent.resolve() == (self.root / folder).parent.resolve()
        for name, data in crops:
            if beside_photo:
                write_whole(self._free(marked(folder / name)), data)
            else:
                self.write(folder / name, photo, data)

    def _free(self, name: PurePath) -> Path:
        while os.path.lexists(path := self.root / name) and not self._is_ours(path):
            name = marked(name)
        return path

    def _is_ours(self, path: Path) -> bool:
        return path.is_file() and path not in self._protected and is_own_picture(path)
