"""Results as the JSON records of docs/output.md."""

import json
import math
from typing import Any

import numpy as np
import orjson

from roicli.results.scored import TOP, Scored
from roicli.results.types import Array, Proposals, Result

Record = dict[str, Any]
_SKIPPED = "no area inside the image"


def detection_record(result: Result, raw: bool = False) -> Record:
    """The record that `roicli detect` writes, or for a scored result that of `roicli score`."""
    if isinstance(result, Scored):
        return score_record(result)
    proposals, found = result.proposals, result.detections
    columns = {
        "label": found.labels.tolist(),
        "score": _rounded(found.scores, 6).tolist(),
        "box": _rounded(found.boxes, 2).tolist(),
        "index": found.indices.tolist(),
        "proposal": _rounded(proposals.boxes[found.indices], 4).tolist(),
        "delta": _rounded(found.deltas, 6).tolist(),
    }
    sources = _sources(proposals)
    record = _record(result, _with_sources(_rows(columns), sources))
    if raw:
        record |= {
            "classes": list(result.classes),
            "regions": _with_sources(_regions(result), sources),
        }
    return record


def score_record(scored: Scored, top: int = TOP) -> Record:
    proposals, found = scored.proposals, scored.detections
    columns = {
        "index": found.indices.tolist(),
        "box": _rounded(found.boxes, 6).tolist(),
        "label": found.labels.tolist(),
        "score": _rounded(found.scores, 6).tolist(),
        "top": [{name: round(s, 6) for name, s in own.items()} for own in scored.top(top)],
    }
    rows = _with_sources(_rows(columns), _carried(proposals))
    own_scores = _rounded(scored.source_label_scores, 6).tolist()
    for row, label, score in zip(rows, scored.source_labels, own_scores, strict=True):
        if label is not None:
            row["source_label_score"] = None if math.isnan(score) else score
        if proposals.skipped[row["index"]]:
            row |= {"label": None, "score": None, "skipped": _SKIPPED}
    return _record(scored, rows)


def proposal_record(proposals: Proposals, width: int, height: int) -> Record:
    assert proposals.scores is not None
    return {
        "width": width,
        "height": height,
        "boxes": proposals.boxes,
        "scores": _rounded(proposals.scores, 6),
    }


def to_line(record: Record) -> bytes:
    """One line of strict JSON. Control characters are escaped, so it is safe on a terminal."""
    try:
        line = orjson.dumps(record, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
        if line.isascii() or line[:-1].decode().isprintable():
            return line
    except TypeError:  # a file name that is not UTF-8, or an id wider than 64 bits
        pass
    return json.dumps(record, separators=(",", ":"), default=np.ndarray.tolist).encode() + b"\n"


def _record(result: Result, detections: list[Record]) -> Record:
    return {
        "width": result.width,
        "height": result.height,
        "proposals": result.proposals.origin,
        "detections": detections,
    }


def _regions(result: Result) -> list[Record]:
    regions, proposals = result.regions, result.proposals
    rows = _rows(
        {
            "index": range(len(proposals.boxes)),
            "proposal": _rounded(proposals.boxes, 4),
            "logits": _rounded(regions.logits, 5),
            "scores": _rounded(regions.scores, 6),
            "label": [result.classes[best] for best in regions.logits.argmax(1).tolist()],
            "deltas": _rounded(regions.deltas, 6),
            "boxes": _rounded(regions.boxes, 2),
        }
        | ({} if regions.fit is None else {"fit": _rounded(regions.fit, 4).tolist()})
    )
    for index in np.flatnonzero(proposals.skipped).tolist():
        rows[index] = {"index": index, "proposal": rows[index]["proposal"], "skipped": _SKIPPED}
    return rows


def _carried(proposals: Proposals) -> dict[int, Record]:
    return {
        index: {name: extra[name] for name in ("id", "label", "score") if name in extra}
        for index, extra in enumerate(proposals.extras or ())
    }


def _sources(proposals: Proposals) -> dict[int, Record]:
    sources = _carried(proposals)
    for index in np.flatnonzero((proposals.given != proposals.boxes).any(1)).tolist():
        sources.setdefault(index, {})["box"] = _rounded(proposals.given[index], 4).tolist()
    return sources


def _with_sources(rows: list[Record], sources: dict[int, Record]) -> list[Record]:
    for row in rows if sources else ():
        if source := sources.get(row["index"]):
            row["source"] = source
    return rows


def _rows(columns: dict[str, Any]) -> list[Record]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _rounded(values: Array, decimals: int) -> Array:
    return np.ascontiguousarray(values, np.float64).round(decimals)
