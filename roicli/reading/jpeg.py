"""JPEG files that end early. Viewers show them, and published datasets hold some."""

import io
import re
from contextlib import suppress

import numpy as np
from PIL import Image, JpegImagePlugin

from roicli.errors import InputError

_END_MARKER = b"\xff\xd9"
_READ_AHEAD = 16  # bytes that the decoder wants beyond the blocks that it decodes
_MOST_LOST = 0.05  # of the picture's area
# A scan's header: its length, one component and its tables, then the first and last coefficient
# and the bits that it carries. This one brings a component's last coefficient to full precision.
_FINAL_SCAN = re.compile(rb"\xff\xda\0\x08\x01(.)..\x3f[\0\x10]", re.DOTALL)


def with_end(data: bytes) -> Image.Image:
    """The JPEG, opened with its end marker put back. It must have kept nearly all its picture."""
    ended = data + _END_MARKER
    image = _opened(ended)
    if image.info.get("progressive"):  # every scan covers the whole picture, and adds detail
        scans = _FINAL_SCAN.findall(data, image.fp.tell() if image.fp else 0)
        if bytes([image.layer[0][0]]) not in scans:  # the first component is the brightness
            raise InputError("damaged image: the file is cut short, and its detail is missing")
    elif (lost := _lost_share(data, ended)) > _MOST_LOST:
        raise InputError(f"damaged image: the file is cut short, and {lost:.0%} of it is missing")
    return image


def _lost_share(data: bytes, ended: bytes) -> float:
    """Without the marker, the decoder leaves lost blocks black. With it, they come out grey."""
    black, grey = _opened(data + bytes(_READ_AHEAD)), _opened(ended)
    for image in (black, grey):
        image.draft(None, (1, 1))
    black.load_prepare()  # else Pillow drops the pixels of a load that fails
    with suppress(OSError):
        black.load()
    black.tile = []  # keep what was decoded
    lost = (np.asarray(black) == 0) & (np.abs(np.asarray(grey) - 127.5) < 2)
    return float(np.atleast_3d(lost).all(2).mean())


def _opened(data: bytes) -> JpegImagePlugin.JpegImageFile:
    return JpegImagePlugin.JpegImageFile(io.BytesIO(data))
