"""`roicli.export`."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from roicli.building import build_model
from roicli.detector import Detector
from roicli.errors import UsageError
from roicli.exporting.graphs import PRODUCER, Graph, SecondStage, WholeDetector
from roicli.exporting.layers import make_exportable
from roicli.extras import check_installed, require
from roicli.files import Place, Protected, check_output_file, locked, replacing
from roicli.model.storage import load_weights, weights_file
from roicli.reporting import note
from roicli.running.model import warn_if_untrained_mode
from roicli.speed.threads import within_allowed_cores
from roicli.writing.ownership import NotOursError


@within_allowed_cores()
def export(
    output: Place,
    *,
    whole: bool = False,
    weights: Place | None = None,
    backbone: Place | None = None,
    pool: str | None = None,
    size: int | None = None,
    threshold: float | None = None,
    nms: float | None = None,
    max_detections: int | None = None,
    max_proposals: int | None = None,
    classes: Sequence[str] | None = None,
    refine: bool | None = None,
) -> Path:
    """Writes the second stage, or the `whole` detector, as ONNX (docs/deploying.md).

    Keywords are the options of `roicli export`.
    """
    options: dict[str, Any] = {
        "size": size, "threshold": threshold, "nms": nms, "max_detections": max_detections,
        "max_proposals": max_proposals, "classes": classes, "refine": refine,
    }  # fmt: skip
    options = {name: value for name, value in options.items() if value is not None}
    if options and not whole:
        raise UsageError(
            f"`{next(iter(options))}=` needs `whole=True`: the second stage alone takes a scaled "
            "image and scores every box"
        )
    check_installed("onnxscript", "onnx")
    output = Path(output)
    check_output_file(output)
    Protected([weights_file(weights), backbone]).check(output)
    with locked(output):
        _check_replaceable(output)
        stored = load_weights(weights, backbone)
        # The detector to imitate checks the options, and fills in the weights' own.
        detector = Detector(stored, device="cpu", precision="fp32", pool=pool, **options)
        model = build_model(stored, pool=pool)
        if whole and model.rpn is None:
            raise UsageError("these weights have no RPN, so export them without `whole=True`")
        make_exportable(model, stored.spec)
        warn_if_untrained_mode(stored.spec, detector.pool)
        graph = WholeDetector(model, detector) if whole else SecondStage(model, detector)
        with replacing(output) as temporary:
            _trace_apart(graph, _metadata(detector, whole), temporary)
    note(f"wrote {output}")
    return output


def _check_replaceable(output: Path) -> None:
    """Refuses a file that is not an export of roicli's."""
    if not output.is_file() or not (size := output.stat().st_size):
        return
    onnx = require("onnx", "onnx")
    if size <= onnx.checker.MAXIMUM_PROTOBUF:
        with suppress(DecodeError):
            if onnx.load_model_from_string(output.read_bytes()).producer_name == PRODUCER:
                return
    raise NotOursError.of(output)


def _trace_apart(graph: Graph, metadata: dict[str, str], path: Path) -> None:
    """Traces in a process of its own.

    torch's exporter prints, and leaves environment variables and cuDNN's flags changed.
    """
    ran = subprocess.run(
        [sys.executable, "-P", "-m", "roicli.exporting.tracing", path],
        input=pickle.dumps((graph, metadata)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if ran.returncode:
        said = ran.stderr.decode(errors="replace")
        raise RuntimeError(f"torch's exporter ended with code {ran.returncode}:\n{said}")


def _metadata(detector: Detector, whole: bool) -> dict[str, str]:
    notes: dict[str, Any] = {
        "classes": detector.classes,
        "preprocessing": asdict(detector.preprocessing),
        "pool": detector.pool,
    }
    if whole:
        notes["selection"] = asdict(detector.selection) | {"max_proposals": detector.max_proposals}
    return {name: json.dumps(value) for name, value in notes.items()}
