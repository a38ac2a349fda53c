"""Datasets whose labels are all in one file, such as COCO's, CVAT's or a table."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from roicli.choices import BACKGROUND
from roicli.errors import InputError, UsageError
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.rows import BoxFile, BoxRows
from roicli.reading.boxes.tables import NO_BOXES
from roicli.reading.datasets.listing import (
    SMALL_FILE,
    Listing,
    Request,
    child,
    find_image,
    split_word,
    subfolders,
)
from roicli.reading.names import as_uploaded, frame_in_name, is_image_name, plain_path

_IMAGE = rb"\.(jpe?g|png|bmp|tiff?|webp)"
_TABLE_OF_IMAGES = re.compile(
    rb'(?i)%s"?[,;\t]|ImageID.*XMin|x_?(1|min)"?[,;\t].*\n.*%s' % (_IMAGE, _IMAGE)
)
_MENTIONS_IMAGES = re.compile(rb'(?i)%s|"images?(_id)?"|"frame|<annotation' % _IMAGE)
_MOT_ROW = re.compile(rb"\s*\d+ *, *-?\d+( *, *-?[\d.]+){5,8}\s*$", re.MULTILINE)
_NOT_BOXES = (".", "~$", "captions_", "person_keypoints_")  # ~$ is Excel's lock file


def label_files(root: Path) -> dict[str, Path]:
    """The files of labels in a dataset's directory, by their names."""
    if path := mot_labels(root):
        return {path.stem: path}
    for folder in filter(None, (child(root, "annotations"), root, child(root, "labels"))):
        files = sorted(folder.iterdir()) if folder.is_dir() else []
        files = [path for path in files if path.is_file() and not path.name.startswith(_NOT_BOXES)]
        for suffixes in ((".json",), (".xml",), (".csv", ".tsv", ".txt"), (".xlsx",), (".jsonl",)):
            found = [path for path in files if path.suffix.lower() in suffixes]
            if found := [path for path in found if is_label_file(path) and not _is_notes(path)]:
                return {path.stem: path for path in found}
    return {}


def is_label_file(path: Path) -> bool:
    """As against a list of images."""
    is_text = path.suffix.lower() not in (".json", ".jsonl", ".yaml", ".yml", ".xml", ".xlsx")
    return not is_text or bool(_TABLE_OF_IMAGES.search(_start(path)))


def mot_labels(root: Path) -> Path | None:
    """The labels of a sequence as MOTChallenge lays it out."""
    paths = (root / name for name in ("gt/gt.txt", "gt.txt"))
    return next((path for path in paths if path.is_file() and _is_mot(path)), None)


def list_file(path: Path, request: Request) -> Listing:
    file = read_box_file(path, request.box_format or ("mot" if _is_mot(path) else None), "labels")
    if len(splits := set(file.splits.values())) > 1:
        chosen = request.choose(path, splits)
        kept = {name: own for name, own in file.by_image.items() if file.splits.get(name) in chosen}
        file = replace(file, by_image=kept)
    elif not request.takes_all:
        raise UsageError(f"{path} is a single split; for another, give the path of its file")
    if file.single and file.single.frames:
        return _numbered_images(file.single, path)
    if not file.by_image:
        raise UsageError(
            f"{path}: names no images; give a file that does, or the directory that has a label "
            "file for each image"
        )
    images = _locate(file, path)
    first_names: dict[str, str] = {}
    for name, image in images.items():
        if (first := first_names.setdefault(os.path.abspath(image), name)) != name:
            raise UsageError(f"{path}: {first} and {name} are one image; use one name")
    categories = {number: name for number, name in file.categories.items() if name != BACKGROUND}
    return Listing(
        [(images[name], rows) for name, rows in file.by_image.items()],
        tuple(categories.values()),
        tuple(categories),
        {images[name]: number for name, number in file.image_ids.items()},
    )


def _is_notes(path: Path) -> bool:
    """A small file about something else. One that is only damaged must still give its error."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".txt") or path.stat().st_size > SMALL_FILE:
        return False
    if suffix != ".xlsx":
        return not _MENTIONS_IMAGES.search(path.read_bytes().replace(b"\0", b""))
    try:
        return not read_box_file(path).by_image
    except InputError as error:
        return NO_BOXES in str(error)


def _is_mot(path: Path) -> bool:
    return path.name in ("gt.txt", "det.txt") and bool(_MOT_ROW.match(_start(path)))


def _start(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(4096).replace(b"\0", b"")  # so that UTF-16 looks like the rest


def _folders(path: Path, split: str) -> Iterator[Path]:
    """Where tools put the images of the label file at `path`, the likeliest first."""
    bases = (path.parent, path.absolute().parent.parent)
    parts = [split, path.stem.rpartition("_")[2], *filter(split_word, re.split(r"\W|_", path.stem))]
    parts = list(filter(None, dict.fromkeys(parts)))
    below = ["", *parts, "images", *(f"images/{part}" for part in parts), "JPEGImages"]
    yield from (base / name for base in bases for name in below)
    yield Path()
    # A folder of any other name counts only within the dataset, and never if it is a split's.
    in_own_folder = path.absolute().parent.name.lower() in ("annotations", "labels", "gt", "det")
    others = subfolders(bases[in_own_folder])
    yield from (folder for folder in others if not split_word(folder.name))


def _locate(file: BoxFile, path: Path) -> dict[str, Path]:
    """Each image's path, all in one folder: train/1.jpg and val/1.jpg are different photos."""
    aliases = _moved(file, path.parent) | {name: alias for alias, name in file.aliases.items()}

    @functools.cache
    def originals(folder: Path) -> dict[str, list[Path]]:
        by_upload = defaultdict(list)
        for image in folder.iterdir():
            by_upload[as_uploaded(image.name)].append(image)
        return by_upload

    def find(folder: Path, name: str) -> Path:
        if name in aliases and (folder / aliases[name]).is_file():
            return folder / aliases[name]
        image = folder / plain_path(name)
        if file.aliases and not image.is_file() and len(own := originals(folder)[name]) == 1:
            return own[0]
        return image if is_image_name(name) or image.is_file() else find_image([folder], name)

    found: dict[str, Path] = {}
    for split in dict.fromkeys(file.splits.get(name, "") for name in file.by_image):
        names = [name for name in file.by_image if file.splits.get(name, "") == split]
        folders = [folder for folder in _folders(path, split) if folder.is_dir()]
        folder = max(folders, key=lambda own: sum(find(own, n).is_file() for n in names[:50]))
        found |= {name: find(folder, name) for name in names}
    return found


def _moved(file: BoxFile, folder: Path) -> dict[str, str]:
    """The file's name in each path of the labeller's machine, if no other image has that name."""
    paths = {name: PureWindowsPath(name) for name in file.by_image}
    counts = Counter(path.name for path in paths.values())
    return {
        name: path.name
        for name, path in paths.items()
        if (path.anchor or path.parts[:2] == ("..", "..")) and counts[path.name] == 1
        if not any(
            os.path.exists(base / plain_path(name)) for base in (folder, folder.parent, Path())
        )
    }


def _numbered_images(rows: BoxRows, path: Path) -> Listing:
    """A video's labels, with its frames as images. Those that it does not mention are empty."""
    frames = rows.frames or {}
    for folder in _folders(path, ""):
        files = sorted(folder.iterdir()) if folder.is_dir() else []
        numbers = {
            image: number
            for image in files
            if is_image_name(image.name) and not image.name.startswith(".")
            if (number := frame_in_name(image)) is not None
        }
        found = set(numbers.values())
        if found.isdisjoint(frames):
            continue
        if len(found) < len(numbers):
            raise UsageError(f"{folder}: two images' names end in the same frame's number")
        if missing := sorted(frames.keys() - found):
            raise UsageError(f"{folder}: no image for frame {missing[0]} ({len(missing)} missing)")
        listed = [(image, rows.numbered(number)) for image, number in numbers.items()]
        return Listing(listed)
    raise UsageError(
        f"{path} labels a video; put its frames beside it, as images whose names end in their "
        "numbers"
    )
