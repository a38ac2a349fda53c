"""Detections drawn on a photo, and cut out of it."""

import colorsys
import functools
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from roicli.results.types import Detections
from roicli.text import printable
from roicli.writing.ownership import SIGNATURE

_JPEG_SUFFIXES = (".jpg", ".jpeg")

Colour = tuple[int, int, int]


def class_colour(class_id: int) -> Colour:
    """Light enough for black text; golden-ratio steps keep neighbouring classes apart."""
    red, green, blue = colorsys.hsv_to_rgb(class_id * 0.618034 % 1, 0.55 + 0.2 * (class_id % 2), 1)
    return round(red * 255), round(green * 255), round(blue * 255)


@functools.lru_cache(16)
def font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def draw_detections(photo: Image.Image, found: Detections) -> Image.Image:
    canvas = photo.copy()
    pen = ImageDraw.Draw(canvas)
    text_size = max(round(math.sqrt(canvas.width * canvas.height) / 32), 12)
    colours = [class_colour(class_id) for class_id in found.class_ids.tolist()]
    for box, colour in zip(found.boxes.tolist()[::-1], colours[::-1], strict=True):
        pen.rectangle(box, outline=colour, width=max(text_size // 6, 2))
    # Labels go over all boxes, the best one last.
    for row in reversed(range(len(found))):
        text = f"{printable(found.labels[row])} {found.scores[row]:.2f}"
        draw_label(
            canvas, text, (found.boxes[row, 0], found.boxes[row, 1]), colours[row], text_size
        )
    return canvas


def draw_label(
    canvas: Image.Image, text: str, corner: tuple[float, float], colour: Colour, size: int
) -> None:
    """Above the corner where there is room, and always inside the picture."""
    pen, margin = ImageDraw.Draw(canvas), size // 5
    width, height = pen.textlength(text, font(size)) + 2 * margin, size + 2 * margin
    left = max(min(corner[0], canvas.width - width), 0)
    top = corner[1] - height if corner[1] >= height else corner[1]
    pen.rectangle((left, top, left + width, top + height), fill=colour)
    pen.text((left + margin, top + margin / 2), text, "black", font(size))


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
