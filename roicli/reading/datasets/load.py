"""A checked dataset: every image is there, every box has an area and a class."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roicli.choices import BACKGROUND
from roicli.errors import InputError, UsageError, naming
from roicli.files import Place
from roicli.reading.boxes.matching import ImageMatcher
from roicli.reading.boxes.opening import Use
from roicli.reading.boxes.rows import BoxRows, Extras, Floats
from roicli.reading.datasets.collected import is_label_file
from roicli.reading.datasets.layouts import list_split
from roicli.reading.datasets.listing import EVERY_IMAGE, Listing, Request, listed_names
from roicli.reading.examples import Dataset, Example, Origin
from roicli.reading.images import image_size
from roicli.reading.proposals import BoxSource, NoEntryError
from roicli.reading.sources import images_under
from roicli.reporting import warn

TRAINING_SPLITS = ("train", "trainval")
VALIDATION_SPLITS = ("val", "test")
_NEGATIVE_LABELS = ("bg", BACKGROUND)  # keras-frcnn marks hard negatives so
_MOST_NAMED = 5  # of the boxes that are dropped


class _Labels(NamedTuple):
    """One image's rows that have an area. A name is None only where the box is to be ignored."""

    source: BoxRows
    rows: list[int]
    boxes: Floats
    names: list[str | None]
    extras: list[Extras]


def load_dataset(
    data: Path,
    split: str | None,
    defaults: Sequence[str],
    *,
    need_images: bool = True,
    box_format: str | None = None,
) -> Dataset:
    """`split` is a name, a file that lists images, or another dataset file.

    Without `need_images`, an image may be missing if its labels state its size. `box_format` is
    that of the labels, where their files do not tell it.
    """
    dropped: list[str] = []
    try:
        listing = _listing(data, Request(split, defaults, box_format))
        if not listing.rows:
            raise UsageError(f"{data}: this split has no images")
        sizes = _sizes(listing, need_images)
        labels = [
            _labels(rows, size, listing, dropped)
            for (_, rows), size in zip(listing.rows, sizes, strict=True)
        ]
        classes = _classes(listing, labels)
    except InputError as error:
        raise UsageError(str(error)) from error
    for place in dropped[:_MOST_NAMED]:
        warn(f"{place} has no area inside the image and is dropped")
    if len(dropped) > _MOST_NAMED:
        warn(f"so are {len(dropped) - _MOST_NAMED:,} more shapes with no area")
    numbers = {name: number for number, name in enumerate(classes, start=1)}
    examples = [
        _example(path, size, own, numbers, listing.image_ids.get(path))
        for (path, _), size, own in zip(listing.rows, sizes, labels, strict=True)
    ]
    label_files = frozenset({*listing.files, *(Path(own.source.origin) for own in labels)})
    first_number = int(not listing.classes)
    return Dataset(
        classes, examples, listing.category_ids, label_files, first_number, listing.project
    )


def photos_of(place: Place, split: Place | None = None) -> list[Path]:
    """A directory's readable photos, or with `split` a dataset's."""
    place = Path(place)
    if split:
        return load_dataset(place, str(split), TRAINING_SPLITS).photos
    photos = []
    for path in images_under(place) if place.is_dir() else ():
        try:
            image_size(path)
            photos.append(path)
        except InputError as error:
            warn(f"{path} is left out: {error}")
    if not photos:
        raise UsageError(f"{place}: expected a directory with photos")
    return photos


def _listing(data: Path, request: Request) -> Listing:
    folder, split = data if data.is_dir() else data.parent, request.split
    options = (Path(split), folder / split) if split else ()
    file = next((path for path in options if path.is_file()), None)
    if file is None:
        return list_split(data, request)
    if is_label_file(file):
        return list_split(file, replace(request, split=None))
    whole = list_split(data, replace(request, split=EVERY_IMAGE))
    names = dict.fromkeys(listed_names(file))
    matcher = ImageMatcher(names, str(file), file.parent)
    found = {matcher.claim(path, PurePath(path.name)): (path, rows) for path, rows in whole.rows}
    if missing := [name for name in names if name not in found]:
        raise UsageError(f"{file}: {missing[0]} is not in {data} ({len(missing)} missing)")
    return replace(whole, rows=[found[name] for name in names], files=(*whole.files, file))


def _sizes(listing: Listing, need_images: bool) -> list[tuple[int, int]]:
    sizes, faults = [], []
    for path, rows in listing.rows:
        if rows.stated_size and not need_images and not path.exists():
            sizes.append((round(rows.stated_size[0]), round(rows.stated_size[1])))
            continue
        try:
            sizes.append(image_size(path))
        except InputError as error:
            faults.append(f"{path}: {error}")
    if faults:
        raise InputError(
            "; ".join(faults[:3])
            + (f"; and {len(faults) - 3} more images" if len(faults) > 3 else "")
        )
    return sizes


def _labels(rows: BoxRows, size: tuple[int, int], listing: Listing, dropped: list[str]) -> _Labels:
    """Adds the places of rows with no area to `dropped`."""
    boxes = rows.in_pixels(*size).clip(0, size * 2)
    # In VOC's inclusive counting, a box whose corners coincide is one pixel wide.
    has_area = (boxes[:, 2:] - boxes[:, :2] > (rows.box_format == "voc")).all(1)
    dropped += map(rows.place, np.flatnonzero(~has_area).tolist())
    kept, extras = np.flatnonzero(has_area).tolist(), rows.extras or [{}] * len(boxes)
    names = [_name(extras[row], listing, rows, row) for row in kept]
    return _Labels(rows, kept, boxes[has_area], names, [extras[row] for row in kept])


def _name(extra: Extras, listing: Listing, rows: BoxRows, row: int) -> str | None:
    label = extra.get("label")
    if label is None:
        if extra.get("ignore"):
            return None
        raise InputError(f"{rows.place(row)} has no class")
    if not listing.classes:
        return str(label)
    if isinstance(label, int) and not listing.category_ids and 0 <= label < len(listing.classes):
        return listing.classes[label]
    if isinstance(label, str):
        return label
    raise InputError(f"{rows.place(row)} has class {label}, which the dataset does not list")


def _classes(listing: Listing, labels: list[_Labels]) -> tuple[str, ...]:
    first_seen = dict.fromkeys(listing.classes, "the list of classes")
    if len(first_seen) < len(listing.classes):
        raise InputError(f"the dataset lists a class twice: {', '.join(listing.classes)}")
    for own in labels:
        for name, extra in zip(own.names, own.extras, strict=True):
            if name is not None and not extra.get("ignore"):
                first_seen.setdefault(name, own.source.origin)
    spellings = defaultdict(list)
    for name in first_seen:
        spellings[name.strip().casefold()].append(name)
    for one, other, *_ in (names for names in spellings.values() if len(names) > 1):
        raise InputError(
            f"the class {one!r} in {first_seen[one]} is spelled {other!r} in {first_seen[other]}; "
            "use one spelling"
        )
    found = set(first_seen) - set(_NEGATIVE_LABELS)
    if listing.classes and (unlisted := sorted(found - set(listing.classes))):
        raise InputError(
            f"{first_seen[unlisted[0]]} has the class {unlisted[0]!r}, which the dataset does not "
            "list"
        )
    return listing.classes or tuple(sorted(found))


def _example(
    path: Path,
    size: tuple[int, int],
    labels: _Labels,
    numbers: dict[str, int],
    image_id: int | str | None,
) -> Example:
    """A box to ignore is as a crowd: of its class, or of every class if it is of none."""
    rows: list[int] = []
    classes: list[int] = []
    for row, (name, extra) in enumerate(zip(labels.names, labels.extras, strict=True)):
        if name in numbers:
            own = [numbers[name]]
        else:
            own = list(numbers.values()) if extra.get("ignore") else []
        rows += [row] * len(own)
        classes += own

    def flagged(*flags: str) -> NDArray[np.bool_]:
        return np.array([any(map(labels.extras[row].get, flags)) for row in rows], bool)

    crowd = flagged("crowd", "ignore")
    difficult = flagged("difficult") | crowd
    return Example(
        path, *size, labels.boxes[rows], np.array(classes, np.int64), difficult, crowd, image_id,
        origin=_origin(path, labels.source, [labels.rows[row] for row in rows]),
    )  # fmt: skip


def _origin(image: Path, source: BoxRows, rows: list[int]) -> Origin:
    extras = source.extras if source.coco_image_id is not None else None
    ids = [extras[row].get("id", row) if extras else row for row in rows]
    file = None if source.origin == str(image) else Path(source.origin)
    return Origin(file, source.box_format, rows, ids, source.coco_image_id)


def rows_by_example(
    dataset: Dataset, path: Path, box_format: str | None, use: Use = "detections"
) -> list[BoxRows | InputError]:
    """Each example's entry among proposals or detections, or why it has none."""
    if not path.exists():
        raise UsageError(f"{path}: no such file or directory of boxes")
    root = _mirrored_root(dataset.photos, path)
    listed = [(photo, PurePath(os.path.relpath(photo, root))) for photo in dataset.photos]
    ids = {
        str(example.image_id): example.path
        for example in dataset.examples
        if example.image_id is not None
    }
    source = BoxSource(path, box_format, listed, use, ids, dataset.project)
    found: list[BoxRows | InputError] = []
    for image in listed:
        try:
            rows = source.rows_for(*image, source.own_file(*image)) or BoxRows(str(path))
            found.append(_of_only_class(rows, dataset) if use == "detections" else rows)
        except NoEntryError as error:
            found.append(error)
        except InputError as error:
            raise UsageError(str(error)) from error
    return found


def _of_only_class(rows: BoxRows, dataset: Dataset) -> BoxRows:
    """Detections need not name the class of a dataset that has only one, as MOT's do not."""
    if len(dataset.classes) != 1 or not rows.extras:
        return rows
    return replace(rows, extras=[{"label": dataset.classes[0]} | extra for extra in rows.extras])


def _mirrored_root(photos: list[Path], boxes: Path) -> Path:
    """The photos' directory, or one above it if a directory of boxes mirrors that."""
    root = Path(os.path.commonpath([os.path.abspath(photo.parent) for photo in photos]))
    mirrored = (
        above
        for above in reversed(root.parents)
        if _is_apart(boxes / root.relative_to(above), root)
    )
    return next(mirrored, root)


def _is_apart(folder: Path, photos: Path) -> bool:
    return folder.is_dir() and not folder.samefile(photos)


def with_proposals(dataset: Dataset, path: Path, box_format: str | None) -> Dataset:
    examples = []
    for example, rows in zip(
        dataset.examples, rows_by_example(dataset, path, box_format, "proposals"), strict=True
    ):
        with naming(example.path, UsageError):
            if isinstance(rows, InputError):
                raise rows
            examples.append(
                replace(example, proposals=rows.in_pixels(example.width, example.height))
            )
    return replace(dataset, examples=examples)
