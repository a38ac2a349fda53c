"""Turns SOURCE arguments into one stream of inputs, each with its boxes."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import BinaryIO

from roicli.errors import InputError, UsageError
from roicli.reading.boxes import BoxFile, BoxRows, plain_keys, record_rows
from roicli.reading.names import is_image_name, is_marked, is_video_name
from roicli.reading.proposals import BoxSource
from roicli.reading.video import Frame, FrameFinder, read_frames

STDIN = "-"
MAX_STDIN_BYTES = 1 << 30  # for one image or one line
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|RIFF.{0,3}\n|II[*+]\0|MM\0[*+]|BM.*\0|BM.{0,3}\n"
    rb"|\0\0\0.(ftyp|jP)|P[1-6](\s*$|\s+[\d#])",
    re.DOTALL,
)


@dataclass(frozen=True)
class Input:
    """One image or frame. `relative` is where its outputs go below an output directory."""

    name: str
    relative: PurePath
    path: Path | None = None
    data: bytes | None = None
    frame: Frame | None = None
    rows: BoxRows | None = None
    box_file: Path | None = None
    error: str | None = None
    position: int = 0  # of its file in the run


def images_under(directory: Path) -> Iterator[Path]:
    """In sorted order, leaving out hidden files and roicli's own drawings."""

    def walk(folder: Path, ancestors: frozenset[str]) -> Iterator[Path]:
        real = os.path.realpath(folder)
        if real in ancestors:
            return
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            yield folder  # reading it fails again, and that becomes its error record
            return
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from walk(folder / entry.name, ancestors | {real})
            elif is_image_name(entry.name) and not is_marked(entry.name):
                yield folder / entry.name

    return walk(directory, frozenset())


class Sources:
    """Files and directories are listed at once; standard input is read as it is needed."""

    def __init__(
        self,
        arguments: Sequence[str],
        stdin: BinaryIO | None,
        proposals: Path | None = None,
        box_format: str | None = None,
        every: int = 1,
        find_boxes: bool = True,
    ) -> None:
        self.streamed = STDIN in arguments
        if self.streamed and len(arguments) > 1:
            raise UsageError(
                "- reads the inputs from standard input, so it must be the only SOURCE"
            )
        self._stdin, self.proposals, self.box_format, self.every = (
            stdin,
            proposals,
            box_format,
            every,
        )
        self._frames = FrameFinder()
        paths = [] if self.streamed else [Path(argument) for argument in arguments]
        paths = [path for path in paths if not is_marked(path.name)] or paths  # *.jpg takes them in
        self.directories = [path for path in paths if os.path.isdir(path)]
        self.root, self.listed = _list(paths, set(self.directories))
        if not self.listed and not self.streamed:
            raise UsageError(f"no images in {', '.join(arguments)}")
        self.digest = hashlib.sha256(
            repr(sorted(map(os.path.abspath, arguments))).encode()
        ).hexdigest()[:16]
        self._names = {Path(argument): argument for argument in arguments}
        self._boxes = (
            BoxSource(proposals, box_format, None if self.streamed else self.listed)
            if find_boxes
            else None
        )

    @property
    def image_count(self) -> int | None:
        """None where it cannot be known beforehand."""
        return None if self.streamed or self.has_video else len(self.listed)

    @property
    def has_video(self) -> bool:
        return any(is_video_name(path.name) for path, _ in self.listed)

    @property
    def collection(self) -> BoxFile | None:
        """The proposals, if they are all in one file."""
        return self._boxes.collection if self._boxes else None

    def inputs(self, shard: tuple[int, int] = (0, 1)) -> Iterator[Input]:
        """Inputs of other shards come too, unopened, because they take up output names."""
        listed = (
            Input(self._names.get(path, str(path)), relative, path)
            for path, relative in self.listed
        )
        for position, item in enumerate(self._read_stdin() if self.streamed else listed):
            item = self._with_boxes(replace(item, position=position))
            is_video = item.path and is_video_name(item.name) and not item.frame and not item.error
            if is_video and position % shard[1] == shard[0]:
                yield from self._each_frame(item)
            else:
                yield item
        if self._boxes:
            self._boxes.check_matched()

    def _with_boxes(self, item: Input) -> Input:
        if self._boxes is None:
            return replace(item, rows=None)
        if item.rows and self.proposals and not item.rows.failed:
            return replace(
                item, error=f"it has boxes both on standard input and in {self.proposals}; give one"
            )
        if item.rows or item.error:
            return item
        try:
            item = replace(item, box_file=self._boxes.own_file(item.path, item.relative))
            return replace(item, rows=self._boxes.rows_for(item.path, item.relative, item.box_file))
        except InputError as error:
            return replace(item, error=str(error))

    def _each_frame(self, video: Input) -> Iterator[Input]:
        assert video.path is not None
        try:
            for frame in read_frames(video.path, self.every):
                yield replace(video, frame=frame)
        except InputError as error:
            yield replace(video, error=str(error))

    def _read_stdin(self) -> Iterator[Input]:
        stdin = self._stdin
        if stdin is None:
            raise UsageError("standard input is closed")
        for number, line in enumerate(
            iter(lambda: stdin.readline(MAX_STDIN_BYTES + 1), b""), start=1
        ):
            is_image = number == 1 and _IMAGE_START.match(line)
            if is_image:
                line += stdin.read(MAX_STDIN_BYTES + 1 - len(line))
            if len(line) > MAX_STDIN_BYTES:
                raise UsageError(
                    f"standard input: an image or line is over {MAX_STDIN_BYTES >> 30} GB"
                )
            if is_image:
                yield Input(STDIN, PurePath("stdin.jpg"), data=line)
            elif b"\0" in line:
                raise UsageError(
                    "standard input is neither an image nor UTF-8 lines of paths (use find "
                    "without -print0)"
                )
            elif (text := os.fsdecode(line).removeprefix("\ufeff").rstrip("\r\n")).strip():
                if is_image_name(text) and is_marked(text):
                    continue
                yield self._from_line(text, f"stdin line {number}")

    def _from_line(self, text: str, place: str) -> Input:
        if not text.lstrip().startswith("{") or os.path.exists(text):
            return _streamed(text)
        try:
            record = plain_keys(json.loads(text))
        except (ValueError, RecursionError) as error:
            return Input(place, PurePath("stdin"), error=f"{place} is not valid JSON: {error}")
        name = record.get("image")
        if not isinstance(name, str) or not name or "\0" in name:
            return Input(place, PurePath("stdin"), error=f'{place} needs an "image" with a path')
        item = _streamed(name)
        try:
            if isinstance(number := record.get("frame"), int) and is_video_name(name):
                item = replace(item, frame=self._frames.find(Path(name), number))
            return replace(item, rows=record_rows(record, "stdin", self.box_format))
        except InputError as error:
            return replace(item, error=str(error))


def _streamed(name: str) -> Input:
    """Outputs mirror the path from the working directory, or from the root if it lies outside."""
    path = Path(os.path.abspath(name))
    root = Path.cwd() if Path.cwd() in path.parents else path.anchor
    return Input(name, path.relative_to(root) if path.name else PurePath("root"), Path(name))


def _list(paths: list[Path], directories: set[Path]) -> tuple[str, list[tuple[Path, PurePath]]]:
    """The deepest directory that holds every source, and each image with its name below that."""
    if not paths:
        return os.getcwd(), []
    folders = [os.path.abspath(path if path in directories else path.parent) for path in paths]
    root = os.path.commonpath(folders)
    files = (
        file for path in paths for file in (images_under(path) if path in directories else [path])
    )
    return root, [(file, PurePath(os.path.relpath(file, root))) for file in files]
