"""Drawn frames as an H.264 video."""

from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from roicli.extras import require
from roicli.files import replacing

_TICK = Fraction(1, 90_000)


class VideoWriter:
    """Frames keep their times. The file appears only on `close`."""

    def __init__(self, path: Path, size: tuple[int, int]) -> None:
        self._av = require("av", "video")
        self._open = ExitStack()
        temporary = self._open.enter_context(replacing(path))
        self._container = self._open.enter_context(
            self._av.open(str(temporary.absolute()), "w", format="mp4")
        )
        self._stream: Any = self._container.add_stream("libx264", options={"preset": "veryfast"})
        codec = self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)  # 4:2:0 needs even sides
        codec.pix_fmt = "yuv420p"
        self._stream.time_base = codec.time_base = _TICK
        self._last_tick = -1

    def add(self, image: Image.Image, time: float) -> None:
        frame = self._av.VideoFrame.from_image(image)
        self._last_tick = max(round(time / _TICK), self._last_tick + 1)
        frame.pts, frame.time_base = self._last_tick, _TICK
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._open:
            self._container.mux(self._stream.encode())

    def abandon(self, reason: BaseException) -> None:
        self._open.__exit__(type(reason), reason, None)
