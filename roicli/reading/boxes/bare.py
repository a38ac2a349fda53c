"""Rows of bare numbers: which four are the box, and what the others mean."""

from dataclasses import replace
from typing import Any

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.rows import BoxFile, BoxRows, Extras, Floats

_MAX_IMAGE_INDEX = 1_000_000


def bare_rows(
    matrix: Any,
    origin: str,
    box_format: str | None,
    lines: list[int] | None = None,
    **columns: Any,
) -> BoxRows:
    """One image's rows. `columns` are ids, labels or scores that the file lists beside them."""
    numbers = _as_matrix(matrix, origin)
    found: dict[str, Any] = {}
    rest, problem = numbers, None
    if numbers.shape[1] > 4 and box_format in ("yolo", "rois"):
        first, rest = numbers[:, 0], numbers[:, 1:]
        if not _are_indices(first):
            problem = f"as {box_format}, the first column must hold whole numbers from 0"
        elif box_format == "yolo":
            found["label"] = first.astype(int)
        elif len(set(first)) > 1:
            problem = "the first column names several images, but these are one image's boxes"
    elif box_format is None:
        problem = _doubt_about_columns(numbers)
    if rest.shape[1] > 6:
        problem = (
            f"rows have {numbers.shape[1]} numbers; name the columns in a header line, or for "
            "YOLO's polygons pass --box-format yolo"
        )
    if rest.shape[1] > 4:
        found["score"] = rest[:, 4]
    if rest.shape[1] > 5:
        found["label"] = rest[:, 5].astype(int) if _are_indices(rest[:, 5]) else rest[:, 5]
    found |= {name: values for name, values in columns.items() if values is not None}
    rows = BoxRows(
        origin, rest[:, :4], box_format or "xyxy", bool(box_format), lines=lines, problem=problem
    )
    return with_extras(rows, _by_row(found, len(numbers), origin)) if found else rows


def bare_file(
    matrix: Any, origin: str, box_format: str | None, lines: list[int] | None = None, **columns: Any
) -> BoxFile:
    """As `bare_rows`, but `rois` rows may belong to several images."""
    numbers = _as_matrix(matrix, origin)
    first = numbers[:, 0]
    if (
        box_format != "rois"
        or numbers.shape[1] == 4
        or len(set(first)) < 2
        or not _are_indices(first)
    ):
        return BoxFile(bare_rows(numbers, origin, box_format, lines, **columns))
    order = np.argsort(first, kind="stable")
    images = []
    for rows in np.split(order, np.searchsorted(first[order], np.arange(1, first.max() + 1))):
        own = {
            name: [values[row] for row in rows]
            for name, values in columns.items()
            if values is not None
        }
        images.append(
            bare_rows(numbers[rows], origin, "rois", lines and [lines[row] for row in rows], **own)
        )
    return BoxFile(in_order=images, sparse=True)


def with_extras(rows: BoxRows, extras: list[Extras]) -> BoxRows:
    """Extras are passed through to strict JSON, so they must be plain and finite."""
    for row, extra in enumerate(extras):
        for name, value in extra.items():
            if isinstance(value, float) and not np.isfinite(value):
                return replace(rows, problem=f"row {row} has a {name} that is not finite: {value}")
            if not isinstance(value, str | int | float) or (
                name == "score" and isinstance(value, str)
            ):
                return replace(
                    rows, problem=f"row {row} has a {name} that is not usable: {value!r:.40}"
                )
    return replace(rows, extras=extras) if any(extras) else rows


def _as_matrix(matrix: Any, origin: str) -> Floats:
    if hasattr(matrix, "detach"):  # a tensor, from the Python API
        matrix = matrix.detach().cpu().double()
    try:
        numbers = np.asarray(matrix, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{origin}: {_first_odd_row(matrix)}") from None
    if not numbers.size:
        return np.zeros((0, 4))
    if numbers.ndim == 1 and len(numbers) <= 6:
        numbers = numbers[None]
    if numbers.ndim == 3 and len(numbers) == 1:
        numbers = numbers[0]
    if numbers.ndim != 2 or numbers.shape[1] < 4:
        raise InputError(f"{origin}: expected rows of 4 numbers, found shape {numbers.shape}")
    return numbers


def _first_odd_row(matrix: Any) -> str:
    for index, row in enumerate(matrix if isinstance(matrix, list | tuple) else ()):
        numeric = isinstance(row, list | tuple) and all(isinstance(x, int | float) for x in row)
        if not numeric or len(row) != max(len(matrix[0]), 4):
            return f"row {index} is {row!r:.60}; every row must hold a box's 4 numbers"
    return "expected rows of 4 numbers"


def _are_indices(column: Floats) -> bool:
    return bool(((column >= 0) & (column < _MAX_IMAGE_INDEX) & (column == np.trunc(column))).all())


def _doubt_about_columns(numbers: Floats) -> str | None:
    """A box and a score, unless the first column could as well be an index."""
    if numbers.shape[1] < 5 or not len(numbers) or not np.isfinite(numbers).all():
        return None
    first, after, fifth = numbers[:, 0], numbers[:, 1:5], numbers[:, 4]
    scores_last = ((fifth >= 0) & (fifth <= 1)).all()
    if _are_indices(first):
        if after.min() >= 0 and after.max() <= 1.05:
            return (
                "the first column looks like a class, and the rest lie in 0-1; pass --box-format "
                "yolo"
            )
        if not scores_last and (not first.any() or (after[:, 2:] >= after[:, :2]).all()):
            return (
                "the first column looks like an image or class index; pass --box-format rois "
                "if it is one, or xyxy if each row is a box and a score"
            )
    if not scores_last and any(
        c.min() > 0 and c.max() <= 1 and not _are_indices(c) for c in (first, numbers[:, 1])
    ):
        return "a score seems to come before the box; name the columns, as in score,x1,y1,x2,y2"
    return None


def _by_row(columns: dict[str, Any], count: int, origin: str) -> list[Extras]:
    lists = {}
    for name, values in columns.items():
        if hasattr(values, "detach"):
            values = values.detach().cpu().numpy()
        if isinstance(values, np.ndarray):
            # float32 scores would otherwise gain digits that their owner never saw
            short = values.dtype.kind == "f" and (values.astype(np.float32) == values).all()
            values = (
                (values.astype(np.float32).astype(str).astype(float) if short else values)
                .ravel()
                .tolist()
            )
        if not isinstance(values, list | tuple) or len(values) != count:
            raise InputError(f"{origin}: there are {count} boxes, but not as many {name}s")
        lists[name] = [value.item() if isinstance(value, np.generic) else value for value in values]
    return [
        {name: values[row] for name, values in lists.items() if values[row] is not None}
        for row in range(count)
    ]
