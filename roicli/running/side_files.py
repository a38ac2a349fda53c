"""The files that each input gets besides its record: drawing, crops, and labels or features."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from roicli.reading.names import OUTPUT_MARK, is_video_name
from roicli.reading.sources import Input, Sources
from roicli.results.drawing import picture_suffix
from roicli.running.tasks import Outcome
from roicli.writing.directories import PictureDirectory, ResultDirectory
from roicli.writing.video import VideoWriter


@dataclass(frozen=True)
class OutputNames:
    """Where one input's files go, below their directories."""

    result: PurePath | None
    drawing: PurePath | None
    crops: PurePath | None


class SideFiles:
    """Names and writes those files, and removes an input's earlier ones if it fails."""

    def __init__(
        self,
        results: ResultDirectory | None = None,
        drawings: PictureDirectory | None = None,
        crops: PictureDirectory | None = None,
    ) -> None:
        self.results, self._drawings, self._crops = results, drawings, crops
        self._result_names = results.new_names() if results else None
        self._last_video: tuple[str, PurePath] | None = None
        self._video: tuple[PurePath, VideoWriter] | None = None
        self._failed: list[tuple[Input, OutputNames]] = []
        self._good_frames: set[PurePath | None] = set()  # a video may fail after some of them

    def check_ahead(self, sources: Sources, shard: tuple[int, int]) -> None:
        """Refuses, before anything is written, a listed input whose result has no place."""
        if not self.results:
            return
        root, suffix, names = self.results.root, self.results.suffix, self.results.new_names()
        for position, (path, relative) in enumerate(sources.listed):
            wanted = [whole := names.reserve(relative, None, suffix)]
            if is_video_name(path.name):
                frames = glob.escape(whole.stem) + "_" + "[0-9]" * 6 + suffix
                wanted = [whole.with_name(f.name) for f in (root / whole).parent.glob(frames)]
            for name in wanted if position % shard[1] == shard[0] else ():
                self.results.check(name)

    def reserve(self, item: Input) -> OutputNames:
        """Call for every input in order, done or not, so that names never depend on the rest."""
        frame = item.frame.number if item.frame else None
        return OutputNames(
            self._result_names.reserve(item.relative, frame, self.results.suffix)
            if self.results and self._result_names
            else None,
            self._reserve_drawing(self._drawings, item, frame) if self._drawings else None,
            self._crops.names.reserve(item.relative, frame, "_crops") if self._crops else None,
        )

    def _reserve_drawing(
        self, drawings: PictureDirectory, item: Input, frame: int | None
    ) -> PurePath:
        if not is_video_name(item.name):
            suffix = picture_suffix(item.relative.suffix)
            return drawings.names.reserve(item.relative, frame, suffix)
        if not self._last_video or self._last_video[0] != item.name:
            name = drawings.names.reserve(item.relative, None, f"{OUTPUT_MARK}.mp4")
            self._last_video = item.name, name
        return self._last_video[1]

    def lacks(self, item: Input, names: OutputNames) -> bool:
        """Whether an input that has its record must be run again for a file's sake."""
        if (drawing := self._drawing_path(item, names)) and not drawing.exists():
            return True
        result = self.results and names.result and os.path.join(self.results.root, names.result)
        return bool(result and not os.path.exists(result))

    def note(self, item: Input, names: OutputNames, failed: bool) -> None:
        """Call with each input's fate, whether it was met in this process or an earlier one."""
        if failed:
            self._failed.append((Input(item.name, item.relative, item.path), names))
        elif item.frame:
            self._good_frames |= {names.result, names.drawing}

    def write(self, item: Input, names: OutputNames, outcome: Outcome) -> None:
        if self._video and self._video[0] != names.drawing:
            self._close_video()
        if self.results and names.result and outcome.image_file is not None:
            self.results.write(names.result, item.relative, outcome.image_file)
        if self._crops and names.crops and not outcome.error:
            self._crops.replace_crops(names.crops, item.path, outcome.crops)
        if self._drawings and names.drawing and outcome.drawing:
            self._drawings.write(names.drawing, item.path, outcome.drawing)
        if self._drawings and names.drawing and outcome.drawn_frame and item.frame:
            if not self._video:
                path = self._drawings.video_path(names.drawing)
                self._video = names.drawing, VideoWriter(path, outcome.drawn_frame.size)
            self._video[1].add(outcome.drawn_frame, item.frame.time or 0)

    def finish(self) -> None:
        self._close_video()
        for path in dict(self._stale()):
            path.unlink(missing_ok=True)
        if self.results:
            self.results.finish()

    def keep_earlier(self) -> None:
        """Ends a run in which nothing worked. The command may be at fault, so results stay
        unless their image has changed since."""
        for path, photo in dict(self._stale()).items():
            if photo and photo.exists() and photo.stat().st_mtime_ns >= path.stat().st_mtime_ns:
                path.unlink()

    def abandon(self, reason: BaseException) -> None:
        if self._video:
            self._video[1].abandon(reason)

    def _stale(self) -> Iterator[tuple[Path, Path | None]]:
        """Our earlier files for the inputs that failed, each with its input."""
        photos = {item.relative.as_posix(): item.path for item, _ in self._failed}
        failed = (item.relative for item, _ in self._failed)
        # A JPEG has no frames.
        framed = {name for name in failed if picture_suffix(name.suffix).lower() == ".png"}
        for pictures in filter(None, (self._drawings, self._crops)):
            for path, relative in pictures.earlier_frames(framed):
                yield path, photos[relative.as_posix()]
        if self.results:
            for name, source in self.results.results_of(set(photos)):
                if name not in self._good_frames:
                    yield self.results.root / name, photos[source]
        for item, names in self._failed:
            drawing = self._drawing_path(item, names)
            if drawing and drawing.exists() and names.drawing not in self._good_frames:
                yield drawing, item.path
            if self._crops and names.crops:
                yield from ((crop, item.path) for crop in self._crops.crops_in(names.crops))

    def _drawing_path(self, item: Input, names: OutputNames) -> Path | None:
        if not (self._drawings and names.drawing):
            return None
        if is_video_name(item.name):
            return self._drawings.video_path(names.drawing)
        return self._drawings.path_for(names.drawing, item.path)

    def _close_video(self) -> None:
        video, self._video = self._video, None
        if video:
            video[1].close()
