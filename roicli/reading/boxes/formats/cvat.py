"""CVAT's XML: shapes under each <image>, or under each <track> with the number of their frame."""

from collections import Counter
from xml.etree.ElementTree import Element

from roicli.errors import InputError
from roicli.reading.boxes.fields import Item, plain_name, stated_size
from roicli.reading.boxes.items import shape_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile, BoxRows, by_name
from roicli.reading.boxes.shapes import Box, ShapeError, around, ellipse, turned, without_area
from roicli.reading.boxes.text import as_label, as_number

_CUBOID_CORNERS = [f"{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br")]


def claims(file: Content) -> bool:
    return isinstance(file.data, Element) and file.data.tag == "annotations"


def read(file: Content) -> BoxFile:
    root, origin = file.data, file.origin
    images, tracks = root.findall("image"), root.findall("track")
    if tracks and (images or len({track.get("task_id") for track in tracks}) > 1):
        raise InputError(f'{origin}: holds several tasks; export each, or as "CVAT for images"')
    if tracks:
        return BoxFile(_tracks(root, tracks, origin))
    if not images and root.find("meta") is None:
        raise InputError(f"{origin}: has neither CVAT's <image> and <track> nor VOC's <annotation>")
    # A project's subsets have a folder each, and may use the same names.
    counts = Counter(image.attrib["name"] for image in images)
    entries = []
    splits: dict[str, str] = {}
    for image in images:
        name, subset = image.attrib["name"], image.get("subset")
        name = f"{subset}/{name}" if subset and counts[name] > 1 else name
        shapes = [(shape, image) for shape in image if shape.tag != "tag"]  # a tag has no place
        entries.append((name, shape_rows(shapes, _item, origin).sized(stated_size(image.attrib))))
        splits |= {name: subset} if subset else {}
    return BoxFile(by_image=by_name(entries), splits=splits)


def _tracks(root: Element, tracks: list[Element], origin: str) -> BoxRows:
    """An export has a shape for every frame. One that is `outside` marks where the object left."""
    shapes = [(shape, track) for track in tracks for shape in track if shape.get("outside") != "1"]
    size = {side.tag: side.text for side in root.findall("meta//original_size/*")}
    return shape_rows(shapes, _item, origin).sized(stated_size(size))


def _item(pair: tuple[Element, Element]) -> Item:
    shape, parent = pair
    own = {plain_name(one.get("name")): one.text for one in shape.findall("attribute")}
    score = own.get("score") or own.get("confidence") or shape.get("score")
    item = {flag: own.get(flag) for flag in ("difficult", "iscrowd", "ignore", "ignored")} | {
        "box": _box(shape),
        "label": shape.get("label") or parent.attrib["label"],
        "score": as_number(score or ""),  # a labeller's confidence may be a word
    }
    if parent.tag == "track":
        return item | {"frame": shape.attrib["frame"], "id": as_label(parent.attrib["id"])}
    return item


def _box(shape: Element) -> Box:
    def numbers(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    def points(owner: Element) -> list[list[str]]:
        return [point.split(",") for point in owner.attrib["points"].split(";")]

    degrees = float(shape.get("rotation", 0))
    match shape.tag:
        case "box":
            return turned(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
        case "ellipse":
            x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
            return ellipse(x, y, radius_x, radius_y, degrees)
        case "polygon":
            return around(points(shape))
        case "mask":
            left, top, width, height = numbers("left", "top", "width", "height")
            return [left, top, left + width, top + height]
        case "cuboid":
            return around(numbers(f"x{corner}", f"y{corner}") for corner in _CUBOID_CORNERS)
        case "points" | "polyline" | "skeleton":
            return without_area(points(shape[0] if shape.tag == "skeleton" else shape))
    raise ShapeError(f"is a <{shape.tag}>, which gives no box")
