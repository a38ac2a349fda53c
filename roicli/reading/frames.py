"""Files that hold several pictures: videos, animations and multi-page TIFF."""

from collections.abc import Iterator
from pathlib import Path

from roicli.errors import InputError
from roicli.reading.names import is_video_name
from roicli.reading.pages import has_pages, read_pages
from roicli.reading.video import Frame, read_video


def has_frames(source: Path | bytes) -> bool:
    return (isinstance(source, Path) and is_video_name(source.name)) or has_pages(source)


def read_frames(source: Path | bytes, every: int = 1) -> Iterator[Frame]:
    """A damaged frame keeps its number. A fault of the whole file is raised after its frames."""
    if isinstance(source, Path) and is_video_name(source.name):
        return read_video(source, every)
    return read_pages(source, every)


class FrameFinder:
    """Frames by number. Rising numbers of one file are decoded in a single pass."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._frames: Iterator[Frame] = iter(())
        self._last = -1

    def find(self, path: Path, number: int) -> Frame:
        if path != self._path or number <= self._last:
            self._frames = read_frames(path)
        self._path, self._last = None, number
        for frame in self._frames:
            if frame.number == number:
                self._path = path
                return frame
        raise InputError(f"the file has no frame {number}")
