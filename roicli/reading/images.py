"""The one way from image bytes to upright 8-bit RGB pixels."""

import io
import os
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from roicli.concurrency import map_ahead
from roicli.errors import InputError, UsageError
from roicli.extras import require
from roicli.reporting import progress
from roicli.text import counted

MAX_PIXELS = 160_000_000  # under the count at which Pillow itself refuses
# Decoded by Pillow alone: its EPS reader, for one, would start Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error)
_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")  # odd EXIF
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@runtime_checkable
class Tensor(Protocol):
    """A torch tensor, known by its methods so that reading needs no torch."""

    def detach(self) -> Any: ...
    def is_floating_point(self) -> bool: ...


ImageSource = (
    str | os.PathLike[str] | bytes | bytearray | Image.Image | np.ndarray[Any, Any] | Tensor
)


@dataclass(frozen=True)
class Photo:
    """`width` and `height` are the image's own; `pixels` may have been decoded smaller."""

    pixels: Image.Image
    width: int
    height: int

    @property
    def hw(self) -> tuple[int, int]:
        return self.height, self.width


def read_image(source: ImageSource, enough_side: int | None = None) -> Photo:
    """A large JPEG is decoded at a fraction of its size that keeps `enough_side` pixels a side."""
    try:
        if isinstance(source, Image.Image):
            return _decode(_copied(source), None)
        if isinstance(source, np.ndarray):
            return _decode(_from_array(source), None)
        if isinstance(source, Tensor):
            return _decode(_from_array(_tensor_values(source)), None)
        if not isinstance(source, str | bytes | bytearray | os.PathLike):
            raise InputError(
                f"an image must be a path, bytes, a PIL image, a NumPy array or a torch tensor, "
                f"not {type(source).__name__}"
            )
        in_memory = isinstance(source, bytes | bytearray)
        with io.BytesIO(source) if in_memory else open(source, "rb") as stream:  # type: ignore[arg-type]
            return _decode(_open(stream), enough_side)
    except _DECODING_ERRORS as error:
        raise _explain(error) from error


def read_named_image(path: Path, enough_side: int | None = None) -> Photo:
    """For work that stops at a bad image, so that the error has to say which."""
    try:
        return read_image(path, enough_side)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def check_readable(paths: Sequence[Path]) -> None:
    """Decodes every image, so that long work finds its bad ones before it starts."""

    def fault(path: Path) -> str | None:
        try:
            read_named_image(path, enough_side=1)
        except InputError as error:
            return str(error)
        return None

    faults = []
    with progress("Checking images", len(paths)) as advance:
        for found in map_ahead(fault, paths, threads=min(os.cpu_count() or 1, 8), depth=64):
            faults += [found] if found else []
            advance()
    if faults:
        raise UsageError(
            f"{counted(len(faults), 'image')} cannot be read and must be replaced or removed: "
            + "; ".join(faults[:3] + ["..."] * (len(faults) > 3))
        )


def snapshot(image: ImageSource) -> ImageSource:
    """A private copy of an image that its owner could still change, such as a frame buffer."""
    if isinstance(image, np.ndarray):
        return image.copy()
    if isinstance(image, bytearray):
        return bytes(image)
    if isinstance(image, Tensor):
        copy: Tensor = image.detach().to("cpu", copy=True)
        return copy
    if isinstance(image, Image.Image):
        with suppress(InputError, *_DECODING_ERRORS):  # reading it will say what is wrong
            return _copied(image)
    return image


def image_size(path: Path) -> tuple[int, int]:
    """Width and height as displayed, from the header where the format allows."""
    try:
        with path.open("rb") as stream:
            return _displayed_size(_open(stream))
    except _DECODING_ERRORS as error:
        raise _explain(error) from error


def _copied(image: Image.Image) -> Image.Image:
    try:
        return image.copy()
    except (AssertionError, AttributeError):  # Pillow has no error of its own for this
        raise InputError("the PIL image's file was closed before its pixels were read") from None


def _explain(error: Exception) -> InputError:
    if isinstance(error, OSError) and error.strerror:
        return InputError(f"cannot be read: {error.strerror.lower()}")
    return InputError(f"damaged image: {error}")


def _open(stream: IO[bytes]) -> Image.Image:
    if not stream.seekable():
        stream = io.BytesIO(stream.read())
    start = stream.read(12)
    if not start:
        raise InputError("not an image: the file is empty")
    formats: tuple[str, ...] = _FORMATS
    if start[4:8] == b"ftyp" and start[8:] in _HEIF_BRANDS:
        require("pillow_heif", "heic", InputError).register_heif_opener()
        formats = ("HEIF", "AVIF")
    try:
        image = Image.open(stream, formats=formats)
    except UnidentifiedImageError:
        raise InputError("not an image: the content is in no known format") from None
    except Image.DecompressionBombError:
        raise InputError(f"image is over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"image is over the limit of {MAX_PIXELS // 10**6} megapixels")
    return image


def _orientation(image: Image.Image) -> object:
    """As in a viewer, EXIF that cannot be read turns nothing."""
    if image.format == "PNG" and "exif" not in image.info:
        image.load()  # it may follow the pixels, whose own faults must not be passed over
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return None


def _displayed_size(image: Image.Image) -> tuple[int, int]:
    # Pillow reports a TIFF's size already turned.
    turned = image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8)
    return (image.height, image.width) if turned else image.size


def _decode(image: Image.Image, enough_side: int | None) -> Photo:
    width, height = _displayed_size(image)
    if not width or not height:
        raise InputError("the image has no pixels")
    if enough_side:
        image.draft(None, (enough_side, enough_side))
    image.load()
    # Not ImageOps.exif_transpose: it rewrites every tag, and fails on a camera's odd ones.
    if (turn := _TURNS.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    return Photo(_to_rgb(image), width, height)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_8_bit(np.asarray(image)))
    if image.has_transparency_data:  # as a viewer shows it: hidden pixels are not scored
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bit(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """White is 65535 in 16 bits. Wider types name no white, so the values have to tell."""
    if values.dtype == np.uint8:
        return values
    lowest, highest = float(values.min()), float(values.max())
    if not 0 <= lowest <= highest <= 65535:
        raise InputError(f"pixel values run from {lowest:g} to {highest:g}; scale them to 0-255")
    # Filters and resampling take floats a little past white.
    brightest = highest / 1.5 if values.dtype.kind == "f" else highest
    if (values.dtype.kind, values.dtype.itemsize) == ("u", 2) or brightest > 255:
        white = 65535
    else:
        white = 1 if brightest <= 1 and values.dtype.kind in "fb" else 255
    return np.rint(values.astype(np.float32) * (255 / white)).clip(max=255).astype(np.uint8)


def _from_array(array: np.ndarray[Any, Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise InputError(f"an image array must be (height, width, 3) RGB, not {array.shape}")
    return Image.fromarray(_to_8_bit(array))


def _tensor_values(tensor: Tensor) -> np.ndarray[Any, Any]:
    """Channels last. Where either end could be the channels, torchvision's order holds."""
    values = tensor.detach().cpu()
    if values.ndim == 3 and values.shape[0] in (1, 3, 4):
        values = values.permute(1, 2, 0)
    return np.asarray(values.float() if tensor.is_floating_point() else values)
