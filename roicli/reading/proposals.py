"""Finds each image's boxes: in the file or directory that the user named, or beside the image."""

import functools
import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath

from roicli.errors import InputError, UsageError
from roicli.reading.boxes.files import BOX_SUFFIXES, read_box_file
from roicli.reading.boxes.matching import ImageMatcher
from roicli.reading.boxes.rows import BoxFile, BoxRows
from roicli.reading.names import is_image_name, spellings

Listed = Sequence[tuple[Path, PurePath]]


class NoEntryError(InputError):
    """The boxes that the user named have nothing for this image."""


class BoxSource:
    """`listed` holds the run's images and their relative names, or None if they are streamed.

    `ids` are a COCO dataset's own numbers for its images, which need not follow their names.
    """

    def __init__(
        self,
        path: Path | None,
        box_format: str | None,
        listed: Listed | None,
        ids: dict[str, Path] | None = None,
    ) -> None:
        self._path, self._box_format = path, box_format
        self._file: BoxFile | None = None
        self._asked = 0
        self._matched = 0
        self._streamed = listed is None
        self._box_stems = functools.cache(_box_stems)
        if path and not path.is_dir():
            try:
                self._file = read_box_file(path, box_format)
            except InputError as error:
                raise UsageError(str(error)) from error
            if ids and self._file.has_ids and not any(map(is_image_name, self._file.by_image)):
                by_path = {
                    str(ids[key]): rows for key, rows in self._file.by_image.items() if key in ids
                }
                self._file = replace(self._file, by_image=by_path or self._file.by_image)
            self._matcher = ImageMatcher(self._file.by_image, str(path), path.parent)
            if listed is not None:
                self._check_fit(self._file, listed)

    @property
    def collection(self) -> BoxFile | None:
        return self._file

    def own_file(self, image: Path | None, relative: PurePath) -> Path | None:
        """The file that holds only this image's boxes, if they are kept that way."""
        if self._file:
            return None
        if image is None:
            if self._path:
                raise InputError(
                    f"{self._path}: an image without a name has no file in a directory"
                )
            return None
        if self._path is None:
            found = self._own_file_in(
                image.parent, (f"{image.name}.proposals", f"{image.stem}.proposals")
            )
        else:
            top, *below = relative.parts
            if self._streamed and below and not (self._path / top).exists():
                relative = PurePath(*below)  # `find photos/` puts the source's name in front
            name, stem = relative.name, relative.stem
            stems = (name, f"{name}.proposals", stem, f"{stem}.proposals", f"{stem}_boxes")
            found = self._own_file_in(self._path / relative.parent, stems)
            if found is None:
                raise NoEntryError(
                    f"{self._path}: no file of boxes called {relative.parent / stem}.*"
                )
        return found

    def _own_file_in(self, directory: Path, stems: Sequence[str]) -> Path | None:
        """One listing saves asking for dozens of names an image. Piped ones may come later."""
        if not self._streamed and (present := self._box_stems(directory)) is not None:
            stems = [stem for stem in stems if _loosely(stem) in present]
        return _only_file(directory, stems)

    def rows_for(
        self, image: Path | None, relative: PurePath, own_file: Path | None
    ) -> BoxRows | None:
        """None leaves the image to the RPN. Call once for each image, in the run's order."""
        self._asked += 1
        if self._file:
            return self._from_collection(self._file, image, relative)
        return self._from_own_file(own_file, image, relative) if own_file and image else None

    def check_matched(self) -> None:
        """A sparse file that fits no image at all is the wrong file, not an empty result."""
        if self._file and self._file.sparse and self._file.by_image and not self._matched:
            example = next(iter(self._file.by_image))
            raise UsageError(
                f"{self._path}: none of its images, such as {example}, is among the inputs"
            )

    def _check_fit(self, file: BoxFile, listed: Listed) -> None:
        if file.single:
            self._check_single(file.single, len(listed))
        elif file.in_order is not None:
            count = len(file.in_order)
            if count > len(listed) or (count < len(listed) and not file.sparse):
                raise UsageError(
                    f"{self._path} lists boxes for {count} images in order, but there are "
                    f"{len(listed)}"
                )
        else:
            for image, relative in listed:
                self._matched += 1
                with suppress(InputError):  # raised again when that image's turn comes
                    self._matched -= self._matcher.claim(image, relative) is None
            self.check_matched()

    def _check_single(self, rows: BoxRows, image_count: int) -> None:
        if image_count > 1 and len(rows.values):
            raise UsageError(
                f"{self._path} holds one image's boxes, but there are several images; "
                "give a directory of box files, or a file that names each image"
            )

    def _from_collection(self, file: BoxFile, image: Path | None, relative: PurePath) -> BoxRows:
        origin = str(self._path)
        if file.single:
            self._check_single(file.single, self._asked)
            return file.single
        if file.in_order is not None:
            if self._asked <= len(file.in_order):
                return file.in_order[self._asked - 1]
        elif image is None and len(file.by_image) == 1:
            self._matched += 1
            return next(iter(file.by_image.values()))
        elif image and (name := self._matcher.claim(image, relative)):
            self._matched += 1
            return file.by_image[name]
        if file.sparse:
            return BoxRows(origin)
        raise NoEntryError(f"{origin} has no entry for this image")

    def _from_own_file(self, path: Path, image: Path, relative: PurePath) -> BoxRows:
        file = read_box_file(path, self._box_format)
        entries = [file.single] if file.single else file.in_order or list(file.by_image.values())
        if len(entries) <= 1:
            return entries[0] if entries else BoxRows(str(path))
        name = ImageMatcher(file.by_image, str(path), path.parent).claim(image, relative)
        if name is None:
            raise InputError(f"{path} holds several images' boxes, and none names this one")
        return file.by_image[name]


def _box_stems(directory: Path) -> set[str] | None:
    """None if the directory cannot be listed."""
    try:
        names = [_loosely(name) for name in os.listdir(directory)]
    except OSError:
        return None
    return {name[: -len(end)] for name in names for end in BOX_SUFFIXES if name.endswith(end)}


def _loosely(name: str) -> str:
    """As the most forgiving file system compares names."""
    return unicodedata.normalize("NFC", name).casefold()


def _only_file(directory: Path, stems: Sequence[str]) -> Path | None:
    """The box file with the first of `stems` that has one."""
    for stem in stems:
        start = os.path.join(directory, stem)
        options = (
            [start + s for s in spellings(suffix) if os.path.isfile(start + s)]
            for suffix in BOX_SUFFIXES
        )
        found = [files[0] for files in options if files]
        if len(found) > 1:
            raise InputError(f"both {found[0]} and {found[1]} hold boxes for this image; keep one")
        if found:
            return Path(found[0])
    return None
