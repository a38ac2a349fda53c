"""Finds the images and label files of one split, in each of the four layouts."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath, PureWindowsPath

import yaml

from roicli.choices import BACKGROUND
from roicli.errors import UsageError
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.rows import BoxRows
from roicli.reading.boxes.text import read_text
from roicli.reading.boxes.voc import read_voc
from roicli.reading.datasets.listing import (
    EVERY_IMAGE,
    Listing,
    child,
    choose_split,
    find_image,
    listed_names,
)
from roicli.reading.names import is_image_name
from roicli.reading.sources import images_under

_SPLIT_WORD = re.compile(r"trainval|train|valid|val|test", re.IGNORECASE)


def list_split(data: Path, split: str | None, defaults: Sequence[str]) -> Listing:
    """`defaults` are the names to try when no `split` is given."""
    if data.is_file():
        if data.suffix.lower() in (".yaml", ".yml"):
            return _yolo(data, split, defaults)
        if split and split != EVERY_IMAGE and split.casefold() not in data.stem.casefold():
            raise UsageError(f"{data} is a single split; for another, give the path of its file")
        return _one_file(data)
    if not data.is_dir():
        raise UsageError(f"{data}: no such dataset")
    if _voc_split_lists(data):
        return _voc(data, split, defaults)
    if config := child(data, "data.yaml", "data.yml", "dataset.yaml"):
        return _yolo(config, split, defaults)
    if _xml_files(child(data, "Annotations") or data):
        return _voc(data, split, defaults)
    if files := _label_files(data):
        if len(files) == 1 and split in (None, EVERY_IMAGE):
            return _one_file(next(iter(files.values())))
        return _one_file(files[str(choose_split(data, files, split, defaults))])
    folders = {
        path.name: path
        for path in data.iterdir()
        if path.is_dir() and not path.name.startswith(".")
    }
    if splits := [name for name in folders if _SPLIT_WORD.fullmatch(name)]:
        return list_split(folders[str(choose_split(data, splits, split, defaults))], None, defaults)
    if len(folders) == 1:
        return list_split(next(iter(folders.values())), split, defaults)
    raise UsageError(
        f"{data}: no dataset here; expected Annotations/*.xml, data.yaml, COCO JSON or a list of "
        "boxes"
    )


def _xml_files(folder: Path) -> dict[str, Path]:
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return {
        path.stem: path
        for path in files
        if path.suffix.lower() == ".xml" and not path.name.startswith(".")
    }


def _voc_split_lists(root: Path) -> dict[str, Path]:
    sets = child(root, "ImageSets")
    main = sets and (child(sets, "Main") or sets)
    return (
        {path.stem: path for path in main.iterdir() if path.suffix.lower() == ".txt"}
        if main
        else {}
    )


def _voc(root: Path, split: str | None, defaults: Sequence[str]) -> Listing:
    labels = child(root, "Annotations") or root
    files, lists = _xml_files(labels), _voc_split_lists(root)
    stems = list(files)
    everything = split == EVERY_IMAGE and split not in lists
    if not everything and (chosen := choose_split(root, lists, split, defaults)):
        stems = [
            PurePath(name).stem if is_image_name(name) else name
            for name in listed_names(lists[chosen])
        ]
    if missing := [stem for stem in stems if stem not in files]:
        raise UsageError(
            f"{labels}: no {missing[0]}.xml, though the split lists it ({len(missing)} missing)"
        )
    folders = [child(root, "JPEGImages", "images") or root, labels]
    return Listing([(find_image(folders, stem), read_voc(files[stem])) for stem in stems])


def _label_files(root: Path) -> dict[str, Path]:
    """COCO files and keras-frcnn lists, by the split that their names mention."""
    folder = child(root, "annotations")
    folder = folder if folder and folder.is_dir() else root
    files = [
        path
        for path in sorted(folder.iterdir())
        if not path.name.startswith((".", "captions_", "person_keypoints_"))
    ]
    found = [path for path in files if path.suffix.lower() == ".json"]
    found = found or [
        path for path in files if path.suffix.lower() in (".csv", ".txt") and _lists_boxes(path)
    ]
    words = [match[0] if (match := _SPLIT_WORD.search(path.stem)) else path.stem for path in found]
    return {
        word if words.count(word) == 1 else path.stem: path
        for word, path in zip(words, found, strict=True)
    }


def _lists_boxes(path: Path) -> bool:
    with path.open("rb") as stream:
        return bool(re.search(rb"(?i)\.(jpe?g|png|bmp|tiff?|webp)\"?[,;\t]", stream.read(4096)))


def is_dataset_file(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".yaml", ".yml") or _lists_boxes(path)


def _one_file(path: Path) -> Listing:
    file = read_box_file(path)
    if not file.by_image:
        raise UsageError(
            f"{path}: names no images; expected COCO annotations or lines of path,x1,y1,x2,y2,class"
        )
    part = path.stem.rpartition("_")[2]
    below = ("", part, "images", f"images/{part}", "JPEGImages")
    folders = [
        base / name for base in (path.parent, path.absolute().parent.parent) for name in below
    ] + [Path()]
    names = {name: PureWindowsPath(name).as_posix() for name in file.by_image}
    # One folder for all: train/1.jpg and val/1.jpg are different photos.
    sample = list(names.values())[:50]
    folder = max(folders, key=lambda folder: sum((folder / name).is_file() for name in sample))
    categories = {number: name for number, name in file.categories.items() if name != BACKGROUND}
    return Listing(
        [(folder / names[name], rows) for name, rows in file.by_image.items()],
        tuple(categories.values()),
        tuple(categories),
        {folder / names[name]: number for name, number in file.image_ids.items()},
    )


def _yolo(config_path: Path, split: str | None, defaults: Sequence[str]) -> Listing:
    try:
        config = yaml.load(
            read_text(config_path), yaml.BaseLoader
        )  # all text: a class may be called "no"
        config = {key.lower(): value for key, value in config.items()}
        names = config["names"]
        if isinstance(names, dict):
            names = [names[str(index)] for index in range(len(names))]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise TypeError
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(
            f"{config_path}: expected YAML with `names`, counted from 0, and `train` or `val`"
        ) from error
    splits = [key for key, value in config.items() if _SPLIT_WORD.fullmatch(key) and value]
    if split != EVERY_IMAGE:
        splits = [
            choose_split(config_path, splits, split or (None if splits else defaults[0]), defaults)
        ]
    entries = [
        entry
        for key in splits
        for entry in (config[key] if isinstance(config[key], list) else [config[key]])
    ]
    bases = [config_path.parent / str(config.get("path", "")), config_path.parent]
    images = list(
        dict.fromkeys(
            image for entry in entries for image in _yolo_images(config_path, bases, str(entry))
        )
    )
    label_files = [_yolo_labels(image) for image in images]
    if images and not any(path.is_file() for path in label_files):
        raise UsageError(f"{config_path}: no label files; the first should be {label_files[0]}")
    rows = [read_box_file(path, "yolo").single if path.is_file() else None for path in label_files]
    return Listing(
        [(image, own or BoxRows(str(image))) for image, own in zip(images, rows, strict=True)],
        tuple(names),
    )


def _yolo_images(config_path: Path, bases: list[Path], entry: str) -> list[Path]:
    # Exports often say ../train/images for what lies beside data.yaml.
    options = [base / name for name in (entry, entry.removeprefix("../")) for base in bases]
    place = next((path for path in options if path.exists()), None)
    if place is None:
        raise UsageError(f"{config_path}: {options[0]} does not exist")
    if place.is_dir():
        return list(images_under(place))
    names = listed_names(place)
    return [
        next(
            (base / name for base in (place.parent, *bases, Path()) if (base / name).is_file()),
            place.parent / name,
        )
        for name in names
    ]


def _yolo_labels(image: Path) -> Path:
    """The last `images` in the path becomes `labels`; failing that, the label lies beside it."""
    beside = image.absolute().with_suffix(".txt")
    folder = next((parent for parent in beside.parents if parent.name.lower() == "images"), None)
    apart = folder and folder.with_name("labels") / beside.relative_to(folder)
    return apart if apart and (apart.is_file() or not beside.is_file()) else beside
