"""The files that each input gets besides its record: drawing, crops, and labels or features."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePath

from roicli.files import replacing
from roicli.reading.names import OUTPUT_MARK, is_video_name
from roicli.reading.sources import Input
from roicli.running.tasks import Outcome
from roicli.writing.drawing import picture_suffix
from roicli.writing.places import OutputTree
from roicli.writing.video import VideoWriter


@dataclass(frozen=True)
class Names:
    own: PurePath | None
    drawing: PurePath | None
    crops: PurePath | None


class SideFiles:
    """Own files may wait in a `staging` folder, so a failed run leaves earlier ones whole."""

    def __init__(
        self,
        own: OutputTree | None = None,
        own_suffix: str = "",
        drawings: OutputTree | None = None,
        crops: OutputTree | None = None,
        staging: str | None = None,
    ) -> None:
        self._own, self._own_suffix, self._drawings, self._crops = own, own_suffix, drawings, crops
        self._staging = own.root / staging if own and staging else None
        self.common: dict[PurePath, bytes] = {}  # files of the whole run, beside the own ones
        self._last: tuple[Input, Names] | None = None
        self._video: tuple[PurePath, VideoWriter] | None = None

    def reserve(self, item: Input) -> Names:
        """Call for every input in order, done or not, so that names never depend on the rest."""
        if self._last and item.frame and self._last[0].frame and self._last[0].name == item.name:
            return self._last[1]
        suffix = picture_suffix(item.relative.suffix)
        drawn_suffix = f"{OUTPUT_MARK}.mp4" if is_video_name(item.name) else suffix
        names = Names(
            self._own.reserve(item.relative, self._own_suffix) if self._own else None,
            self._drawings.reserve(item.relative, drawn_suffix) if self._drawings else None,
            self._crops.reserve(item.relative, suffix) if self._crops else None,
        )
        self._last = item, names
        return names

    def lacks(self, item: Input, names: Names) -> bool:
        """Whether an input that has its record must be run again for a file's sake."""
        if (
            item.frame
            and self._drawings
            and names.drawing
            and not (self._drawings.root / names.drawing).exists()
        ):
            return True
        if not (self._own and names.own):
            return False
        name = _of_frame(names.own, item)
        return not any((root / name).exists() for root in (self._own.root, self._staging) if root)

    def write(self, item: Input, names: Names, outcome: Outcome) -> None:
        if self._video and self._video[0] != names.drawing:
            self._close_video()
        if self._own and names.own and outcome.own_file is not None:
            self._write_own(_of_frame(names.own, item), outcome.own_file)
        if self._crops and names.crops:
            for part, data in outcome.crops:
                name = _of_frame(names.crops, item)
                self._crops.write(name.with_stem(name.stem + part), data)
        if self._drawings and names.drawing and outcome.drawing:
            self._drawings.write(names.drawing, outcome.drawing)
        if self._drawings and names.drawing and outcome.drawn_frame and item.frame:
            if not self._video:
                path = OutputTree.place(self._drawings, names.drawing)  # its name is always marked
                self._video = names.drawing, VideoWriter(path, outcome.drawn_frame.size)
            self._video[1].add(outcome.drawn_frame, item.frame.time)

    def _write_own(self, name: PurePath, data: bytes) -> None:
        assert self._own is not None
        path = self._own.place(name)
        with replacing(self._staging / name if self._staging else path) as temporary:
            temporary.write_bytes(data)

    def clear_staged(self) -> None:
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)

    def finish(self) -> None:
        self._close_video()
        for name, data in self.common.items():
            self._write_own(name, data)
        if self._own and self._staging:
            staged: list[Path] = [path for path in self._staging.rglob("*") if path.is_file()]
            moves = [(path, self._own.place(path.relative_to(self._staging))) for path in staged]
            for path, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(path, target)
            self.clear_staged()

    def abandon(self, reason: BaseException) -> None:
        if self._video:
            self._video[1].abandon(reason)

    def _close_video(self) -> None:
        video, self._video = self._video, None
        if video:
            video[1].close()


def _of_frame(name: PurePath, item: Input) -> PurePath:
    return name.with_stem(f"{name.stem}_{item.frame.number:06d}") if item.frame else name
