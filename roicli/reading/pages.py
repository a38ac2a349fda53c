"""The pages of a TIFF file and the frames of an animation, read as a video's frames are."""

import os
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path

from PIL import ExifTags, Image

from roicli.errors import InputError, naming
from roicli.reading.images import image_file
from roicli.reading.video import Frame

# The further pictures in a JPEG or HEIC file are previews, depth maps and the like.
_PAGED_FORMATS = ("TIFF", "GIF", "WEBP", "PNG", "AVIF")
_PREVIEW_OR_MASK = 0b101  # in TIFF's NewSubfileType


def has_pages(source: Path | bytes) -> bool:
    """Whether an image file holds several pictures. Only headers are read."""
    if isinstance(source, Path) and not _may_have_pages(source):
        return False
    first_found = False
    try:
        with image_file(source) as file:
            if file.image.format not in _PAGED_FORMATS:
                return False
            first_found = True
            if file.image.format != "TIFF":
                return bool(getattr(file.image, "is_animated", False))
            return len(list(islice(_each_page(file.image), 2))) == 2
    except InputError:
        return first_found  # then it is a later page that is damaged


def read_pages(source: Path | bytes, every: int = 1) -> Iterator[Frame]:
    with image_file(source) as file:
        milliseconds = 0.0
        is_timed = file.image.format != "TIFF"
        for number, page in enumerate(_each_page(file.image)):
            time = round(milliseconds / 1000, 4) if is_timed else None
            if is_timed:
                page.load()  # WebP tells a frame's duration only then
                milliseconds += page.info.get("duration", 0)
            if number % every == 0:
                try:
                    yield Frame(number, time, file.read_page())
                except InputError as error:
                    yield Frame(number, time, error=str(error))


def each_picture(paths: Iterable[Path]) -> Iterator[Path | Image.Image]:
    """The files, with each page in place of a file that has several."""
    for path in paths:
        if not has_pages(path):
            yield path
            continue
        with naming(path):
            for page in read_pages(path):
                if page.image is None:
                    raise InputError(f"page {page.number}: {page.error}")
                yield page.image


def _may_have_pages(path: Path) -> bool:
    """A quick no for JPEG, and for a pipe, whose bytes can be read only once."""
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb", buffering=0) as stream:
            return stream.read(2) != b"\xff\xd8"
    except OSError:
        return False


def _each_page(image: Image.Image) -> Iterator[Image.Image]:
    """The same image, moved on to each of its pages."""
    for index in count():
        try:
            image.seek(index)
        except EOFError:
            return
        kind = getattr(image, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0)
        if not kind & _PREVIEW_OR_MASK:
            yield image
