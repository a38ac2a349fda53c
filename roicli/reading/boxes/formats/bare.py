"""Rows of bare numbers, perhaps after an image's name and before a label."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.fields import first_spellings
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile, BoxRows, Floats, are_shares
from roicli.reading.boxes.tables import Row, Table
from roicli.reading.boxes.text import as_label, as_number, as_text
from roicli.reading.names import is_image_name

_MAX_INDEX = 1_000_000
_FAR_OUTSIDE = 0.05  # of the image's size: more than a detector's box sticks out


def claims(file: Content) -> bool:
    return isinstance(file.data, Table | list | tuple | np.ndarray)


def read(file: Content) -> BoxFile:
    data, origin, box_format = file.data, file.origin, file.box_format
    if not isinstance(data, Table):
        return bare_file(data, origin, box_format)
    if not data.rows:
        return BoxFile(BoxRows(origin))
    if (above := data.unknown_header) and not box_format:
        raise InputError(
            f"{origin}: line {above.line}: the columns {above} do not name a box; "
            "call them x1,y1,x2,y2 or x,y,w,h, or pass `box_format=`"
        )
    return _from_text(_without_pandas_numbers(data.rows, origin), origin, box_format)


def bare_file(
    matrix: Any, origin: str, box_format: str | None, lines: list[int] | None = None, **columns: Any
) -> BoxFile:
    """As `bare_rows`, but `rois` rows may belong to several images."""
    numbers = _as_matrix(matrix, origin)
    first = numbers[:, 0]
    is_indexed = box_format == "rois" and numbers.shape[1] > 4 and are_indices(first)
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
            _question_columns(numbers, is_labelled="label" in columns)
        values, found = _split_columns(numbers, box_format)
    except InputError as error:
        return BoxRows(origin, numbers[:, :4], problem=str(error))
    own_format = (box_format or "xyxy").removeprefix("class-score-")
    rows = BoxRows(origin, values, own_format, bool(box_format), lines=lines)
    return rows.with_extras(found | columns) if found or columns else rows


def are_indices(column: Floats) -> bool:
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
        if not are_indices(first):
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
            last.astype(int) if are_indices(last) else last
        )
    return numbers[:, :4], found


def _question_columns(numbers: Floats, is_labelled: bool) -> None:
    """A box, a score and a label, unless the first columns could as well be something else."""
    width = numbers.shape[1]
    if not len(numbers) or not np.isfinite(numbers).all() or width > 6:
        return
    first, second = numbers[:, 0], numbers[:, 1]
    if width == 4:
        if is_labelled and _are_scores(first) and (numbers[:, 1:] > 1).any():
            raise InputError("a score seems to come before the box; add a header that names them")
        return
    if are_indices(first) and are_shares(numbers[:, 1:5]):
        other = ", or class-score-yolo if the score comes second" if width == 6 else ""
        raise InputError(
            "the first column looks like a class, and the rest lie in 0-1; pass "
            f"`box_format='yolo'`{other}"
        )
    if ((numbers[:, 4] >= 0) & (numbers[:, 4] <= 1)).all():
        return
    if _are_scores(first) or _are_scores(second):
        mend = "name the columns, as in score,x1,y1,x2,y2"
        if width == 6 and are_indices(first):
            mend = "pass `box_format='class-score-xyxy'`, or name the columns"
        raise InputError(f"a score seems to come before the box; {mend}")
    if are_indices(first) and (not first.any() or (numbers[:, 3:5] >= numbers[:, 1:3]).all()):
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
    return bool(column.min() > 0 and column.max() <= 1 and not are_indices(column))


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


def _without_pandas_numbers(rows: list[Row], origin: str) -> list[Row]:
    """Left to itself, pandas numbers the columns in the first line, and the rows in front."""
    line, first = rows[0]
    indexed = not first[0]
    if len(rows) == 1 or first[indexed:] != [str(n) for n in range(len(first) - indexed)]:
        return rows
    if not indexed:
        raise InputError(
            f"{origin}: line {line} could be a box or the columns' numbers; start with the line "
            "x1,y1,x2,y2"
        )
    return [Row(line, cells[1:] or [""]) for line, cells in rows[1:]]


def _from_text(rows: list[Row], origin: str, box_format: str | None) -> BoxFile:
    """The first row says whether there are names and labels, as in keras-frcnn's lists."""
    first = rows[0].cells
    keyed = as_number(first[0]) is None
    ends_in_word = len(first) - keyed > 4 and as_number(first[-1]) is None
    labelled = ends_in_word or (keyed and len(first) == 6 and first[5].isdigit())
    is_stem = ends_in_word or (labelled and re.search(r"[\d/\\]", first[0]))
    if keyed and not is_image_name(first[0]) and (first[0].startswith("#") or not is_stem):
        raise InputError(
            f"{origin}: line {rows[0].line}: is {first[0]!r:.40} an image or a label? "
            "Add a header such as label,x1,y1,x2,y2"
        )
    groups: dict[str, dict[str, Any]] = defaultdict(lambda: {"matrix": [], "lines": []})
    spelling = first_spellings()
    for row in rows:
        line, cells = row
        group = groups[spelling(as_text(cells[0])) if keyed else ""]
        if keyed and len(cells) == 1 and is_image_name(cells[0]):
            continue
        numbers = list(map(as_number, cells[keyed : len(cells) - labelled]))
        if len(cells) != len(first) or None in numbers:
            raise InputError(f"{origin}: line {line} is not a box like the first one: {row}")
        group["matrix"].append(numbers)
        group["lines"].append(line)
        if labelled:
            group.setdefault("label", []).append(as_label(cells[-1]))
    if not keyed:
        return bare_file(origin=origin, box_format=box_format, **groups[""])
    return BoxFile(
        by_image={
            image: bare_rows(origin=origin, box_format=box_format, **group)
            for image, group in groups.items()
        }
    )
