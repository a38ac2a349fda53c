"""A checked dataset: every image is there, every box has an area and a class."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

import numpy as np

from roicli.choices import BACKGROUND
from roicli.errors import InputError, UsageError
from roicli.reading.boxes.matching import ImageMatcher
from roicli.reading.boxes.rows import BoxRows
from roicli.reading.datasets.layouts import is_dataset_file, list_split
from roicli.reading.datasets.listing import EVERY_IMAGE, Listing, listed_names
from roicli.reading.examples import Dataset, Example
from roicli.reading.images import image_size
from roicli.reading.proposals import BoxSource, NoEntryError
from roicli.reporting import warn

TRAINING_SPLITS = ("train", "trainval")
VALIDATION_SPLITS = ("val", "test")
_NEGATIVE_LABELS = ("bg", BACKGROUND)  # keras-frcnn marks hard negatives so


def load_dataset(
    data: Path, split: str | None, defaults: Sequence[str], *, need_images: bool = True
) -> Dataset:
    """`split` is a name, a file that lists images, or another dataset file.

    Without `need_images`, an image may be missing if its labels state its size.
    """
    try:
        listing = _listing(data, split, defaults)
        if not listing.rows:
            raise UsageError(f"{data}: this split has no images")
        classes = _classes(listing)
        sizes = _sizes(listing, need_images)
        numbers = {name: number for number, name in enumerate(classes, start=1)}
        examples = [
            _example(path, rows, size, listing, numbers)
            for (path, rows), size in zip(listing.rows, sizes, strict=True)
        ]
    except InputError as error:
        raise UsageError(str(error)) from error
    label_files = frozenset({*listing.files, *(Path(rows.origin) for _, rows in listing.rows)})
    return Dataset(classes, examples, listing.category_ids, label_files, int(not listing.classes))


def _listing(data: Path, split: str | None, defaults: Sequence[str]) -> Listing:
    folder = data if data.is_dir() else data.parent
    file = (
        next((path for path in (Path(split), folder / split) if path.is_file()), None)
        if split
        else None
    )
    if file is None:
        return list_split(data, split, defaults)
    if is_dataset_file(file):
        return list_split(file, None, defaults)
    whole, names = list_split(data, EVERY_IMAGE, defaults), listed_names(file)
    matcher = ImageMatcher(names, str(file), file.parent)
    found = {matcher.claim(path, PurePath(path.name)): (path, rows) for path, rows in whole.rows}
    if missing := [name for name in names if name not in found]:
        raise UsageError(f"{file}: {missing[0]} is not in {data} ({len(missing)} missing)")
    return replace(whole, rows=[found[name] for name in names], files=(*whole.files, file))


def _label(rows: BoxRows, row: int, listing: Listing) -> str:
    label = rows.extras[row].get("label") if rows.extras else None
    if label is None:
        raise InputError(f"{rows.place(row)} has no class")
    if listing.classes and isinstance(label, int):
        if listing.category_ids or not 0 <= label < len(listing.classes):
            raise InputError(
                f"{rows.place(row)} has class {label}, which the dataset does not list"
            )
        return listing.classes[label]
    return str(label)


def _classes(listing: Listing) -> tuple[str, ...]:
    first_seen = dict.fromkeys(listing.classes, "the list of classes")
    if len(first_seen) < len(listing.classes):
        raise InputError(f"the dataset lists a class twice: {', '.join(listing.classes)}")
    for _, rows in listing.rows:
        for row in range(0 if rows.problem else len(rows.values)):
            first_seen.setdefault(_label(rows, row, listing), rows.origin)
    spellings = defaultdict(list)
    for name in first_seen:
        spellings[name.strip().casefold()].append(name)
    for one, other, *_ in (names for names in spellings.values() if len(names) > 1):
        raise InputError(
            f"the class {one!r} in {first_seen[one]} is spelled {other!r} in {first_seen[other]}; "
            "use one spelling"
        )
    return listing.classes or tuple(sorted(set(first_seen) - set(_NEGATIVE_LABELS)))


def _sizes(listing: Listing, need_images: bool) -> list[tuple[int, int]]:
    sizes, faults = [], []
    for path, rows in listing.rows:
        width, height = rows.stated_size or (0, 0)
        is_stated = not need_images and 1 <= min(width, height) <= max(width, height) < 1e9
        try:
            sizes.append(
                (round(width), round(height))
                if is_stated and not path.exists()
                else image_size(path)
            )
        except InputError as error:
            faults.append(f"{path}: {error}")
    if faults:
        raise InputError(
            "; ".join(faults[:3])
            + (f"; and {len(faults) - 3} more images" if len(faults) > 3 else "")
        )
    return sizes


def _example(
    path: Path,
    rows: BoxRows,
    size: tuple[int, int],
    listing: Listing,
    numbers: dict[str, int],
) -> Example:
    boxes = rows.in_pixels(*size).clip(0, size * 2)
    labels = np.array(
        [numbers.get(_label(rows, row, listing), 0) for row in range(len(boxes))], np.int64
    )
    # In VOC's inclusive counting, a box whose corners coincide is one pixel wide.
    has_area = (boxes[:, 2:] - boxes[:, :2] > (rows.box_format == "voc")).all(1)
    for row in np.flatnonzero(~has_area).tolist():
        warn(f"{rows.place(row)} has no area inside the image and is dropped")
    kept = has_area & (labels > 0)
    crowd, difficult = (
        np.array([bool(extra.get(flag)) for extra in rows.extras or ()], bool)
        for flag in ("crowd", "difficult")
    )
    return Example(
        path,
        *size,
        boxes[kept],
        labels[kept],
        (difficult | crowd)[kept],
        crowd[kept],
        listing.image_ids.get(path),
    )


def rows_by_example(
    dataset: Dataset, path: Path, box_format: str | None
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
    source = BoxSource(path, box_format, listed, ids)
    found: list[BoxRows | InputError] = []
    for image in listed:
        try:
            found.append(source.rows_for(*image, source.own_file(*image)) or BoxRows(str(path)))
        except NoEntryError as error:
            found.append(error)
        except InputError as error:
            raise UsageError(str(error)) from error
    return found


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
        dataset.examples, rows_by_example(dataset, path, box_format), strict=True
    ):
        try:
            if isinstance(rows, InputError):
                raise rows
            examples.append(
                replace(example, proposals=rows.in_pixels(example.width, example.height))
            )
        except InputError as error:
            raise UsageError(f"{example.path}: {error}") from error
    return replace(dataset, examples=examples)
