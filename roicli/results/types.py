"""What a detector returns. Arrays are NumPy; R counts regions, K classes and D detections."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from roicli.errors import UsageError
from roicli.reading.images import ImageSource, read_image

Array = NDArray[Any]


@dataclass(frozen=True)
class Proposals:
    """(R,4) `boxes`, clipped, from `origin`: "rpn" or a file. `given` are those before clipping."""

    origin: str
    boxes: Array
    given: Array
    scores: Array | None = None
    extras: list[dict[str, Any]] | None = None

    @cached_property
    def skipped(self) -> Array:
        """True for a box with no area inside the image."""
        return np.asarray(~(self.boxes[:, 2:] > self.boxes[:, :2]).all(1))


@dataclass(frozen=True)
class Regions:
    """Every proposal before threshold and NMS: (R,K) and (R,K,4). Skipped rows are zero."""

    logits: Array
    scores: Array
    deltas: Array
    _decode: Callable[[], Array] = field(repr=False)
    fit: Array | None = None  # (R,), from a head that predicts each box's IoU with its object

    @cached_property
    def boxes(self) -> Array:
        """Decoded when first asked for: with many classes they are most of a result's memory."""
        return self._decode()


@dataclass(frozen=True)
class Detections:
    """What was found, best first. Index it as an array: `found[found.labels == "dog"]`."""

    labels: Array
    class_ids: Array
    scores: Array
    boxes: Array
    indices: Array
    deltas: Array

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, selection: Any) -> Self:
        rows = np.atleast_1d(np.arange(len(self))[selection])
        return replace(
            self, **{column.name: getattr(self, column.name)[rows] for column in fields(self)}
        )

    def to_dict(self) -> dict[str, list[Any]]:
        """Columns for `pandas.DataFrame`, named as in `--format csv`."""
        corners = dict(zip(("x1", "y1", "x2", "y2"), self.boxes.T, strict=True))
        columns = {"label": self.labels, "score": self.scores, **corners, "index": self.indices}
        return {name: column.tolist() for name, column in columns.items()}


@dataclass(frozen=True)
class Result:
    """One image's answer. A notebook shows it as the picture that `plot` draws."""

    width: int
    height: int
    classes: tuple[str, ...]
    proposals: Proposals
    regions: Regions
    detections: Detections
    image: ImageSource | None = field(default=None, repr=False)

    def plot(self) -> Image.Image:
        """The image with its detections drawn on it. An image given by its path is read again."""
        if self.image is None:
            raise UsageError("this result does not know its image")
        return self.drawn_on(read_image(self.image).pixels)

    def drawn_on(self, photo: Image.Image) -> Image.Image:
        from roicli.results.drawing import draw_detections

        return draw_detections(photo, self.detections)

    def _repr_jpeg_(self) -> bytes:
        from roicli.results.drawing import encode_picture

        return encode_picture(self.plot(), ".jpg")


@dataclass(frozen=True)
class Features:
    """Row i belongs to proposal i; a skipped proposal's features are zero."""

    boxes: Array
    features: Array
    skipped: Array
