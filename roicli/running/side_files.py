"""The files that each input gets besides its record: drawing, crops, and labels or features."""

import os
import shutil
from dataclasses import dataclass
from pathlib import PurePath

from roicli.files import replacing
from roicli.reading.names import OUTPUT_MARK, is_video_name
from roicli.reading.sources import Input
from roicli.running.tasks import Outcome
from roicli.writing.directories import OutputTree, PictureTree
from roicli.writing.drawing import picture_suffix
from roicli.writing.video import VideoWriter


@dataclass(frozen=True)
class Names:
    own: PurePath | None
    drawing: PurePath | None
    crops: PurePath | None


class SideFiles:
    """An own file that would replace another waits in a hidden folder until the run has ended."""

    def __init__(
        self,
        own: OutputTree | None = None,
        own_suffix: str = "",
        drawings: PictureTree | None = None,
        crops: PictureTree | None = None,
        shard: int = 0,
    ) -> None:
        self._own, self._own_suffix, self._drawings, self._crops = own, own_suffix, drawings, crops
        self.has_own = own is not None
        self._staging = own.root / f".staged-{shard}" if own else None
        self.common: dict[PurePath, bytes] = {}  # files of the whole run, beside the own ones
        self._last_video: tuple[str, PurePath] | None = None
        self._video: tuple[PurePath, VideoWriter] | None = None

    def reserve(self, item: Input) -> Names:
        """Call for every input in order, done or not, so that names never depend on the rest."""
        name = item.relative
        if item.frame:
            name = name.with_stem(f"{name.stem}_{item.frame.number:06d}")
        return Names(
            self._own.reserve(name, self._own_suffix) if self._own else None,
            self._reserve_drawing(self._drawings, item) if self._drawings else None,
            self._crops.reserve(name, "_crops") if self._crops else None,
        )

    def _reserve_drawing(self, drawings: PictureTree, item: Input) -> PurePath:
        if not is_video_name(item.name):
            return drawings.reserve(item.relative, picture_suffix(item.relative.suffix))
        if not self._last_video or self._last_video[0] != item.name:
            self._last_video = item.name, drawings.reserve(item.relative, f"{OUTPUT_MARK}.mp4")
        return self._last_video[1]

    def lacks(self, item: Input, names: Names) -> bool:
        """Whether an input that has its record must be run again for a file's sake."""
        if self._drawings and names.drawing:
            name = (
                names.drawing if item.frame else self._drawings.name_for(names.drawing, item.path)
            )
            if not (self._drawings.root / name).exists():
                return True
        return bool(self._own and names.own and not (self._own.root / names.own).exists())

    def write(self, item: Input, names: Names, outcome: Outcome) -> None:
        if self._video and self._video[0] != names.drawing:
            self._close_video()
        if names.own and outcome.own_file is not None:
            self._write_own(names.own, outcome.own_file)
        if self._crops and names.crops and not outcome.error:
            self._crops.replace_crops(names.crops, item.path, outcome.crops)
        if self._drawings and names.drawing and outcome.drawing:
            self._drawings.write(self._drawings.name_for(names.drawing, item.path), outcome.drawing)
        if self._drawings and names.drawing and outcome.drawn_frame and item.frame:
            if not self._video:
                path = self._drawings.place(names.drawing)
                self._video = names.drawing, VideoWriter(path, outcome.drawn_frame.size)
            self._video[1].add(outcome.drawn_frame, item.frame.time)

    def clear_staged(self) -> None:
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)

    def finish(self) -> None:
        self._close_video()
        for name, data in self.common.items():
            self._write_own(name, data)
        if self._own and self._staging:
            staged = [path for path in self._staging.rglob("*") if path.is_file()]
            moves = [(path, self._own.place(path.relative_to(self._staging))) for path in staged]
            for path, target in moves:
                os.replace(path, target)
            self.clear_staged()

    def abandon(self, reason: BaseException) -> None:
        if self._video:
            self._video[1].abandon(reason)

    def _write_own(self, name: PurePath, data: bytes) -> None:
        assert self._own is not None and self._staging is not None
        path = self._own.place(name)
        with replacing(self._staging / name if path.exists() else path) as temporary:
            temporary.write_bytes(data)

    def _close_video(self) -> None:
        video, self._video = self._video, None
        if video:
            video[1].close()
