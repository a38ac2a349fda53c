"""Drawn frames as an H.264 video."""

from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from roicli.extras import require
from roicli.files import replacing

_TICK = Fraction(1, 90_000)
# FFmpeg's numbers for BT.709 and limited range. Without tags, players guess by the frame's size.
_COLOUR_TAGS = {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 1}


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
        for tag, value in _COLOUR_TAGS.items():
            setattr(codec, tag, value)
        self._stream.time_base = codec.time_base = _TICK
        self._last_tick = -1

    def add(self, image: Image.Image, time: float) -> None:
        codec = self._stream.codec_context
        frame = self._av.VideoFrame.from_image(image).reformat(
            codec.width, codec.height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        self._last_tick = max(round(time / _TICK), self._last_tick + 1)
        frame.pts, frame.time_base = self._last_tick, _TICK
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._open:
            self._container.mux(self._stream.encode())

    def abandon(self, reason: BaseException) -> None:
        self._open.__exit__(type(reason), reason, None)
