"""Finds each image's boxes: in the file or directory that the user named, or beside the image."""

import functools
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from roicli.errors import InputError, UsageError
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.matching import ImageMatcher
from roicli.reading.boxes.opening import BOX_SUFFIXES, Use
from roicli.reading.boxes.rows import BoxFile, BoxRows
from roicli.reading.boxes.yolo_project import YoloProject, project_around
from roicli.reading.frames import has_frames
from roicli.reading.images import image_size
from roicli.reading.names import frame_in_name, is_image_name, spellings

Listed = Sequence[tuple[Path, PurePath]]

_SAMPLE = 50  # files of a directory that are tried before a run


class NoEntryError(InputError):
    """The boxes that the user named have nothing for this image."""


class BoxSource:
    """`listed` holds the run's images and their relative names, or None if they are streamed.

    A dataset brings its `project`, if it is YOLO's, or its `ids`: COCO's own numbers for its
    images, which need not follow their names.
    """

    def __init__(
        self,
        path: Path | None,
        box_format: str | None,
        listed: Listed | None,
        use: Use = "proposals",
        ids: dict[str, Path] | None = None,
        project: YoloProject | None = None,
    ) -> None:
        self._path, self._box_format, self._use = path, box_format, use
        self._project = (path and project_around(path if path.is_dir() else path.parent)) or project
        self._file: BoxFile | None = None
        self._asked = 0
        self._matched = 0
        self._takers: dict[int | None, str] = {}  # of each frame's boxes, or (None) of them all
        self._streamed = listed is None
        self._box_stems = functools.cache(_box_stems)
        if path and not path.is_dir():
            self._open_collection(path, listed, ids)
        elif path and listed and use == "proposals":
            self._check_directory(listed)

    def _open_collection(
        self, path: Path, listed: Listed | None, ids: dict[str, Path] | None
    ) -> None:
        try:
            file = self._read(path)
        except InputError as error:
            raise UsageError(str(error)) from error
        if ids and file.has_ids and not any(map(is_image_name, file.by_image)):
            by_path = {str(ids[key]): rows for key, rows in file.by_image.items() if key in ids}
            file = replace(file, by_image=by_path or file.by_image)
        self._file = file
        self._matcher = _matcher(file, path)
        if listed is not None:
            self._check_fit(file, listed)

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
        if own_file and image:
            return own_rows(self._read(own_file), own_file, image, relative)
        return None

    def check_matched(self) -> None:
        """A file that cannot list empty images, and fits no image at all, is the wrong file."""
        file = self._file
        if file is None or self._matched:
            return
        if file.sparse and file.by_image:
            example = next(iter(file.by_image))
            raise UsageError(
                f"{self._path}: none of its images, such as {example}, is among the inputs"
            )
        if file.single and file.single.frames:
            raise UsageError(
                f"{self._path}: its boxes are for frames, such as {min(file.single.frames)}; "
                "give the video, or images whose names end in their frames' numbers"
            )

    def _check_directory(self, listed: Listed) -> None:
        """A fault of a whole directory is the command's, and not each image's."""
        if len(listed) < 2:
            return
        missing: list[InputError] = []
        faults: list[InputError] = []
        sound = 0
        for image, relative in listed:
            if sound and sound + len(faults) >= _SAMPLE:
                break
            try:
                sound += self._has_sound_boxes(image, relative)
            except InputError as error:
                (missing if isinstance(error, NoEntryError) else faults).append(error)
        if len(missing) == len(listed):
            raise UsageError(f"{missing[0]}, nor one for any other image")
        # In the wrong format, some files look right by chance.
        doubts = [fault for fault in faults if "`box_format=" in str(fault)]
        alike = doubts if sound else faults
        if len(alike) > max(sound, 1):
            raise UsageError(f"{alike[0]} ({len(alike):,} files in {self._path} fail)")

    def _has_sound_boxes(self, image: Path, relative: PurePath) -> bool:
        path = self.own_file(image, relative)
        assert path is not None
        rows = own_rows(self._read(path), path, image, relative)
        if rows.frames or rows.failed:
            return True
        try:
            size = image_size(image)
        except InputError:  # the image's fault, which its own record will tell
            return True
        return len(rows.in_pixels(*size)) > 0

    def _read(self, path: Path) -> BoxFile:
        return read_box_file(path, self._box_format, self._use, self._project)

    def _check_fit(self, file: BoxFile, listed: Listed) -> None:
        if file.in_order is not None:
            count = len(file.in_order)
            if count > len(listed) or (count < len(listed) and not file.sparse):
                raise UsageError(
                    f"{self._path} lists boxes for {count} images in order, but there are "
                    f"{len(listed)}"
                )
            return
        for image, relative in listed:
            try:
                self._from_collection(file, image, relative)
            except NoEntryError:
                continue
            except InputError:  # raised again when that image's turn comes
                self._matched += 1
        self.check_matched()

    def _from_collection(self, file: BoxFile, image: Path | None, relative: PurePath) -> BoxRows:
        origin = str(self._path)
        if file.single:
            return self._from_single(file.single, image)
        if file.in_order is not None:
            if self._asked <= len(file.in_order):
                return file.in_order[self._asked - 1]
        elif image is None and len(file.by_image) == 1:
            self._matched += 1
            return next(iter(file.by_image.values()))
        elif image and (name := self._matcher.claim(image, relative)):
            self._matched += 1
            return file.entry(name)
        if file.sparse:
            return BoxRows(origin)
        raise NoEntryError(f"{origin} has no entry for this image")

    def _from_single(self, rows: BoxRows, image: Path | None) -> BoxRows:
        """One image's or video's boxes. A video may also come as numbered images."""
        is_still = image and rows.frames and not has_frames(image)
        number = frame_in_name(image) if image and is_still else None
        if is_still and number is None and len(rows.frames or ()) > 1:
            raise NoEntryError(f"{self._path} has frames' boxes, and this name ends in no number")
        own = rows.numbered(number) if number is not None else rows
        name = os.path.abspath(image or "-")
        if len(own.values) or own.frames or own.problem:
            self._matched += 1
            if (other := self._takers.setdefault(number, name)) == name:
                return own
            if number is not None:
                raise UsageError(f"{self._path}: its frame {number} could be {other} or {name}")
            if own.problem and not own.frames:
                raise UsageError(f"{self._path}: {own.problem}")
            raise UsageError(
                f"{self._path} holds one image's boxes, but there are several images; "
                "give a directory of box files, or a file that names each image"
            )
        return own


def own_rows(file: BoxFile, path: Path, image: Path, relative: PurePath) -> BoxRows:
    """The boxes in a file that is named after `image`, whatever name it gives the image itself."""
    entries = [file.single] if file.single else file.in_order or list(file.by_image.values())
    if len(entries) <= 1:
        return entries[0] if entries else BoxRows(str(path))
    name = _matcher(file, path).claim(image, relative)
    if name is None:
        raise InputError(f"{path} holds several images' boxes, and none names this one")
    return file.entry(name)


def _matcher(file: BoxFile, path: Path) -> ImageMatcher:
    return ImageMatcher([*file.by_image, *file.aliases], str(path), path.parent, bool(file.aliases))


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
