"""What a detector returns. Arrays are NumPy; R counts regions, K classes and D detections."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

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
    boxes: Array


@dataclass(frozen=True)
class Detections:
    """Best first. Index it as an array: `found[found.labels == "dog"]`."""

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
            self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)}
        )


@dataclass(frozen=True)
class Result:
    width: int
    height: int
    classes: tuple[str, ...]
    proposals: Proposals
    regions: Regions
    detections: Detections


@dataclass(frozen=True)
class Features:
    """Row i belongs to proposal i; a skipped proposal's features are zero."""

    boxes: Array
    features: Array
    skipped: Array
