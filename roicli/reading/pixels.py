"""Pixels of any depth and colour space, as the 8-bit sRGB that the network was trained on."""

import functools
import io
import itertools
import math
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageFile

from roicli.errors import InputError

Values = np.ndarray[Any, Any]

_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_STRAY_SHARE = 0.001  # of pixels, which may be hot, dead or a glint without setting the scale
_OVERSHOOT = 0.5  # filters and resampling take floats a little past white, and half as far past 0
_SAMPLED_PIXELS = 250_000


def to_srgb(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it on white. It has no metadata left that could apply twice."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(to_8_bit(np.asarray(image)))
    opacity = None
    colour_mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        opacity = image.getchannel("A")
    if image.mode not in (colour_mode, "CMYK"):
        image = image.convert(colour_mode)
    if isinstance(profile, bytes) and (transform := _profile_transform(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if opacity:  # hidden pixels are not scored
        image = Image.composite(image, Image.new("RGB", image.size, "white"), opacity)
    if isinstance(image, ImageFile.ImageFile):  # its reader may still need its metadata
        image = image.copy()
    image.info = {}
    return image


@functools.lru_cache(16)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB in effect, or that a viewer would ignore as unusable."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    colours = list(itertools.product(range(0, 256, 51), repeat=Image.getmodebands(mode)))
    probe = Image.frombytes(mode, (len(colours), 1), bytes(itertools.chain(*colours)))
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None


def from_array(array: Values) -> Image.Image:
    """Grey (H,W), RGB (H,W,3) or RGBA (H,W,4) values of any numeric type."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise InputError(f"an image array must be (height, width, 3) RGB, not {array.shape}")
    if array.dtype.kind not in "biuf":
        raise InputError(f"an image array must hold numbers, not {array.dtype}")
    if array.shape[2:] == (4,):  # opacity fills its range even where the colours do not
        return Image.fromarray(np.dstack([to_8_bit(array[:, :, :3]), to_8_bit(array[:, :, 3])]))
    return Image.fromarray(to_8_bit(array))


def to_8_bit(values: Values) -> Values:
    if values.dtype == np.uint8:
        return values
    scaled = values.astype(np.float32)
    white = _white(scaled, has_fractions=values.dtype.kind in "fb")
    scaled.clip(0, white, out=scaled)  # first, as a map's mark for "no data" would overflow
    scaled *= 255 / white
    return np.rint(scaled, out=scaled).astype(np.uint8)


def _white(values: Values, has_fractions: bool) -> float:
    """The value that stands for white. Files do not state it, so the values have to tell."""
    lowest, highest = float(values.min()), float(values.max())
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / _SAMPLED_PIXELS))
    sample = values[::step, ::step]
    lit = sample[sample > 0]  # so that small things on black are not taken for stray pixels
    bright = float(np.quantile(lit, 1 - _STRAY_SHARE, method="lower")) if lit.size else highest
    room = 1 + _OVERSHOOT * has_fractions
    whites = (1, *_WHITES) if has_fractions else _WHITES
    white: float = next((white for white in whites if bright <= white * room), 0)
    if has_fractions and room < bright < 16 and (lit % 1).any():
        white = bright  # a 0-1 picture with highlights, which would be black as 0-255
    elif not has_fractions and 255 < white < 65535 and not (lit % 257).any():
        white = 65535  # a dark 8-bit picture that was widened to 16 bits
    dark = np.quantile(sample, _STRAY_SHARE, method="higher") if lowest < 0 else lowest
    if not white or not dark >= -white * (room - 1) / 2:
        raise InputError(
            f"pixel values run from {lowest:g} to {highest:g}; scale them to 0-255 or 0-1"
        )
    return white
