"""Detections drawn on a photo, and cut out of it."""

import colorsys
import functools
import io
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from roicli.files import SIGNATURE
from roicli.results.types import Detections
from roicli.text import printable

_JPEG_SUFFIXES = (".jpg", ".jpeg")
_FONT = Path(__file__).parent / "font" / "DejaVuSans-subset.ttf"

Colour = tuple[int, int, int]
Rectangle = tuple[int, int, int, int]  # left, top, right, bottom; the last two lie outside


def class_colour(class_id: int) -> Colour:
    """Light enough for black text; golden-ratio steps keep neighbouring classes apart."""
    red, green, blue = colorsys.hsv_to_rgb(class_id * 0.618034 % 1, 0.55 + 0.2 * (class_id % 2), 1)
    return round(red * 255), round(green * 255), round(blue * 255)


@functools.lru_cache(16)
def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(io.BytesIO(_FONT.read_bytes()), size)


def draw_detections(image: Image.Image, detections: Detections) -> Image.Image:
    """A copy of the image with every box, and a label for each that has room for one."""
    best_first = detections[np.argsort(-detections.scores, kind="stable")]
    texts = map("{} {:.2f}".format, best_first.labels, best_first.scores)
    colours = map(class_colour, best_first.class_ids.tolist())
    return draw_boxes(image, list(zip(best_first.boxes.tolist(), texts, colours, strict=True)))


def draw_boxes(
    image: Image.Image, marked: Sequence[tuple[Sequence[float], str, Colour]]
) -> Image.Image:
    """Earlier boxes lie on top, and have the first choice of room for their text."""
    canvas = image.copy()
    pen = ImageDraw.Draw(canvas)
    text_size = max(round(math.sqrt(canvas.width * canvas.height) / 36), 11)
    for box, _, colour in reversed(marked):
        pen.rectangle(box, outline=colour, width=max(text_size // 6, 2))
    labels = Labels(canvas, text_size)
    for box, text, colour in marked:
        labels.draw(text, box, colour)
    return canvas


class Labels:
    """Draws labels inside a picture, each beside its box and clear of the earlier ones."""

    def __init__(self, canvas: Image.Image, text_size: int) -> None:
        self._pen, self._canvas_size = ImageDraw.Draw(canvas), canvas.size
        self._font, self._margin = font(text_size), text_size // 5
        self._height = text_size + 2 * self._margin
        self._taken = np.empty((0, 4), int)

    def draw(self, text: str, box: Sequence[float], colour: Colour) -> Rectangle | None:
        """Returns where the label went, or None if it was left out for lack of room."""
        text = unicodedata.normalize("NFC", printable(text))  # macOS writes é as e and an accent
        size = math.ceil(self._font.getlength(text)) + 2 * self._margin, self._height
        corners = np.minimum(_corners_beside(box, *size), np.subtract(self._canvas_size, size))
        starts = corners.round().astype(int).clip(min=0)[:, None]  # (corners, 1, 2)
        overlaps = ((starts < self._taken[:, 2:]) & (starts + size > self._taken[:, :2])).all(2)
        if not len(free := starts[~overlaps.any(1), 0]):
            return None
        left, top = free[0].tolist()
        right, bottom = left + size[0], top + size[1]
        self._taken = np.vstack([self._taken, (left, top, right, bottom)])
        self._pen.rectangle((left, top, right - 1, bottom - 1), fill=colour)
        self._pen.text((left + self._margin, (top + bottom) / 2), text, "black", self._font, "lm")
        return left, top, right, bottom


def _corners_beside(box: Sequence[float], width: int, height: int) -> list[tuple[float, float]]:
    """Top left corners for a label of this size, the most natural first."""
    left, top, right, bottom = box
    touching = (top - height, top, bottom, bottom - height)
    stacked = (top + height, top + 2 * height, top - 2 * height, bottom + height)
    return [
        *((x, y) for y in touching for x in (left, right - width)),
        (right, top),
        (left - width, top),
        *((left, y) for y in stacked),
    ]


def crop_detections(photo: Image.Image, found: Detections) -> Iterator[tuple[str, Image.Image]]:
    """Each cut-out with a name made of its rank and label."""
    for rank, (label, (left, top, right, bottom)) in enumerate(
        zip(found.labels, found.boxes.round(2).tolist(), strict=True)
    ):
        window = (math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom))
        yield f"{rank}_" + re.sub(r"\W", "-", label)[:30], photo.crop(window)


def picture_suffix(source_suffix: str) -> str:
    """JPEG and PNG stay what they are; the rest become PNG."""
    return source_suffix if source_suffix.lower() in (*_JPEG_SUFFIXES, ".png") else ".png"


def encode_picture(image: Image.Image, suffix: str) -> bytes:
    """Signed, so that a later run may replace it. The photo's own metadata is left out."""
    stream = io.BytesIO()
    image.info = {}
    if suffix.lower() in _JPEG_SUFFIXES:
        image.save(stream, "JPEG", quality=90, comment=SIGNATURE)
    else:
        notes = PngImagePlugin.PngInfo()
        notes.add_text("Software", SIGNATURE)
        image.save(stream, "PNG", compress_level=1, pnginfo=notes)
    return stream.getvalue()


def is_own_picture(path: Path) -> bool:
    with path.open("rb") as stream:
        return SIGNATURE.encode() in stream.read(100)
