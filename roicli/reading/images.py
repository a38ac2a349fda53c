"""The one way from image bytes to upright 8-bit RGB pixels."""

import io
import os
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from roicli.concurrency import map_ahead
from roicli.errors import InputError, UsageError, naming
from roicli.extras import require
from roicli.files import Place
from roicli.reading import jpeg2000
from roicli.reading.jpeg import with_end
from roicli.reading.pixels import Values, from_array, to_srgb
from roicli.reporting import track
from roicli.text import counted

MAX_PIXELS = 160_000_000  # under the count at which Pillow itself refuses
# Decoded by Pillow alone: its EPS reader, for one, would start Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
_DECODING_ERRORS = (
    OSError, ValueError, SyntaxError, EOFError, RuntimeError, LookupError, TypeError,
    ArithmeticError, struct.error,
)  # fmt: skip
_WIDE_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow's names for layouts of 16-bit colour
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@runtime_checkable
class Tensor(Protocol):
    """A torch tensor, known by its methods so that reading needs no torch."""

    def detach(self) -> Any: ...
    def is_floating_point(self) -> bool: ...


ImageSource = Place | bytes | bytearray | Image.Image | np.ndarray[Any, Any] | Tensor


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
    if isinstance(source, str | bytes | bytearray | os.PathLike):
        with image_file(source) as file:
            return file.read(enough_side)
    with _explaining():
        if isinstance(source, Image.Image):
            image = _copied(source)
        elif isinstance(source, np.ndarray):
            image = from_array(source)
        elif isinstance(source, Tensor):
            image = from_array(_tensor_values(source))
        else:
            raise InputError(
                f"an image must be a path, bytes, a PIL image, a NumPy array or a torch tensor, "
                f"not {type(source).__name__}"
            )
        if not image.width or not image.height:
            raise InputError("the image has no pixels")
        pixels = to_srgb(_upright(image))
        return Photo(pixels, *pixels.size)


def read_named_image(path: Path, enough_side: int | None = None) -> Photo:
    """For work that stops at a bad image, so that the error has to say which."""
    with naming(path):
        return read_image(path, enough_side)


def check_readable(paths: Sequence[Path]) -> None:
    """Decodes every image, so that long work finds its bad ones before it starts."""

    def fault(path: Path) -> str | None:
        try:
            read_named_image(path, enough_side=1)
        except InputError as error:
            return str(error)
        return None

    checked = map_ahead(fault, paths, threads=min(os.cpu_count() or 1, 8), depth=64)
    if faults := list(filter(None, track(checked, "Checking images", len(paths)))):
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
    with image_file(path) as file:
        return _displayed_size(file.image)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large()


class ImageFileReader:
    """An open image file. `image` has its header, and seeking in it chooses a page."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream if stream.seekable() else io.BytesIO(stream.read())
        self.image = _open(self._stream)

    def read(self, enough_side: int | None = None) -> Photo:
        """The first picture. This uses up the reader."""
        is_wide = self._is_wide()  # loading forgets it, and a PNG may be loaded for its size
        size = _displayed_size(self.image)
        return Photo(to_srgb(self._wide_colour() if is_wide else self._loaded(enough_side)), *size)

    def read_page(self) -> Image.Image:
        with _explaining():
            check_size(*self.image.size)
            return to_srgb(self._wide_colour() if self._is_wide() else _upright(self.image))

    def _is_wide(self) -> bool:
        if self.image.format == "JPEG2000":
            return self.image.mode in ("RGB", "RGBA", "LA") and jpeg2000.is_deep(self._bytes())
        return any(_WIDE_COLOUR.fullmatch(_layout(tile)) for tile in self.image.tile)

    def _bytes(self) -> bytes:
        self._stream.seek(0)
        return self._stream.read()

    def _loaded(self, enough_side: int | None) -> Image.Image:
        least_size = (enough_side, enough_side) if enough_side else None
        self.image.draft(None, least_size)
        try:
            self.image.load()
        except OSError:
            if self.image.format not in ("JPEG", "MPO"):
                raise
            mended = with_end(self._bytes())
            mended.draft(None, least_size)
            return _upright(mended)
        return _upright(self.image)

    def _wide_colour(self) -> Image.Image:
        if self.image.format == "JPEG2000":
            self.image.load()  # it refuses a file that is cut short, where FFmpeg may not
            image = from_array(jpeg2000.deep_values(self._bytes()))
        else:
            image = from_array(self._both_bytes())
        image.info["icc_profile"] = self.image.info.get("icc_profile")
        return image

    def _both_bytes(self) -> Values:
        """Pillow keeps the high byte of 16-bit colour, where 10-bit data has next to nothing.

        Told the opposite byte order, it keeps the low byte instead.
        """
        other = _open(self._stream)
        other.seek(self.image.tell())
        other.tile = [_with_bytes_swapped(tile) for tile in other.tile]
        high, low = (np.asarray(_upright(image)) for image in (self.image, other))
        return np.asarray(high.astype(np.uint16) << 8 | low)


@contextmanager
def image_file(source: Place | bytes | bytearray) -> Iterator[ImageFileReader]:
    """Whatever goes wrong with the file inside the block becomes an InputError."""
    with (
        _explaining(),
        io.BytesIO(source) if isinstance(source, bytes | bytearray) else open(source, "rb") as data,
    ):
        yield ImageFileReader(data)


def _layout(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _with_bytes_swapped(tile: Any) -> Any:
    layout = _WIDE_COLOUR.sub(lambda match: match[1] + _OTHER_BYTE_ORDER[match[2]], _layout(tile))
    return tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)


def _copied(image: Image.Image) -> Image.Image:
    try:
        return image.copy()
    except (AssertionError, AttributeError):  # Pillow has no error of its own for this
        raise InputError("the PIL image's file was closed before its pixels were read") from None


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise _too_large() from None
    except _DECODING_ERRORS as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot be read: {error.strerror.lower()}") from error
        raise InputError(f"damaged image: {error}") from error


def _too_large() -> InputError:
    return InputError(f"image is over the limit of {MAX_PIXELS // 10**6} megapixels")


def _open(stream: IO[bytes]) -> ImageFile.ImageFile:
    stream.seek(0)
    start = stream.read(12)
    if not start:
        raise InputError("not an image: the file is empty")
    try:
        image = Image.open(stream, formats=_FORMATS)
    except UnidentifiedImageError:
        if start[4:8] != b"ftyp" or start[8:] not in _HEIF_BRANDS:
            raise InputError("not an image: the content is in no known format") from None
        stream.seek(0)
        image = require("pillow_heif", "heic", InputError).HeifImageFile(stream)
    check_size(*image.size)
    if [(tile.codec_name, tile.args) for tile in image.tile] == [("ppm", ("RGB", 65535))]:
        # A 16-bit PPM, which Pillow would scale to 8 bits whatever its depth.
        image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]
    return image


def _orientation(image: Image.Image) -> object:
    """As in a viewer, EXIF that cannot be read turns nothing."""
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return None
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


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    # Not ImageOps.exif_transpose: it rewrites every tag, and fails on a camera's odd ones.
    turn = _TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _tensor_values(tensor: Tensor) -> np.ndarray[Any, Any]:
    """Channels last. Where either end could be the channels, torchvision's order holds."""
    values = tensor.detach().cpu()
    if values.ndim == 3 and values.shape[0] in (1, 3, 4):
        values = values.permute(1, 2, 0)
    return np.asarray(values.float() if tensor.is_floating_point() else values)
