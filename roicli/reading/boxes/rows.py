"""One image's boxes as a file gave them, and their conversion to x1, y1, x2, y2 pixels."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roicli.errors import InputError
from roicli.reading.boxes.fields import plain_value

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
    "class-score-xyxy": Convention("xyxy"),
    "xywh": Convention("xywh"),
    "cxcywh": Convention("cxcywh"),
    "yxyx": Convention("yxyx"),
    "xyxy-norm": Convention("xyxy", normalised=True),
    "xywh-norm": Convention("xywh", normalised=True),
    "yxyx-norm": Convention("yxyx", normalised=True),
    "yolo": Convention("cxcywh", normalised=True),
    "class-score-yolo": Convention("cxcywh", normalised=True),
    "voc": Convention("xyxy", offset=(-1, -1, 0, 0)),
    "matlab": Convention("yxyx", offset=(-1, -1, 0, 0)),
    "inclusive": Convention("xyxy", offset=(0, 0, 1, 1)),
    "edgeboxes": Convention("xywh", offset=(-1, -1, -1, -1)),
    "mot": Convention("xywh", offset=(-1, -1, -1, -1)),
}


@dataclass(frozen=True)
class BoxRows:
    """Unless `certain`, the format is a presumption that the numbers may contradict.

    `extras` holds each row's id, label, score, difficult, crowd and ignore, where the file has
    them. A `problem` belongs to this image alone, so it is raised only when these boxes are used.
    A video's boxes are in `frames`, under the file's own numbers, which start at `first_frame`.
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
    frames: "dict[int, BoxRows] | None" = None
    first_frame: int = 0
    coco_image_id: int | str | None = None

    def place(self, row: int) -> str:
        return f"{self.origin}: {row_name(row, self.lines)}"

    def numbered(self, number: int) -> "BoxRows":
        """The boxes of the frame that the file gives this number. Unnumbered ones fit any frame."""
        return self if self.frames is None else self.frames.get(number) or BoxRows(self.origin)

    def of_frame(self, index: int) -> "BoxRows":
        """The boxes of a video's frame, counted from 0."""
        return self.numbered(index + self.first_frame)

    def check_ends_before(self, index: int) -> None:
        """Boxes beyond a video's end are another video's, or count its frames from 1."""
        if self.frames and max(self.frames) >= index + self.first_frame:
            raise InputError(
                f"{self.origin} has boxes for frame {max(self.frames)}, which is past the video's "
                f"end; frames count from {self.first_frame}"
            )

    def sized(self, size: tuple[float, float] | None) -> "BoxRows":
        """These boxes, with the size that the file states for their image."""
        frames = self.frames and {number: own.sized(size) for number, own in self.frames.items()}
        return replace(self, stated_size=size, frames=frames) if size else self

    def with_extras(self, columns: Mapping[str, Any]) -> "BoxRows":
        """`columns` have a value or None for each row. They go on into strict JSON."""
        extras: list[Extras] = [{} for _ in self.values]
        for name, column in columns.items():
            if column is None:
                continue
            values = plain_value(column.reshape(-1) if hasattr(column, "reshape") else column)
            if not isinstance(values, list | tuple) or len(values) != len(extras):
                raise InputError(
                    f"{self.origin}: there are {len(extras)} boxes, but not as many {name}s"
                )
            for row, value in enumerate(map(plain_value, values)):
                if value is None:
                    continue
                if fault := _fault(name, value):
                    place = row_name(row, self.lines)
                    return replace(self, problem=f"{place} has a {name} that is {fault}")
                extras[row][name] = value
        return replace(self, extras=extras) if any(extras) else self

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
        if len(boxes):
            self._check_unit(width, height)
            self._check_stated_size(width, height)
            self._check_order(boxes, width, height)
        return boxes

    def _check_unit(self, width: int, height: int) -> None:
        values = self.values
        if CONVENTIONS[self.box_format].normalised:
            if (values > 2).mean() >= 0.5:
                raise InputError(
                    f"{self.place(0)}, {_shown(values[0])}, is not in shares of the image, as "
                    f"{self.box_format} is; for pixels pass `box_format='xyxy'`, xywh or cxcywh"
                )
        elif are_shares(values) and width * height > 1:
            is_meant = not values.any() or (self.certain and not (values % 1).any())
            if not is_meant:
                raise InputError(
                    f"{self.origin}: every number lies in 0-1, so these are not pixels; pass "
                    "`box_format='yolo'` (centre and size), xyxy-norm (corners) or xywh-norm"
                )

    def _check_stated_size(self, width: int, height: int) -> None:
        """Either the size or the boxes are out of date, and nothing tells which."""
        if not self.stated_size:
            return
        across, down = self.stated_size
        # Shares stay right when an image is scaled.
        normalised = CONVENTIONS[self.box_format].normalised
        scale = max(width, height) / max(across, down) if normalised else 1
        if abs(across * scale - width) <= 1 and abs(down * scale - height) <= 1:
            return
        mend = (
            "they were probably made without its EXIF rotation"
            if (across, down) == (height, width)
            else "scale the boxes if it was resized since, and correct the stated size"
        )
        raise InputError(
            f"{self.origin}: the boxes are for a {across:g}x{down:g} image, but this one is "
            f"{width}x{height}; {mend}"
        )

    def _check_order(self, boxes: Floats, width: int, height: int) -> None:
        if (row := _first((boxes[:, 2:] < boxes[:, :2]).any(1))) is not None:
            raise InputError(
                f"{self.place(row)} is inverted: {_shown(self.values[row])} has a negative width "
                f"or height as {self.box_format}{self._other_layouts(width, height)}"
            )
        if not self.certain and not _fits(boxes, width, height) and _fits(boxes, height, width):
            raise InputError(
                f"{self.origin}: the boxes fit this {width}x{height} image only with x and y "
                f"swapped; pass `box_format='matlab'` or yxyx, or {self.box_format} to clip them"
            )

    def _other_layouts(self, width: int, height: int) -> str:
        if self.certain:
            return ""
        centred = _fits(_convert(self.values, "cxcywh", width, height), width, height)
        cornered = _fits(_convert(self.values, "xywh", width, height), width, height)
        likely, other = ("cxcywh", "xywh") if centred and not cornered else ("xywh", "cxcywh")
        return f"; if the last two numbers are a size, pass `box_format={likely!r}` or {other}"


@dataclass(frozen=True)
class BoxFile:
    """Exactly one of: `single`, for one image or video; `by_image`; `in_order`, for each input.

    A `sparse` file cannot list an image that has no boxes. With `has_ids`, images may go by
    COCO's numbers for them. `aliases` are the names that a server stored uploads under, and
    `splits` the split that each image is in.
    """

    single: BoxRows | None = None
    by_image: dict[str, BoxRows] = field(default_factory=dict)
    in_order: list[BoxRows] | None = None
    sparse: bool = False
    has_ids: bool = False
    image_ids: dict[str, int | str] = field(default_factory=dict)
    categories: dict[int, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    splits: dict[str, str] = field(default_factory=dict)

    def entry(self, name: str) -> BoxRows:
        return self.by_image[self.aliases.get(name, name)]


def by_frame(origin: str, frames: dict[int, BoxRows]) -> BoxRows:
    """Several frames' boxes as one entry. A still image can take it only if there is one frame."""
    if len(frames) == 1:
        return replace(*frames.values(), frames=frames)
    problem = f"it has boxes for {len(frames)} frames, and this is a still image"
    return BoxRows(origin, problem=problem, frames=frames)


def by_name(entries: Iterable[tuple[str, BoxRows]]) -> dict[str, BoxRows]:
    """Each image's entry. A video may have one for each frame; otherwise two are a mistake."""
    groups: dict[str, list[BoxRows]] = {}
    for name, rows in entries:
        groups.setdefault(name, []).append(rows)
    return {name: _joined(name, group) for name, group in groups.items()}


def _joined(name: str, group: list[BoxRows]) -> BoxRows:
    if len(group) == 1:
        return group[0]
    if failure := next((rows for rows in group if rows.failed and not rows.frames), None):
        return failure
    frames = [frame for rows in group for frame in (rows.frames or {}).items()]
    if all(rows.frames for rows in group) and len(dict(frames)) == len(frames):
        return by_frame(group[0].origin, dict(frames))
    return BoxRows(group[0].origin, problem=f"{name or 'a frame'} is listed twice")


def row_name(row: int, lines: list[int] | None) -> str:
    return f"row {row}" + (f" (line {lines[row]})" if lines else "")


def are_shares(values: Floats) -> bool:
    """Whether all lie in 0-1, give or take a box that sticks out."""
    return bool(values.size and values.max() <= 1.05 and values.min() >= -0.05)


def _fault(name: str, value: Any) -> str | None:
    if isinstance(value, float):
        return None if math.isfinite(value) else f"not finite: {value}"
    is_usable = isinstance(value, int) or (isinstance(value, str) and name != "score")
    return None if is_usable else f"not usable: {value!r:.40}"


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
