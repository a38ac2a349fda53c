"""Tells which layout a dataset has, and lists one split of it."""

from dataclasses import replace
from pathlib import Path

from roicli.errors import UsageError
from roicli.reading.boxes.yolo_project import CONFIG_NAMES, config_in
from roicli.reading.datasets import collected, paired, yolo
from roicli.reading.datasets.listing import (
    Listing,
    Request,
    child,
    mentions,
    merged,
    split_word,
    subfolders,
)


class NoDatasetError(UsageError):
    """A directory has no labels in any layout."""


def list_split(data: Path, request: Request) -> Listing:
    if data.is_file():
        return _from_file(data, request)
    if not data.is_dir():
        raise UsageError(f"{data}: no such dataset")
    if lists := paired.split_lists(data):
        return paired.with_split_lists(data, lists, request)
    if config := child(data, *CONFIG_NAMES):
        return yolo.with_config(config, request)
    # Other files named like images may be anything, such as captions, so they are tried last.
    pair = paired.find_pair(data)
    if pair and pair.is_usual and pair.suffix in (".xml", ".json"):
        return paired.list_pair(pair, request)
    if classes := yolo.class_list(data):
        return yolo.with_class_list(data, classes, request)
    whole = replace(request, split=None)
    if files := collected.label_files(data):
        if len(files) == 1:
            return _from_file(next(iter(files.values())), request)
        chosen = request.choose(data, files)
        return merged([collected.list_file(files[name], whole) for name in chosen], data)
    if (config := config_in(data)) and yolo.has_label_files(data):
        return yolo.with_config(config, request)
    folders = subfolders(data)
    if splits := [path.name for path in folders if split_word(path.name)]:
        chosen = request.choose(data, splits)
        return merged([list_split(data / name, whole) for name in chosen], data)
    # A lone folder that holds both may have a data.yaml or splits of its own.
    if pair and not (folders == [pair.folder] == [pair.image_folder]):
        return paired.list_pair(pair, request)
    if len(folders) == 1 or (folders and all(map(collected.mot_labels, folders))):
        return merged([list_split(folder, request) for folder in folders], data)
    raise NoDatasetError(
        f"{data}: no dataset here; expected a label file for each image, a data.yaml, or one file "
        "of labels such as COCO's"
    )


def _from_file(path: Path, request: Request) -> Listing:
    if path.suffix.lower() in (".yaml", ".yml"):
        return yolo.with_config(path, request)
    is_own_split = request.split and mentions(path.stem, request.split)
    return collected.list_file(path, replace(request, split=None) if is_own_split else request)
