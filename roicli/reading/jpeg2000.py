"""JPEG 2000 files with colour or opacity of more than 8 bits, through PyAV.

Pillow rounds their values to a byte. That leaves 10-bit data in a 16-bit file nearly black, and
wraps the brightest values round to 0.
"""

import numpy as np

from roicli.errors import InputError
from roicli.extras import require
from roicli.reading.pixels import Values

_CODESTREAM = b"\xff\x4f\xff\x51"  # its first marker, and that of the sizes which follow
_FIRST_DEPTH = 42  # bytes further on: a sign bit, and the first component's bits less one


def is_deep(data: bytes) -> bool:
    return (data[data.index(_CODESTREAM) + _FIRST_DEPTH] & 0x7F) + 1 > 8


def deep_values(data: bytes) -> Values:
    """(H,W,4) RGBA, as uint16."""
    av = require("av", "video", InputError)
    try:
        (frame,) = av.CodecContext.create("jpeg2000", "r").decode(av.Packet(data))
    except av.FFmpegError as error:
        raise InputError(f"damaged image: {error.strerror}") from error
    return np.asarray(
        frame.to_ndarray(format="rgba64le", src_color_range="JPEG", dst_color_range="JPEG")
    )
