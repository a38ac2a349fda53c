"""Datasets with a label file for each image, such as VOC's, labelme's and KITTI's."""

import os
from collections import defaultdict
from pathlib import Path, PurePath
from typing import NamedTuple

from roicli.errors import InputError, UsageError
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.opening import BOX_SUFFIXES
from roicli.reading.datasets.listing import (
    EVERY_IMAGE,
    Listing,
    Request,
    child,
    find_image,
    listed_names,
    report_unlabelled,
    split_word,
    subfolders,
)
from roicli.reading.names import CLASS_LIST, is_image_name, is_marked, plain_path
from roicli.reading.proposals import own_rows

_LABEL_FOLDERS = ("annotations", "labels", "label_2")
_IMAGE_FOLDERS = ("jpegimages", "images", "image_2")
_SMALL = 1 << 20  # bytes: a file that costs nothing to read twice

Files = dict[str, Path]  # by the path from their folder, without the suffix


class Pair(NamedTuple):
    """A folder's label files of one suffix, and the images of the folder that goes with it."""

    folder: Path
    suffix: str
    labels: Files
    image_folder: Path
    images: Files
    is_usual: bool  # the labels are beside the images, or in a folder with a usual name
    rival: str | None = None  # another pair that fits as well

    def __str__(self) -> str:
        return f"{self.folder / '*'}{self.suffix} with the images in {self.image_folder}"


def split_lists(root: Path) -> Files:
    sets = child(root, "ImageSets")
    main = sets and (child(sets, "Main") or sets)
    lists = main.iterdir() if main else ()
    return {path.stem: path for path in lists if path.suffix.lower() == ".txt"}


def find_pair(root: Path) -> Pair | None:
    """Looks in `root` and its folders, whatever they are called, for files named like images."""
    images: dict[Path, Files] = defaultdict(dict)
    labels: dict[tuple[Path, str], Files] = defaultdict(dict)
    for folder in (root, *(own for own in subfolders(root) if not split_word(own.name))):
        for name in _names(folder, at_any_depth=folder != root):
            stem, suffix = os.path.splitext(name)
            if is_image_name(name):
                images[folder].setdefault(stem, folder / name)
            elif suffix.lower() in BOX_SUFFIXES and not stem.endswith(".proposals"):
                stem = os.path.splitext(stem)[0] if is_image_name(stem) else stem  # a.jpg.xml
                labels[folder, suffix.lower()].setdefault(stem, folder / name)
    pairs = []
    for (folder, suffix), files in labels.items():
        matching = [own for own in images if not files.keys().isdisjoint(images[own])]
        is_usual = folder == root or folder.name.lower() in _LABEL_FOLDERS
        if matching or (is_usual and _describes_one_image(files)):
            usual = [own for own in matching if own.name.lower() in _IMAGE_FOLDERS]
            choices = usual or [own for own in matching if own == folder] or matching
            fallback = child(root, *_IMAGE_FOLDERS) or root
            for own in choices or [fallback]:
                pairs.append(Pair(folder, suffix, files, own, images.get(own, {}), is_usual))
    pairs.sort(key=_rank, reverse=True)
    if len(pairs) > 1 and _rank(pairs[0]) == _rank(pairs[1]):
        return pairs[0]._replace(rival=str(pairs[1]))
    return pairs[0] if pairs else None


def with_split_lists(root: Path, lists: Files, request: Request) -> Listing:
    """VOC's ImageSets. KITTI has them too, and keeps every labelled image in training/."""
    training = child(root, "training")
    pair = find_pair(root) or (training and find_pair(training))
    if not pair:
        raise UsageError(
            f"{root}: it has ImageSets, but no folder with a label file for each image"
        )
    stems = list(pair.labels)
    if request.split != EVERY_IMAGE or request.split in lists:
        (chosen,) = request.choose(root, lists)
        names = listed_names(lists[chosen])
        stems = [plain_path(os.path.splitext(n)[0] if is_image_name(n) else n) for n in names]
    if missing := [stem for stem in stems if stem not in pair.labels]:
        raise UsageError(
            f"{pair.folder}: no {missing[0]}{pair.suffix}, though the split lists it "
            f"({len(missing)} missing)"
        )
    return _listing(pair, list(dict.fromkeys(stems)), request, tuple(lists.values()))


def list_pair(pair: Pair, request: Request) -> Listing:
    """The splits, if any, are folders within the two folders."""
    labelled = [stem for stem in pair.labels if pair.labels[stem].name != CLASS_LIST]
    stems, images = labelled, list(pair.images)
    splits = {top for stem in labelled if split_word(top := stem.split("/")[0]) and top != stem}
    if splits or not request.takes_all:
        chosen = tuple(f"{name}/" for name in request.choose(pair.folder, splits))
        stems, images = ([own for own in of if own.startswith(chosen)] for of in (stems, images))
    unlabelled = [pair.images[stem] for stem in images if stem not in pair.labels]
    report_unlabelled(unlabelled, "left out")
    return _listing(pair, stems, request, ())


def _listing(pair: Pair, stems: list[str], request: Request, lists: tuple[Path, ...]) -> Listing:
    if pair.rival:
        raise UsageError(
            f"the dataset could be {pair}, or {pair.rival}; call the right folders "
            "labels and images"
        )
    rows = []
    for stem in stems:
        image = pair.images.get(stem) or find_image([pair.image_folder, pair.folder], stem)
        path = pair.labels[stem]
        file = read_box_file(path, request.box_format, "labels")
        rows.append((image, own_rows(file, path, image, PurePath(image.name))))
    numbers = [
        label
        for _, own in rows
        for extra in own.extras or ()
        if own.box_format == "yolo" and isinstance(label := extra.get("label"), int)
    ]
    # YOLO's classes count from 0, also where nothing names them.
    return Listing(rows, tuple(map(str, range(max(numbers, default=-1) + 1))), files=lists)


def _names(folder: Path, at_any_depth: bool) -> list[str]:
    """The paths from `folder` of its files, in order, without hidden ones and our drawings."""
    found = []
    for place, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if at_any_depth and not name.startswith(".")]
        start = "".join(f"{part}/" for part in Path(place).relative_to(folder).parts)
        found += [start + name for name in names if not name.startswith(".")]
    return sorted(name for name in found if not is_marked(name))


def _describes_one_image(files: Files) -> bool:
    """For labels whose images are missing, which stating their sizes may make up for."""
    path = next(iter(files.values()))
    try:
        is_small = path.suffix.lower() in (".xml", ".json") and path.stat().st_size < _SMALL
        rows = read_box_file(path).single if is_small else None
    except (InputError, OSError):
        return False
    return bool(rows and not rows.frames and (rows.stated_size or rows.box_format == "voc"))


def _rank(pair: Pair) -> tuple[bool, ...]:
    """Usual places come first, and then XML and JSON."""
    suffix, is_named = pair.suffix, pair.folder.name.lower() in _LABEL_FOLDERS
    return pair.is_usual, bool(pair.images), suffix == ".xml", suffix == ".json", is_named
