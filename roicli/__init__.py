"""Score boxes with Faster R-CNN. Names load on first use, so `--help` skips torch."""

import importlib
from typing import TYPE_CHECKING, Any

from roicli.errors import InputError, RoicliError, UsageError

if TYPE_CHECKING:
    from roicli.building import load_model
    from roicli.detector import Detector
    from roicli.evaluating.evaluate import evaluate
    from roicli.exporting.export import export
    from roicli.ops.pool import pool
    from roicli.results.records import detection_record
    from roicli.results.scored import Scored
    from roicli.results.types import Detections, Features, Proposals, Regions, Result
    from roicli.reviewing.review import review
    from roicli.scene import Scene
    from roicli.tools.convert import convert
    from roicli.training.train import train

__all__ = [
    "Detections",
    "Detector",
    "Features",
    "InputError",
    "Proposals",
    "Regions",
    "Result",
    "RoicliError",
    "Scene",
    "Scored",
    "UsageError",
    "convert",
    "detection_record",
    "evaluate",
    "export",
    "load_model",
    "pool",
    "review",
    "train",
]
_HOMES = {
    **dict.fromkeys(("Detections", "Features", "Proposals", "Regions", "Result"), "results.types"),
    "Detector": "detector",
    "Scene": "scene",
    "Scored": "results.scored",
    "convert": "tools.convert",
    "detection_record": "results.records",
    "evaluate": "evaluating.evaluate",
    "export": "exporting.export",
    "load_model": "building",
    "pool": "ops.pool",
    "review": "reviewing.review",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'roicli' has no attribute {name!r}")
    return getattr(importlib.import_module(f"roicli.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
