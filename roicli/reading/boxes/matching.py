"""Finds which of a collection's image names means a given file."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePath, PureWindowsPath

from roicli.errors import InputError
from roicli.reading.names import as_uploaded, image_id, is_image_name, is_video_name

Parts = tuple[str, ...]
_SAME_FILE, _SAME_RELATIVE_NAME, _SAME_ENDING = range(3)


class ImageMatcher:
    """A name is a path from the working directory or `base`, the end of one, a stem or an id.

    The names of `uploads` have lost their spaces and punctuation.
    """

    def __init__(
        self, names: Iterable[str], origin: str, base: Path, uploads: bool = False
    ) -> None:
        self._origin, self._uploads = origin, uploads
        self._by_file: dict[str, list[str]] = defaultdict(list)
        self._files: dict[str, list[str]] = {}
        self._by_parts: dict[Parts, list[str]] = defaultdict(list)
        self._moved: dict[Parts, list[str]] = defaultdict(list)
        self._claims: dict[str, tuple[int, list[str]]] = {}
        for name in names:
            path = PureWindowsPath(name)  # takes either kind of slash
            parts = _folded(path.parts)
            if parts and not is_image_name(name):
                parts = (*parts[:-1], str(image_id(parts[-1])))
            self._by_parts[parts].append(name)
            files = [os.path.abspath(file) for file in (name, base / name) if os.path.isfile(file)]
            self._files[name] = files
            for file in set(files):
                self._by_file[file].append(name)
            for length in range(len(parts) if files else 2, len(parts)):
                self._moved[parts[-length:]].append(name)

    def claim(self, image: Path, relative: PurePath) -> str | None:
        """The name that fits `image`, noting it so that two images never share one by accident."""
        file = os.path.abspath(image)
        name, rank = self._named_outright(file), _SAME_FILE
        if name is None:
            name, length = self._longest_match(PurePath(file))
            rank = _SAME_RELATIVE_NAME if length == len(relative.parts) else _SAME_ENDING
        if name is None and self._uploads:
            name, _ = self._longest_match(PurePath(as_uploaded(image.name)))
        if name is None or (rank != _SAME_FILE and self._names_another_photo(name, file)):
            return None
        best, files = self._claims.get(name, (rank, []))
        if rank < best:
            best, files = rank, []
        if rank == best and file not in files:
            files = [*files[:1], file]
        self._claims[name] = best, files
        if rank > best:
            return None
        if len(files) > 1:
            raise InputError(
                f"{self._origin}: {name} could mean {files[0]} or {files[1]}; give it a longer path"
            )
        return name

    def _named_outright(self, file: str) -> str | None:
        names = self._by_file.get(file, [])
        names = [name for name in names if self._files[name][0] == file] or names
        if not names:
            return None
        *folders, last = _folded(PureWindowsPath(names[0]).parts)
        by_stem = self._by_parts.get((*folders, _stem(last)), [])
        return self._only(list(dict.fromkeys(names + by_stem)))

    def _only(self, names: list[str]) -> str:
        if len(names) > 1:
            raise InputError(
                f"{self._origin}: both {names[0]} and {names[1]} could mean this image"
            )
        return names[0]

    def _names_another_photo(self, name: str, file: str) -> bool:
        named = self._files[name] if os.path.isfile(file) else []
        return bool(named) and not any(filecmp.cmp(other, file, shallow=False) for other in named)

    def _longest_match(self, file: PurePath) -> tuple[str | None, int]:
        parts = _folded(file.parts)
        for index in (self._by_parts, self._moved):
            for length in range(len(parts), 0, -1):
                whole, by_stem = (
                    index.get((*parts[-length:-1], last), [])
                    for last in (parts[-1], _stem(parts[-1]))
                )
                exact = [name for name in whole if name.endswith(file.name)]
                if names := list(dict.fromkeys((exact or whole) + by_stem)):
                    return self._only(names), length
        return None, 0


def _stem(name: str) -> str:
    """A file's name without its suffix, or the number that it stands for."""
    return str(image_id(PurePath(name).stem if is_video_name(name) else name))


def _folded(parts: Parts) -> Parts:
    return tuple(part.casefold() for part in parts)
