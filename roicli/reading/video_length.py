"""Whether a video file is shorter than its own structure says.

FFmpeg ends quietly where most containers are cut. Frame counts and durations do not show the cut
reliably, because edit lists, dropped frames and longer sound tracks change them too.
"""

import io
from collections.abc import Callable
from typing import BinaryIO

# From a chunk's first 24 bytes: how far on the next one starts, or 0 where that cannot be told.
Step = Callable[[bytes], int]

_MP4_BOXES = (b"ftyp", b"styp", b"moov", b"moof", b"mdat", b"free", b"skip", b"wide", b"sidx",
              b"uuid", b"meta")  # fmt: skip
_ASF_HEADER_OR_DATA = (b"\x30\x26\xb2\x75", b"\x36\x26\xb2\x75")
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_MPEG_PACK = b"\0\0\1\xba"
_TS_PACKET_BYTES = 188


def is_cut_short(stream: BinaryIO, container: str) -> bool:
    """`container` is FFmpeg's name for the format. The stream's position is kept."""
    if not stream.seekable():
        return False
    before, size = stream.tell(), stream.seek(0, io.SEEK_END)
    position, step = 0, _STEPS.get(container.partition(",")[0])
    if container in ("mpeg", "mpegts"):  # small chunks, so start near the end
        position = _last_mpeg_chunk(stream, size, container)
    while step and position < size:
        stream.seek(position)
        head = stream.read(24).ljust(24, b"\0")
        length = step(head)
        position += length
        if not length or (head[:4] == _MATROSKA_SEGMENT and length > 12):
            break  # what follows a whole segment is not part of the video
    stream.seek(before)
    return position > size


def _mp4_box(head: bytes) -> int:
    length = int.from_bytes(head[:4])
    return (int.from_bytes(head[8:16]) if length == 1 else length) if head[4:8] in _MP4_BOXES else 0


def _riff_chunk(head: bytes) -> int:
    length = int.from_bytes(head[4:8], "little")
    return 8 + length if head[:4] == b"RIFF" and 0 < length < 0xFFFFFFFF else 0


def _asf_object(head: bytes) -> int:
    return int.from_bytes(head[16:24], "little") if head[:4] in _ASF_HEADER_OR_DATA else 0


def _matroska_element(head: bytes) -> int:
    """An id and a length, each as wide as its leading zero bits say."""
    id_bytes = 9 - head[0].bit_length()
    length_bytes = 9 - head[id_bytes].bit_length()
    if id_bytes > 4 or length_bytes > 8:
        return 0
    unknown = (1 << 7 * length_bytes) - 1  # a live recording's: its children follow at once
    length = int.from_bytes(head[id_bytes : id_bytes + length_bytes]) & unknown
    return id_bytes + length_bytes + (0 if length == unknown else length)


def _program_stream_packet(head: bytes) -> int:
    if head[:4] == _MPEG_PACK:
        return 14 + (head[13] & 7) if head[4] & 0x40 else 12  # MPEG-2 or MPEG-1
    return 6 + int.from_bytes(head[4:6]) if head[:3] == b"\0\0\1" and head[3] > 0xBA else 0


def _last_mpeg_chunk(stream: BinaryIO, size: int, container: str) -> int:
    if container == "mpegts":
        stream.seek(0)
        is_plain = stream.read(3 * _TS_PACKET_BYTES)[::_TS_PACKET_BYTES] == b"GGG"  # sync bytes
        return size + -size % _TS_PACKET_BYTES if is_plain else size
    start = stream.seek(max(size - (1 << 20), 0))
    found = stream.read().rfind(_MPEG_PACK)
    return start + found if found >= 0 else size


_STEPS: dict[str, Step] = {
    "mov": _mp4_box,
    "avi": _riff_chunk,
    "asf": _asf_object,
    "matroska": _matroska_element,
    "mpeg": _program_stream_packet,
}
