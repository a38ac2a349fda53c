"""Apple's CreateML: a list of images, whose boxes are a centre and a size in pixels."""

from typing import Any

from roicli.reading.boxes.fields import Item, first_present, plain_keys
from roicli.reading.boxes.items import shape_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile, by_name

_IMAGE_FIELDS = ("image", "imagefilename", "filename", "path")


def claims(file: Content) -> bool:
    entries = file.objects
    if not entries or not isinstance(_shapes(entries[0]), list) or _image(entries[0]) is None:
        return False
    first = next((own[0] for own in map(_shapes, entries) if isinstance(own, list) and own), None)
    return first is None or (isinstance(first, dict) and "coordinates" in first)


def read(file: Content) -> BoxFile:
    entries = []
    for entry in file.objects:
        if _image(entry) is None:
            raise KeyError("image")
        entries.append((_image(entry), shape_rows(_shapes(entry), _item, file.origin, "cxcywh")))
    return BoxFile(by_image=by_name(entries))


def _image(entry: dict[str, Any]) -> Any:
    name = first_present(plain_keys(entry), _IMAGE_FIELDS)
    return name if isinstance(name, str) else None


def _shapes(entry: dict[str, Any]) -> Any:
    return first_present(entry, ("annotations", "annotation"))


def _item(shape: dict[str, Any]) -> Item:
    box = [shape["coordinates"][name] for name in ("x", "y", "width", "height")]
    return plain_keys(shape) | {"box": box}
