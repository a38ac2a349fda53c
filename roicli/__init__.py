"""Score boxes with VGG16 Faster R-CNN. Names load on first use, so `--help` skips torch."""

import importlib
from typing import TYPE_CHECKING, Any

from roicli.errors import InputError, RoicliError, UsageError

if TYPE_CHECKING:
    from roicli.detector import Detector
    from roicli.evaluating.evaluate import evaluate
    from roicli.ops.pooling import pool
    from roicli.results.records import detection_record

__all__ = [
    "Detector",
    "InputError",
    "RoicliError",
    "UsageError",
    "detection_record",
    "evaluate",
    "pool",
]
_HOMES = {
    "Detector": "detector",
    "evaluate": "evaluating.evaluate",
    "pool": "ops.pooling",
    "detection_record": "results.records",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'roicli' has no attribute {name!r}")
    return getattr(importlib.import_module(f"roicli.{_HOMES[name]}"), name)
