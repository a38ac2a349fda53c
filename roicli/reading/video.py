"""Frames of a video file, through PyAV."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from roicli.errors import InputError
from roicli.extras import require
from roicli.reading.images import MAX_PIXELS

# Real containers only: a playlist under a video's name would make FFmpeg open other addresses.
_OPTIONS = {
    "format_whitelist": "mov,mp4,avi,matroska,webm,mpeg,mpegts,mpegvideo,asf",
    "protocol_whitelist": "none",
}


@dataclass(frozen=True)
class Frame:
    """`time` is in seconds from the first frame."""

    number: int
    time: float
    image: Image.Image


def read_frames(path: Path, every: int = 1) -> Iterator[Frame]:
    av = require("av", "video", InputError)
    try:
        with path.open("rb") as stream, av.open(stream, options=_OPTIONS) as container:
            if not container.streams.video:
                raise InputError("the file holds no video")
            video = container.streams.video[0]
            if video.codec_context.width * video.codec_context.height > MAX_PIXELS:
                raise InputError(f"frames are over the limit of {MAX_PIXELS // 10**6} megapixels")
            start, number = None, -1
            for number, frame in enumerate(container.decode(video)):
                time = (
                    number / float(video.guessed_rate or 25) if frame.time is None else frame.time
                )
                start = time if start is None else start
                if number % every == 0:
                    upright = frame.to_image().rotate(frame.rotation, expand=True)
                    yield Frame(number, round(time - start, 4), upright)
            if number < 0:
                raise InputError("damaged video: no frame could be decoded")
    except av.FFmpegError as error:
        raise InputError(f"damaged video: {error.strerror}") from error
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from error


class FrameFinder:
    """Frames by number. Rising numbers of one video are decoded in a single pass."""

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
        raise InputError(f"the video has no frame {number}")
