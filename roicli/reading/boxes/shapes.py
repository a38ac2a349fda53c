"""The upright box around a shape that a labelling tool drew, as x1, y1, x2, y2.

Angles are in degrees, clockwise as the image is seen.
"""

import math
from collections.abc import Iterable, Sequence

Box = list[float]

# What taking a document apart raises when it is not as its format says.
GARBLED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


class ShapeError(ValueError):
    """A shape that gives no box. The message goes on from "row 3"."""


def explain(error: Exception) -> str:
    """One of `GARBLED`, in words that go on from "row 3"."""
    if isinstance(error, ShapeError):
        return str(error)
    return f"lacks {error}" if isinstance(error, KeyError) else f"is garbled: {error!s:.80}"


def around(points: Iterable[Sequence[float | str]]) -> Box:
    pairs = [(float(x), float(y)) for x, y in points]
    if not pairs or not all(math.isfinite(x + y) for x, y in pairs):
        raise ShapeError("has no points, or one that is not finite")
    xs, ys = zip(*pairs, strict=True)
    return [min(xs), min(ys), max(xs), max(ys)]


def without_area(points: Iterable[Sequence[float | str]]) -> Box:
    """For points and lines: they keep their row, and are skipped as any box without area is."""
    return around(points)[:2] * 2


def turned(box: Box, degrees: float, pivot: Sequence[float] | None = None) -> Box:
    """A rectangle turned about `pivot`, or about its centre."""
    if not degrees:
        return box
    left, top, right, bottom = box
    x, y = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return around(
        (x + across * cos - down * sin, y + across * sin + down * cos)
        for across in (left - x, right - x)
        for down in (top - y, bottom - y)
    )


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across = math.hypot(radius_x * cos, radius_y * sin)
    down = math.hypot(radius_x * sin, radius_y * cos)
    return [x - across, y - down, x + across, y + down]
