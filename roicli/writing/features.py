"""One image's feature vectors, as an .npz file or as text for a record."""

import base64
import io
from typing import Any

import numpy as np

from roicli.results.types import Array, Proposals


def npz(arrays: dict[str, Array], _file_name: str) -> bytes:
    stream = io.BytesIO()
    np.savez(stream, **arrays)  # type: ignore[arg-type]
    return stream.getvalue()


def base64_floats(values: Array) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def source_columns(proposals: Proposals) -> dict[str, Array]:
    """The ids and labels that the user's boxes came with, a row for each box."""
    extras = proposals.extras or [{}] * len(proposals.boxes)
    return {
        f"source_{field}s": _column([extra.get(field) for extra in extras])
        for field in ("id", "label")
    }


def _column(values: list[Any]) -> Array:
    """Whole numbers if all are, else text: an array of mixed types would need pickle."""
    if all(isinstance(value, int) and abs(value) < 2**63 for value in values):
        return np.array(values, np.int64)
    return np.array(["" if value is None else str(value) for value in values], np.str_)
