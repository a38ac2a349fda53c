"""Telling a file that roicli wrote from anyone else's.

Content alone cannot tell: an empty YOLO file may be our prediction or someone's label for a photo
of nothing. So each file is stamped as it is written, and is ours for as long as the stamp fits.
"""

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from roicli.errors import UsageError
from roicli.files import SIGNATURE, replacing


class NotOursError(UsageError):
    """An output would replace a file that roicli did not write."""

    @classmethod
    def of(cls, path: Path) -> "NotOursError":
        return cls(
            f"{path} is not on record as roicli's, or has been changed since, so it will not be "
            "replaced; remove it, or choose another output"
        )


def check_signed(picture: Path) -> None:
    """Refuses to replace a picture that lacks the signature."""
    content = picture.read_bytes() if picture.is_file() else b""
    if content and SIGNATURE.encode() not in content:
        raise NotOursError.of(picture)


class Stamp(NamedTuple):
    """What identifies a file's content."""

    size: int
    modified: int
    checksum: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status, checksum = path.stat(), 0
        with path.open("rb") as stream:
            while block := stream.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
        return cls(status.st_size, status.st_mtime_ns, checksum)

    def fits(self, path: Path) -> bool:
        """A file is read only if its time has changed, as a copy's does."""
        if not path.is_file() or (status := path.stat()).st_size != self.size:
            return False
        return status.st_mtime_ns == self.modified or Stamp.of(path).checksum == self.checksum


class _Entry(NamedTuple):
    source: str
    stamp: Stamp


class Ledger:
    """The stamps of a directory's files. Each shard adds to its own hidden file and reads all."""

    def __init__(self, root: Path, shard_index: int) -> None:
        self._root, self._path = root, root / f".roicli-{shard_index}.written"
        self._own = _read(self._path)
        others = (_read(path) for path in root.glob(".roicli-*.written") if path != self._path)
        self._parts, self._has_grown = [self._own, *others], False

    def is_ours(self, name: PurePath) -> bool:
        entries = (entry for part in self._parts for entry in part.get(name.as_posix(), ()))
        return any(entry.stamp.fits(self._root / name) for entry in entries)

    def sources(self) -> dict[str, str]:
        """The name of each file that was written, with that of the input it was for."""
        return {name: own[-1].source for part in self._parts for name, own in part.items()}

    def add(self, name: PurePath, source: str, written: Path) -> None:
        """Call before `written` takes its name, so that a kill leaves no file unstamped."""
        entry = _Entry(source, Stamp.of(written))
        self._own.setdefault(name.as_posix(), []).append(entry)
        with self._path.open("a") as stream:
            stream.write(_line(name.as_posix(), entry))
        self._has_grown = True

    def tidy(self) -> None:
        """Keeps one stamp for each file that is still ours, so that reruns do not add up."""
        if not self._has_grown:
            return
        lines = []
        for name, entries in self._own.items():
            path = self._root / name
            if entry := next((e for e in reversed(entries) if e.stamp.fits(path)), None):
                lines.append(_line(name, entry))
        if lines:
            with replacing(self._path) as temporary:
                temporary.write_text("".join(lines))
        else:
            os.remove(self._path)


def _line(name: str, entry: _Entry) -> str:
    return "\n" + json.dumps([name, *entry])  # begun afresh, in case a full disk cut the last one


def _read(path: Path) -> dict[str, list[_Entry]]:
    entries: dict[str, list[_Entry]] = {}
    with suppress(FileNotFoundError), path.open("rb") as stream:
        for line in stream:
            with suppress(ValueError, TypeError):
                name, source, stamp = json.loads(line)
                entries.setdefault(name, []).append(_Entry(source, Stamp(*stamp)))
    return entries
