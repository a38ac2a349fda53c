"""YOLO datasets: a data.yaml, or only a list of classes, as labelImg and CVAT leave it."""

import functools
import os
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path, PurePath

from roicli.errors import UsageError
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.rows import BoxRows
from roicli.reading.boxes.yolo_project import CLASS_LIST_NAMES, YoloProject, read_config
from roicli.reading.datasets.listing import (
    Listing,
    Request,
    child,
    listed_names,
    report_unlabelled,
    split_word,
)
from roicli.reading.names import plain_path
from roicli.reading.proposals import own_rows
from roicli.reading.sources import images_under


def with_config(path: Path, request: Request) -> Listing:
    project = read_config(path)
    config = project.config
    splits = [key for key, value in config.items() if split_word(key) and value]
    bases = [path.parent / plain_path(str(config.get("path", ""))), path.parent]
    places = [
        _place(path, bases, plain_path(str(entry)))
        for key in request.choose(path, splits)
        for entry in (config[key] if isinstance(config[key], list) else [config[key]])
    ]
    return _listing(path, _names(project, path), places, bases, request, project)


def class_list(root: Path) -> Path | None:
    """The list of classes in `root` or its labels/, if the images have YOLO's label files."""
    labels = child(root, "labels")
    path = child(root, *CLASS_LIST_NAMES) or (labels and child(labels, *CLASS_LIST_NAMES))
    return path if path and has_label_files(root) else None


def has_label_files(root: Path) -> bool:
    return any(map(_label_finder(), islice(images_under(root), 200)))


def with_class_list(root: Path, path: Path, request: Request) -> Listing:
    splits = {
        entry.stem: entry
        for folder in filter(None, (child(root, "images"), root))
        for entry in sorted(folder.iterdir())
        if split_word(entry.stem) and (entry.is_dir() or entry.suffix.lower() == ".txt")
    }
    is_whole = not splits and request.takes_all
    places = [root] if is_whole else [splits[name] for name in request.choose(root, splits)]
    return _listing(path, listed_names(path), places, [root], request, YoloProject())


def _names(project: YoloProject, path: Path) -> list[str]:
    names = project.config.get("names")
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{path}: expected `names`, as a list or counted from 0")
    return names


def _place(config_path: Path, bases: list[Path], entry: str) -> Path:
    # Exports say ../train/images for what lies beside data.yaml, whatever lies above it.
    options = [base / name for name in (entry.removeprefix("../"), entry) for base in bases]
    if place := next((path for path in options if path.exists()), None):
        return place
    raise UsageError(f"{config_path}: {bases[0] / entry} does not exist")


def _listing(
    origin: Path,
    names: list[str],
    places: list[Path],
    bases: list[Path],
    request: Request,
    project: YoloProject,
) -> Listing:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{origin} lists {twice[0]!r} twice; give each class its own name")
    find_labels = _label_finder()
    label_files = {image: find_labels(image) for place in places for image in _images(place, bases)}
    if label_files and not any(label_files.values()):
        expected = usual_label_file(next(iter(label_files)))
        raise UsageError(f"{origin}: no label files; the first should be {expected}")
    unlabelled = [image for image, path in label_files.items() if path is None]
    report_unlabelled(unlabelled, "taken as background")

    def rows(image: Path, path: Path) -> BoxRows:
        file = read_box_file(path, request.box_format or "yolo", "labels", project)
        return own_rows(file, path, image, PurePath(image.name))

    listed = [
        (own, rows(own, path) if path else BoxRows(str(own))) for own, path in label_files.items()
    ]
    return Listing(listed, tuple(names), files=(origin, *places), project=project)


def _images(place: Path, bases: list[Path]) -> list[Path]:
    if place.is_dir():
        return list(images_under(place))

    def find(name: str) -> Path:
        # CVAT puts Darknet's data/ before each name, and exports no such directory.
        options = (
            base / form
            for form in (name, name.removeprefix("data/"))
            for base in (place.parent, *bases, Path())
        )
        return next((path for path in options if path.is_file()), place.parent / name)

    return [find(plain_path(name)) for name in listed_names(place)]


def usual_label_file(image: Path) -> Path:
    """Where the labels of an image that has none belong."""
    folders = _label_folders(image)
    used = (folder for folder in folders if any(folder.glob("*.txt")))
    return next(used, folders[0]) / f"{image.stem}.txt"


def _label_folders(image: Path) -> list[Path]:
    """The last `images` in the path becomes `labels`; failing that, the label lies beside it."""
    beside = image.absolute().parent
    folder = next((own for own in (beside, *beside.parents) if own.name.lower() == "images"), None)
    if folder is None:
        return [beside]
    return [
        folder.with_name(name) / beside.relative_to(folder) for name in ("labels", "Labels")
    ] + [beside]


def _label_finder() -> Callable[[Path], Path | None]:
    """Finds a.jpg's a.txt or a.jpg.txt, in any letter case, and lists each folder only once."""

    @functools.cache
    def spelled(folder: Path) -> dict[str, str]:
        names = os.listdir(folder) if folder.is_dir() else []
        return {name.casefold(): name for name in names} | {name: name for name in names}

    def find(image: Path) -> Path | None:
        names = (f"{image.stem}.txt", f"{image.name}.txt")
        for folder in _label_folders(image):
            for name in (*names, *map(str.casefold, names)):
                if found := spelled(folder).get(name):
                    return folder / found
        return None

    return find
