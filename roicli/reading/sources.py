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
from roicli.reading.boxes import BoxFile, BoxRows, plain_keys, record_rows, unique_keys
from roicli.reading.frames import FrameFinder, has_frames, read_frames
from roicli.reading.names import is_image_name, is_marked, is_video_name
from roicli.reading.proposals import BoxSource
from roicli.reading.video import Frame
from roicli.reporting import note
from roicli.text import counted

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
    return (path for path in _media_under(directory) if not is_video_name(path.name))


def _media_under(folder: Path, ancestors: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Images and videos. What cannot be read is listed too, so that it gets an error record."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder
        return
    for entry in entries:
        if (name := entry.name).startswith("."):
            continue
        try:
            is_folder = entry.is_dir()
            is_pipe_or_device = not (is_folder or entry.is_file()) and os.path.exists(entry)
        except OSError:  # a link that leads back to itself
            is_folder = is_pipe_or_device = False
        is_media = (is_image_name(name) or is_video_name(name)) and not is_marked(name)
        if is_folder:
            yield from _media_under(folder / name, ancestors | {real})
        elif is_media and not is_pipe_or_device:
            yield folder / name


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
        self.root, self.listed, videos = _list(paths, set(self.directories))
        left_out = videos and (
            f"left out {counted(len(videos), 'video')}, such as {videos[0]}; a video is read only "
            "when it is named itself"
        )
        if not self.listed and not self.streamed:
            raise UsageError(
                f"no images in {', '.join(arguments)}" + (f": {left_out}" if left_out else "")
            )
        if left_out:
            note(left_out)
        self._why_no_frames: str | None = None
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
        """None where it cannot be known beforehand. Among many, a file with pages counts once."""
        if self.streamed or self._has_video:
            return None
        return None if len(self.listed) == 1 and has_frames(self.listed[0][0]) else len(self.listed)

    @property
    def _has_video(self) -> bool:
        return any(is_video_name(path.name) for path, _ in self.listed)

    def refuse_frames(self, reason: str) -> None:
        """A named video stops the run. Frames and pages that turn up later fail their input."""
        if self._has_video:
            raise UsageError(reason)
        self._why_no_frames = reason

    @property
    def collection(self) -> BoxFile | None:
        """The proposals, if they are all in one file."""
        return self._boxes.collection if self._boxes else None

    @property
    def may_have_boxes(self) -> bool:
        """False if none were named, none can be piped in, and no image has any beside it."""
        if self.proposals or self.streamed:
            return True
        try:
            return any(self._boxes and self._boxes.own_file(*listed) for listed in self.listed)
        except InputError:  # two files for one image, which its own record will tell
            return True

    def inputs(self, shard: tuple[int, int] = (0, 1)) -> Iterator[Input]:
        """Inputs of other shards come too, unopened, because they take up output names."""
        listed = (
            Input(self._names.get(path, str(path)), relative, path)
            for path, relative in self.listed
        )
        for position, item in enumerate(self._read_stdin() if self.streamed else listed):
            item = self._with_boxes(replace(item, position=position))
            source = item.path or item.data
            if not source or item.error or position % shard[1] != shard[0]:
                yield item
            elif self._why_no_frames and has_frames(source):
                yield replace(item, error=self._why_no_frames)
            elif not item.frame and has_frames(source):
                yield from self._each_frame(item, source)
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
            rows = self._boxes.rows_for(item.path, item.relative, item.box_file)
            return replace(
                item, rows=rows.of_frame(item.frame.number) if rows and item.frame else rows
            )
        except InputError as error:
            return replace(item, error=str(error))

    def _each_frame(self, whole: Input, source: Path | bytes) -> Iterator[Input]:
        last = 0
        try:
            for frame in read_frames(source, self.every):
                last, rows = frame.number, whole.rows and whole.rows.of_frame(frame.number)
                yield replace(whole, data=None, frame=frame, rows=rows, error=frame.error)
            if whole.rows:
                whole.rows.check_ends_before(last + self.every)
        except InputError as error:
            yield replace(whole, error=str(error))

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
            record = plain_keys(json.loads(text, object_pairs_hook=unique_keys))
        except (ValueError, RecursionError) as error:
            return Input(place, PurePath("stdin"), error=f"{place} is not valid JSON: {error}")
        name = record.get("image")
        if not isinstance(name, str) or not name or "\0" in name:
            return Input(place, PurePath("stdin"), error=f'{place} needs an "image" with a path')
        item = _streamed(name)
        try:
            if isinstance(number := record.get("frame"), int) and has_frames(Path(name)):
                frame = self._frames.find(Path(name), number)
                item = replace(item, frame=frame, error=frame.error)
            return replace(item, rows=record_rows(record, "stdin", self.box_format))
        except InputError as error:
            return replace(item, error=str(error))


def _streamed(name: str) -> Input:
    """Outputs mirror the path from the working directory, or from the root if it lies outside."""
    path = Path(os.path.abspath(name))
    root = Path.cwd() if Path.cwd() in path.parents else path.anchor
    return Input(name, path.relative_to(root) if path.name else PurePath("root"), Path(name))


def _list(
    paths: list[Path], directories: set[Path]
) -> tuple[str, list[tuple[Path, PurePath]], list[Path]]:
    """The root of the sources, each input with its name below that, and the videos left out."""
    files: list[Path] = []
    videos: list[Path] = []
    for path in paths:
        for file in _media_under(path) if path in directories else [path]:
            (videos if file != path and is_video_name(file.name) else files).append(file)
    folders = [os.path.abspath(path if path in directories else path.parent) for path in paths]
    root = common_root(folders or [os.getcwd()])
    named = set(map(os.path.abspath, paths))
    return (
        root,
        [(file, PurePath(name_below(root, os.path.abspath(file)))) for file in files],
        [video for video in videos if os.path.abspath(video) not in named],
    )


def common_root(folders: list[str]) -> str:
    """The deepest folder that holds them all. Among Windows drives, that of the first's drive."""
    drive = _drive(folders[0])
    return os.path.commonpath([folder for folder in folders if _drive(folder) == drive])


def name_below(root: str, path: str) -> str:
    """A path on another drive than the root's goes below a folder named after its drive."""
    if _drive(path) == _drive(root):
        return os.path.relpath(path, root)
    drive, rest = os.path.splitdrive(path)
    return re.sub(r"\W+", "_", drive).strip("_") + rest


def _drive(path: str) -> str:
    return os.path.splitdrive(path)[0].lower()
