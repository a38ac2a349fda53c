"""Finds the images and label files of one split, in each of the four layouts."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from roicli.choices import BACKGROUND
from roicli.errors import UsageError
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.voc import read_voc
from roicli.reading.datasets import yolo
from roicli.reading.datasets.listing import (
    EVERY_IMAGE,
    Listing,
    child,
    choose_splits,
    find_image,
    listed_names,
    mentions,
    merged,
    split_word,
)
from roicli.reading.names import is_image_name, plain_path


def list_split(data: Path, split: str | None, defaults: Sequence[str]) -> Listing:
    """`defaults` are the names to try when no `split` is given."""
    if data.is_file():
        if data.suffix.lower() in (".yaml", ".yml"):
            return yolo.with_config(data, split, defaults)
        if split and split != EVERY_IMAGE and not mentions(data.stem, split):
            raise UsageError(f"{data} is a single split; for another, give the path of its file")
        return _one_file(data)
    if not data.is_dir():
        raise UsageError(f"{data}: no such dataset")
    if _voc_split_lists(data):
        return _voc(data, split, defaults)
    if config := child(data, "data.yaml", "data.yml", "dataset.yaml"):
        return yolo.with_config(config, split, defaults)
    if _xml_files(data):
        return _voc(data, split, defaults)
    if classes := yolo.class_list(data):
        return yolo.with_class_list(classes, split, defaults)
    if files := _label_files(data):
        is_only = len(files) == 1 and split is None
        chosen = list(files) if is_only else choose_splits(data, files, split, defaults)
        return merged([_one_file(files[name]) for name in chosen], data)
    folders = [path for path in data.iterdir() if path.is_dir() and not path.name.startswith(".")]
    if splits := [path.name for path in folders if split_word(path.name)]:
        chosen = choose_splits(data, splits, split, defaults)
        return merged([list_split(data / name, None, defaults) for name in chosen], data)
    if len(folders) == 1:
        return list_split(folders[0], split, defaults)
    raise UsageError(
        f"{data}: no dataset here; expected Annotations/*.xml, data.yaml, COCO JSON or a list of "
        "boxes"
    )


def _xml_files(root: Path) -> dict[str, Path]:
    """By name without the suffix: those in Annotations/ at any depth, else those in `root`."""
    folder = child(root, "Annotations")
    return {
        path.relative_to(folder or root).with_suffix("").as_posix(): path
        for path in sorted(folder.rglob("*") if folder else root.iterdir())
        if path.suffix.lower() == ".xml"
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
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
    files, lists = _xml_files(root), _voc_split_lists(root)
    stems = list(files)
    if (lists or split) and (split != EVERY_IMAGE or split in lists):
        (chosen,) = choose_splits(root, lists, split, defaults)
        stems = [
            plain_path(os.path.splitext(name)[0] if is_image_name(name) else name)
            for name in listed_names(lists[chosen])
        ]
    if missing := [stem for stem in stems if stem not in files]:
        raise UsageError(
            f"{labels}: no {missing[0]}.xml, though the split lists it ({len(missing)} missing)"
        )
    folders = [child(root, "JPEGImages", "images") or root, labels]
    return Listing(
        [(find_image(folders, stem), read_voc(files[stem])) for stem in stems],
        files=tuple(lists.values()),
    )


def _label_files(root: Path) -> dict[str, Path]:
    """COCO files and keras-frcnn lists, by their names."""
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
    return {path.stem: path for path in found}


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
    names = {name: plain_path(name) for name in file.by_image}
    # One folder for all: train/1.jpg and val/1.jpg are different photos.
    sample = list(names.values())[:50]
    folder = max(folders, key=lambda folder: sum((folder / name).is_file() for name in sample))
    first_names: dict[str, str] = {}
    for name, plain in names.items():
        if (first := first_names.setdefault(os.path.abspath(folder / plain), name)) != name:
            raise UsageError(f"{path}: {first} and {name} are one image; use one name")
    categories = {number: name for number, name in file.categories.items() if name != BACKGROUND}
    return Listing(
        [(folder / names[name], rows) for name, rows in file.by_image.items()],
        tuple(categories.values()),
        tuple(categories),
        {folder / names[name]: number for name, number in file.image_ids.items()},
    )
