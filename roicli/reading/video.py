"""Frames of a video file as a player shows them, through PyAV."""

import heapq
import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from roicli.errors import InputError
from roicli.extras import require
from roicli.reading.images import check_size
from roicli.reading.video_length import is_cut_short

# Real containers only: a playlist under a video's name would make FFmpeg open other addresses.
_OPTIONS = {
    "format_whitelist": "mov,mp4,avi,matroska,webm,mpeg,mpegts,mpegvideo,asf",
    "protocol_whitelist": "none",
}
_WITHOUT_DISPLAY_TIMES = ("avi", "asf")  # these stamp a packet with its time of decoding only


@dataclass(frozen=True)
class Frame:
    """A video's frame or an image's page, with either its `image` or an `error`.

    `time` is in seconds from the first frame. The pages of a document have none.
    """

    number: int
    time: float | None
    image: Image.Image | None = None
    error: str | None = None


def read_video(path: Path, every: int = 1) -> Iterator[Frame]:
    av = require("av", "video", InputError)
    # Before 19, PyAV refuses a title that is not UTF-8. From then on, it refuses this keyword.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with (
            path.open("rb") as stream,
            av.open(stream, container_options=_OPTIONS, **lenient) as container,
        ):
            video = _Video(av, container, is_cut_short(stream, container.format.name))
            yield from video.frames(every)
    except av.FFmpegError as error:
        raise InputError(f"damaged video: {error.strerror}") from error
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from error
    except ValueError as error:  # PyAV's own, for what it has no name for
        raise InputError(f"damaged video: {error}") from error


class _Video:
    """The first video stream of an open container."""

    def __init__(self, av: Any, container: Any, cut_short: bool) -> None:
        self._av, self._container, self._cut_short = av, container, cut_short
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover]
        if not streams:
            raise InputError("the file holds no video")
        self._stream = streams[0]
        if self._stream.codec_context is None:
            raise InputError("the video's codec is unknown to FFmpeg; convert it to H.264")
        self._pixel_aspect = self._stream.sample_aspect_ratio or 1
        self._displayed_size(self._stream.codec_context)
        self._stamp = "dts" if container.format.name in _WITHOUT_DISPLAY_TIMES else "pts"
        self._turns: dict[int, tuple[bool, int]] = {}

    def frames(self, every: int) -> Iterator[Frame]:
        period = 1 / float(self._stream.guessed_rate or 25)
        start, time, number = None, -period, -1
        for number, (stamp, frame) in enumerate(self._decoded()):
            last, time = time, time + period  # unless the file states a time that rises
            if stamp is not None and math.isfinite(stamp):
                stated = float(stamp * self._stream.time_base)
                start = stated - time if start is None else start
                time = stated - start if stated - start > last else time
            if number % every:
                continue
            if frame is None or frame.is_corrupt:
                yield Frame(number, round(time, 4), error=f"frame {number} is damaged")
            else:
                yield Frame(number, round(time, 4), self._displayed(frame))
        if number < 0:
            raise InputError("damaged video: no frame could be decoded")
        if self._cut_short:
            raise InputError(f"damaged video: the file is cut short after frame {number}")

    def _decoded(self) -> Iterator[tuple[float | None, Any]]:
        """Each frame with its time stamp, in the order of display. A lost frame is None."""
        # Frames come out later than their packets go in, and in another order. So each packet's
        # stamp waits until a later frame shows whether its own came. Some packets rightly give no
        # frame, so that counts as a loss only from a refused packet to the next key frame.
        waiting: list[float] = []
        given_up: set[float] = set()
        damaged_until, any_decoded = -math.inf, False
        for packet in self._packets():
            stamp = getattr(packet, self._stamp, None)
            try:
                frames = self._stream.codec_context.decode(packet)
                if damaged_until == math.inf and stamp is not None and packet.is_keyframe:
                    damaged_until = stamp
            except self._av.FFmpegError:
                frames, damaged_until = [], math.inf
                stamp = -math.inf if stamp is None and packet is not None else stamp
            if stamp is not None:
                heapq.heappush(waiting, stamp)
            for frame in frames:
                if (shown := getattr(frame, self._stamp)) in given_up:
                    continue
                while waiting and waiting[0] <= (-math.inf if shown is None else shown):
                    if (lost := heapq.heappop(waiting)) != shown and lost < damaged_until:
                        given_up.add(lost)
                        yield lost, None
                any_decoded = True
                yield shown, frame
        if any_decoded and not self._cut_short:
            yield from ((lost, None) for lost in sorted(waiting) if lost < damaged_until)

    def _packets(self) -> Iterator[Any]:
        """The stream's packets, and then None, which makes a decoder give up what it holds."""
        try:
            for packet in self._container.demux(self._stream):
                if packet.size and not (self._cut_short and packet.is_corrupt):
                    yield packet
        except self._av.FFmpegError:
            self._cut_short = True
        yield None

    def _displayed_size(self, picture: Any) -> tuple[int, int]:
        size = max(round(picture.width * self._pixel_aspect), 1), picture.height
        check_size(max(size[0], picture.width), size[1])
        return size

    def _displayed(self, frame: Any) -> Image.Image:
        width, height = self._displayed_size(frame)
        # Unless it is told the ranges, older PyAV ignores the frame's colour tags.
        image: Image.Image = frame.to_image(
            width=width, height=height, src_color_range=frame.color_range, dst_color_range="JPEG"
        )
        if frame.rotation not in self._turns:
            self._turns[frame.rotation] = _turn(frame)
        mirrored, degrees = self._turns[frame.rotation]
        if mirrored:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return image.rotate(degrees, expand=True) if degrees else image


def _turn(frame: Any) -> tuple[bool, int]:
    """Whether to mirror a frame, and by how many degrees to turn it anticlockwise after that."""
    matrix = None
    with suppress(ValueError):  # side data of a kind that PyAV does not know
        matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, frame.rotation if abs(frame.rotation) <= 180 else 0
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # (x, y) goes to (ax + cy, bx + dy)
    mirrored = a * d < b * c
    return mirrored, -round(math.degrees(math.atan2(-b, -a) if mirrored else math.atan2(b, a)))
