"""Datasets with a label file for each image, such as VOC's, labelme's and KITTI's."""

import os
from collections import defaultdict
from pathlib import Path, PurePath
from typing import NamedTuple

from roicli.errors import InputError, UsageError
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.opening import BOX_SUFFIXES
from roicli.reading.boxes.rows import BoxRows
from roicli.reading.datasets.listing import (
    EVERY_IMAGE,
    SMALL_FILE,
    Listing,
    Request,
    child,
    find_image,
    listed_names,
    report_unlabelled,
    split_word,
    subfolders,
)
from roicli.reading.names import is_image_name, is_marked, plain_path
from roicli.reading.proposals import own_rows

_LABEL_FOLDERS = ("annotations", "labels", "label_2")
_IMAGE_FOLDERS = ("jpegimages", "images", "image_2")

Files = dict[str, Path]  # by the path from their folder, without the suffix
LabelFiles = dict[str, list[Path]]  # likewise; `a` has both a.jpg.xml and a.png.xml


class Pair(NamedTuple):
    """A folder's label files of one suffix, and the images of the folder that goes with it."""

    folder: Path
    suffix: str
    labels: LabelFiles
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
    images, labels = _contents(root)
    usual_images = child(root, *_IMAGE_FOLDERS)
    pairs = []
    for (folder, suffix), files in labels.items():
        is_usual = folder == root or folder.name.lower() in _LABEL_FOLDERS
        matching = [own for own in images if not files.keys().isdisjoint(images[own])]
        if not matching and is_usual and _states_size(next(iter(files.values()))[0]):
            matching = [usual_images or root]  # the images are missing, and may not be needed
        preferred = [own for own in (usual_images, folder) if own and own in matching]
        for own in preferred[:1] or matching:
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
    labelled = [
        stem
        for stem, (path, *_) in pair.labels.items()
        if stem in pair.images or pair.suffix == ".xml" or _own_rows(path, request.box_format)
    ]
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
    rows: dict[Path, BoxRows] = {}
    files = {path: stem for stem in stems for path in pair.labels[stem]}
    for path, stem in files.items():
        image = pair.images.get(stem) or find_image([pair.image_folder, pair.folder], stem)
        if is_image_name(path.stem):
            image = image.with_name(path.stem)
        file = read_box_file(path, request.box_format, "labels")
        if image in rows:
            raise UsageError(f"both {rows[image].origin} and {path} label {image}; keep one")
        rows[image] = own_rows(file, path, image, PurePath(image.name))
    numbers = [
        label
        for own in rows.values()
        for extra in own.extras or ()
        if own.box_format == "yolo" and isinstance(label := extra.get("label"), int)
    ]
    # YOLO's classes count from 0, also where nothing names them.
    classes = tuple(map(str, range(max(numbers, default=-1) + 1)))
    return Listing(list(rows.items()), classes, files=lists)


def _contents(root: Path) -> tuple[dict[Path, Files], dict[tuple[Path, str], LabelFiles]]:
    """Each folder's images, and its box files of each suffix. Splits are left for later."""
    images: dict[Path, Files] = defaultdict(dict)
    labels: dict[tuple[Path, str], LabelFiles] = defaultdict(dict)
    for folder in (root, *(own for own in subfolders(root) if not split_word(own.name))):
        for name in _names(folder, at_any_depth=folder != root):
            stem, suffix = os.path.splitext(name)
            if is_image_name(name):
                images[folder].setdefault(stem, folder / name)
            elif suffix.lower() in BOX_SUFFIXES and not stem.endswith(".proposals"):
                stem = os.path.splitext(stem)[0] if is_image_name(stem) else stem
                labels[folder, suffix.lower()].setdefault(stem, []).append(folder / name)
    return images, labels


def _names(folder: Path, at_any_depth: bool) -> list[str]:
    """The paths from `folder` of its files, in order, without hidden ones and our drawings."""
    found = []
    for place, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if at_any_depth and not name.startswith(".")]
        start = "".join(f"{part}/" for part in Path(place).relative_to(folder).parts)
        found += [start + name for name in names if not name.startswith(".")]
    return sorted(name for name in found if not is_marked(name))


def _own_rows(path: Path, box_format: str | None = None) -> BoxRows | None:
    """None for a file that is not one image's labels, such as a README."""
    try:
        rows = read_box_file(path, box_format, "labels").single
    except InputError:
        return None
    return None if rows is None or rows.frames else rows


def _states_size(path: Path) -> bool:
    may_state = path.suffix.lower() in (".xml", ".json") and path.is_file()
    rows = _own_rows(path) if may_state and path.stat().st_size < SMALL_FILE else None
    return bool(rows and (rows.stated_size or rows.box_format == "voc"))


def _rank(pair: Pair) -> tuple[bool, ...]:
    """Usual places come first, then XML and JSON, then the more usual of the folders' names."""
    suffixes = (pair.suffix == suffix for suffix in (".xml", ".json"))
    names = (pair.folder.name.lower() == name for name in _LABEL_FOLDERS)
    return pair.is_usual, bool(pair.images), *suffixes, *names
