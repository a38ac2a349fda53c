"""From a matrix of bare numbers to rows: which four are the box, and what the others mean."""

from typing import Any

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.rows import BoxFile, BoxRows, Floats, are_shares

_MAX_INDEX = 1_000_000
_FAR_OUTSIDE = 0.05  # of the image's size: more than a detector's box sticks out


def bare_file(
    matrix: Any, origin: str, box_format: str | None, lines: list[int] | None = None, **columns: Any
) -> BoxFile:
    """As `bare_rows`, but `rois` rows may belong to several images."""
    numbers = _as_matrix(matrix, origin)
    first = numbers[:, 0]
    is_indexed = box_format == "rois" and numbers.shape[1] > 4 and _are_indices(first)
    if not is_indexed or len(set(first)) < 2:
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


def bare_rows(
    matrix: Any,
    origin: str,
    box_format: str | None,
    lines: list[int] | None = None,
    **columns: Any,
) -> BoxRows:
    """One image's rows. `columns` are ids, labels or scores that the file lists beside them."""
    numbers = _as_matrix(matrix, origin)
    columns = {name: values for name, values in columns.items() if values is not None}
    try:
        if box_format is None:
            _question_columns(numbers)
        values, found = _split_columns(numbers, box_format)
    except InputError as error:
        return BoxRows(origin, numbers[:, :4], problem=str(error))
    own_format = (box_format or "xyxy").removeprefix("class-score-")
    rows = BoxRows(origin, values, own_format, bool(box_format), lines=lines)
    return rows.with_extras(found | columns) if found or columns else rows


def _are_indices(column: Floats) -> bool:
    return bool(((column >= 0) & (column < _MAX_INDEX) & (column == np.trunc(column))).all())


def _split_columns(numbers: Floats, box_format: str | None) -> tuple[Floats, dict[str, Any]]:
    """The box's four columns, and the labels and scores among the others."""
    width, found = numbers.shape[1], {}
    if box_format == "mot" and width > 4:
        raise InputError("`box_format='mot'` is for text files; give these boxes as xywh")
    if box_format in ("class-score-xyxy", "class-score-yolo") and len(numbers):
        if width != 6:
            raise InputError(f"rows have {width} numbers, and `box_format={box_format!r}` has 6")
        if box_format == "class-score-yolo":
            _question_place_of_score(numbers[:, 2:], numbers[:, 1:5], "last", "yolo")
        elif not _are_scores(numbers[:, 1]) and _are_scores(numbers[:, 4]):
            raise InputError("the score seems to follow the box; leave out `box_format=`")
        numbers = numbers[:, [0, 2, 3, 4, 5, 1]]
    elif box_format == "yolo" and width == 6:
        _question_place_of_score(numbers[:, 1:5], numbers[:, 2:], "second", "class-score-yolo")
    if width > 4 and box_format in ("yolo", "rois", "class-score-xyxy", "class-score-yolo"):
        first, numbers = numbers[:, 0], numbers[:, 1:]
        if not _are_indices(first):
            raise InputError(
                f"with `box_format={box_format!r}`, the first column must hold whole numbers from 0"
            )
        if box_format != "rois":
            found["label"] = first.astype(int)
        elif len(set(first)) > 1:
            raise InputError(
                "the first column names several images, but these are one image's boxes"
            )
    if numbers.shape[1] > 6:
        raise InputError(
            f"rows have {width} numbers; name the columns in a header line, or pass "
            "`box_format='mot'` for MOT's frame,id,x,y,w,h,score or yolo for YOLO's polygons"
        )
    if numbers.shape[1] > 4:
        found["score"] = numbers[:, 4]
    if numbers.shape[1] > 5:
        last = numbers[:, 5]
        found["id" if "label" in found else "label"] = (  # a tracker's, after YOLO's class
            last.astype(int) if _are_indices(last) else last
        )
    return numbers[:, :4], found


def starts_with_score(numbers: Floats) -> bool:
    """Whether rows are a score and then a box.

    A box or two at the image's edge also start in 0-1, so in so few rows the box must follow.
    """
    is_box = (numbers[:, 3:5] >= numbers[:, 1:3]).all()
    return _are_scores(numbers[:, 0]) and bool(is_box or len(numbers) > 2)


def _question_columns(numbers: Floats) -> None:
    """A box, a score and a label, unless the first columns could as well be something else."""
    width, first = numbers.shape[1], numbers[:, 0]
    if width not in (5, 6) or not np.isfinite(numbers).all():
        return
    if _are_indices(first) and are_shares(numbers[:, 1:5]):
        other = ", or class-score-yolo if the score comes second" if width == 6 else ""
        raise InputError(
            "the first column looks like a class, and the rest lie in 0-1; pass "
            f"`box_format='yolo'`{other}"
        )
    if ((numbers[:, 4] >= 0) & (numbers[:, 4] <= 1)).all():
        return
    if starts_with_score(numbers) or (width == 6 and starts_with_score(numbers[:, 1:])):
        mend = "name the columns, as in score,x1,y1,x2,y2"
        if width == 6 and _are_indices(first):
            mend = "pass `box_format='class-score-xyxy'`, or name the columns"
        raise InputError(f"a score seems to come before the box; {mend}")
    if _are_indices(first) and (not first.any() or (numbers[:, 3:5] >= numbers[:, 1:3]).all()):
        raise InputError(
            "the first column looks like an image or class index; pass `box_format='rois'` "
            "if it is one, or xyxy if each row is a box and a score"
        )


def _question_place_of_score(boxes: Floats, others: Floats, place: str, other_format: str) -> None:
    """Six numbers in 0-1 fit both of YOLO's orders, but often only one keeps the boxes inside."""

    def overhang(values: Floats) -> float:
        return float((np.abs(values[:, :2] - 0.5) + values[:, 2:] / 2).max(initial=0)) - 0.5

    if np.isfinite(boxes).all() and overhang(boxes) > _FAR_OUTSIDE and overhang(others) < 0.01:
        raise InputError(
            f"the boxes lie inside the image only if the score comes {place}; pass "
            f"`box_format={other_format!r}`, or name the columns in a header line"
        )


def _are_scores(column: Floats) -> bool:
    return bool(column.min() > 0 and column.max() <= 1 and not _are_indices(column))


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
