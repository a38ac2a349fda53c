"""YOLO datasets: a data.yaml, or only a list of classes, as labelImg and CVAT leave it."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from roicli.errors import UsageError
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.rows import BoxRows
from roicli.reading.boxes.text import read_text
from roicli.reading.datasets.listing import Listing, child, choose_splits, listed_names, split_word
from roicli.reading.names import CLASS_LIST, plain_path
from roicli.reading.sources import images_under


def with_config(config_path: Path, split: str | None, defaults: Sequence[str]) -> Listing:
    config, names = _read_config(config_path)
    splits = [key for key, value in config.items() if split_word(key) and value]
    bases = [config_path.parent / plain_path(str(config.get("path", ""))), config_path.parent]
    places = [
        _place(config_path, bases, plain_path(str(entry)))
        for key in choose_splits(
            config_path, splits, split or (None if splits else defaults[0]), defaults
        )
        for entry in (config[key] if isinstance(config[key], list) else [config[key]])
    ]
    return _listing(config_path, names, places, bases)


def class_list(root: Path) -> Path | None:
    """The list of classes in `root`, if its images have YOLO's label files."""
    path = child(root, CLASS_LIST, "obj.names")
    is_labelled = path and any(
        _labels(image).is_file() for image in islice(images_under(root), 200)
    )
    return path if is_labelled else None


def with_class_list(path: Path, split: str | None, defaults: Sequence[str]) -> Listing:
    root = path.parent
    places = {
        entry.stem: entry
        for folder in filter(None, (child(root, "images"), root))
        for entry in sorted(folder.iterdir())
        if split_word(entry.stem) and (entry.is_dir() or entry.suffix.lower() == ".txt")
    }
    chosen = [places[name] for name in choose_splits(root, places, split, defaults)]
    return _listing(path, listed_names(path), chosen or [root], [root])


def _read_config(path: Path) -> tuple[dict[str, Any], list[str]]:
    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # all text: a class may be called "no"
        config = {key.lower(): value for key, value in config.items()}
        names = config["names"]
        if isinstance(names, dict):
            names = [names[str(index)] for index in range(len(names))]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise TypeError
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(
            f"{path}: expected YAML with `names`, counted from 0, and `train` or `val`"
        ) from error
    return config, names


def _place(config_path: Path, bases: list[Path], entry: str) -> Path:
    # Exports say ../train/images for what lies beside data.yaml, whatever lies above it.
    options = [base / name for name in (entry.removeprefix("../"), entry) for base in bases]
    if place := next((path for path in options if path.exists()), None):
        return place
    raise UsageError(f"{config_path}: {bases[0] / entry} does not exist")


def _listing(origin: Path, names: list[str], places: list[Path], bases: list[Path]) -> Listing:
    images = list(dict.fromkeys(image for place in places for image in _images(place, bases)))
    label_files = [_labels(image) for image in images]
    if images and not any(path.is_file() for path in label_files):
        raise UsageError(f"{origin}: no label files; the first should be {label_files[0]}")
    rows = [read_box_file(path, "yolo").single if path.is_file() else None for path in label_files]
    return Listing(
        [(image, own or BoxRows(str(image))) for image, own in zip(images, rows, strict=True)],
        tuple(names),
        files=(origin, *places),
    )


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


def _labels(image: Path) -> Path:
    """The last `images` in the path becomes `labels`; failing that, the label lies beside it."""
    beside = image.absolute().with_suffix(".txt")
    folder = next((parent for parent in beside.parents if parent.name.lower() == "images"), None)
    apart = folder and folder.with_name("labels") / beside.relative_to(folder)
    return apart if apart and (apart.is_file() or not beside.is_file()) else beside
