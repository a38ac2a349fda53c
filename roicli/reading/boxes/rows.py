"""One image's boxes as a file gave them, and their conversion to x1, y1, x2, y2 pixels."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roicli.errors import InputError

MAX_BOXES_PER_IMAGE = 100_000
_SLACK = 2  # pixels that a box may stick out through rounding or a 1-based count

Floats = NDArray[np.float64]
Extras = dict[str, Any]


class Convention(NamedTuple):
    layout: str
    normalised: bool = False
    offset: tuple[int, int, int, int] = (0, 0, 0, 0)  # added to x1, y1, x2, y2


CONVENTIONS = {
    "xyxy": Convention("xyxy"),
    "rois": Convention("xyxy"),
    "xywh": Convention("xywh"),
    "cxcywh": Convention("cxcywh"),
    "yxyx": Convention("yxyx"),
    "xyxy-norm": Convention("xyxy", normalised=True),
    "xywh-norm": Convention("xywh", normalised=True),
    "yxyx-norm": Convention("yxyx", normalised=True),
    "yolo": Convention("cxcywh", normalised=True),
    "voc": Convention("xyxy", offset=(-1, -1, 0, 0)),
    "matlab": Convention("yxyx", offset=(-1, -1, 0, 0)),
    "inclusive": Convention("xyxy", offset=(0, 0, 1, 1)),
    "edgeboxes": Convention("xywh", offset=(-1, -1, -1, -1)),
}


@dataclass(frozen=True)
class BoxRows:
    """Unless `certain`, the format is a presumption that the numbers may contradict.

    `extras` holds each row's id, label, score, difficult and crowd, where the file has them.
    A `problem` belongs to this image alone, so it is raised only when these boxes are used.
    """

    origin: str
    values: Floats = field(default_factory=lambda: np.zeros((0, 4)))
    box_format: str = "xyxy"
    certain: bool = True
    extras: list[Extras] | None = None
    lines: list[int] | None = None
    stated_size: tuple[float, float] | None = None
    problem: str | None = None
    failed: bool = False  # the entry is an error record

    def place(self, row: int) -> str:
        return f"{self.origin}: {row_name(row, self.lines)}"

    def in_pixels(self, width: int, height: int) -> Floats:
        """(N,4) boxes for an image of this size, not yet clipped."""
        if self.problem:
            raise InputError(f"{self.origin}: {self.problem}")
        if len(self.values) > MAX_BOXES_PER_IMAGE:
            raise InputError(
                f"{self.origin}: {len(self.values):,} boxes for one image; "
                f"the limit is {MAX_BOXES_PER_IMAGE:,}"
            )
        if (row := _first(~(np.abs(self.values) < 1e30).all(1))) is not None:
            raise InputError(f"{self.place(row)} is not finite: {_shown(self.values[row])}")
        boxes = _convert(self.values, self.box_format, width, height)
        if not self.certain and len(boxes):
            self._question_format(boxes, width, height)
        if (row := _first((boxes[:, 2:] < boxes[:, :2]).any(1))) is not None:
            raise InputError(
                f"{self.place(row)} is inverted: {_shown(self.values[row])} has a negative width "
                f"or height as {self.box_format}{self._other_layouts(width, height)}"
            )
        self._check_stated_size(boxes, width, height)
        return boxes

    def _question_format(self, boxes: Floats, width: int, height: int) -> None:
        values = self.values
        if values.any() and values.min() >= -0.05 and values.max() <= 1.05 and width * height > 1:
            raise InputError(
                f"{self.origin}: every number lies in 0-1, so these are not pixels; pass "
                "--box-format yolo (centre and size), xyxy-norm (corners) or xywh-norm"
            )
        upright = (boxes[:, 2:] >= boxes[:, :2]).all()
        if upright and not _fits(boxes, width, height) and _fits(boxes, height, width):
            raise InputError(
                f"{self.origin}: the boxes fit this {width}x{height} image only with x and y "
                f"swapped; pass --box-format matlab or yxyx, or {self.box_format} to clip them"
            )

    def _other_layouts(self, width: int, height: int) -> str:
        if self.certain:
            return ""
        centred = _fits(_convert(self.values, "cxcywh", width, height), width, height)
        cornered = _fits(_convert(self.values, "xywh", width, height), width, height)
        likely = "cxcywh or xywh" if centred and not cornered else "xywh or cxcywh"
        return f"; if the last two numbers are a size, pass --box-format {likely}"

    def _check_stated_size(self, boxes: Floats, width: int, height: int) -> None:
        """Labelling tools often state a wrong size, so it counts only if the boxes bear it out."""
        stated = self.stated_size
        if not stated or not all(stated) or stated == (width, height) or not len(boxes):
            return
        if stated == (height, width):
            cause = "they were probably made without its EXIF rotation"
        elif not _fits(boxes, width, height):
            cause = "it was probably resized since"
        else:
            return
        raise InputError(
            f"{self.origin}: the boxes are for a {stated[0]:g}x{stated[1]:g} image, but this one "
            f"is {width}x{height}; {cause}"
        )


@dataclass(frozen=True)
class BoxFile:
    """Exactly one of: `single`, for one image; `by_image`; `in_order`, one for each input.

    A `sparse` file cannot list an image that has no boxes. With `has_ids`, images may go by
    COCO's numbers for them.
    """

    single: BoxRows | None = None
    by_image: dict[str, BoxRows] = field(default_factory=dict)
    in_order: list[BoxRows] | None = None
    sparse: bool = False
    has_ids: bool = False
    image_ids: dict[str, int | str] = field(default_factory=dict)
    categories: dict[int, str] = field(default_factory=dict)


def row_name(row: int, lines: list[int] | None) -> str:
    return f"row {row}" + (f" (line {lines[row]})" if lines else "")


def _convert(values: Floats, box_format: str, width: int, height: int) -> Floats:
    convention = CONVENTIONS[box_format]
    first, second = values[:, :2], values[:, 2:]
    corners = {
        "xyxy": (first, second),
        "yxyx": (first[:, ::-1], second[:, ::-1]),
        "xywh": (first, first + second),
        "cxcywh": (first - second / 2, first + second / 2),
    }[convention.layout]
    scale = (width, height) * 2 if convention.normalised else 1
    boxes: Floats = np.hstack(corners) * scale + convention.offset
    return boxes


def _fits(boxes: Floats, width: int, height: int) -> bool:
    return bool((boxes >= -_SLACK).all() and (boxes <= np.tile([width, height], 2) + _SLACK).all())


def _first(flags: Any) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _shown(values: Floats) -> str:
    return ", ".join(f"{value:g}" for value in values)
