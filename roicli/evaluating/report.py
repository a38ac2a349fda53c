"""The figures of an evaluation, as a dict and as a table."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from roicli.errors import UsageError
from roicli.evaluating.coco import coco_aps
from roicli.evaluating.metrics import Curve, Predictions, best_overlaps, class_curves
from roicli.reading.examples import Dataset
from roicli.results.types import Array
from roicli.writing.tables import table

Report = dict[str, Any]
_WORKING_THRESHOLD = 0.5  # `detect`'s default


class Evaluation:
    """Predictions matched to a dataset's objects. Means are over the classes that have any."""

    def __init__(self, dataset: Dataset, predictions: Sequence[Predictions]) -> None:
        self._dataset, self._predictions = dataset, predictions
        self._all_curves = class_curves(dataset.examples, predictions, len(dataset.classes))
        named = zip(dataset.classes, self._all_curves, strict=True)
        self.curves: dict[str, Curve] = {name: curve for name, curve in named if curve.objects}
        if not self.curves:
            raise UsageError("this split has no labelled objects to score against")

    @property
    def map50(self) -> float:
        return _mean(curve.all_point_ap for curve in self.curves.values())

    def report(self, unknown: Sequence[str] | None = None) -> Report:
        """`unknown` are the classes that the model lacks, where there is a model."""
        aps = {
            "map": coco_aps(self._dataset, self._predictions),
            "map50": {name: curve.all_point_ap for name, curve in self.curves.items()},
            "map50_voc07": {name: curve.voc07_ap for name, curve in self.curves.items()},
        }
        objects = {name: curve.objects for name, curve in self.curves.items()}
        hits = np.concatenate([c.hits[c.scores >= _WORKING_THRESHOLD] for c in self._all_curves])
        report: Report = {
            "images": len(self._predictions),
            **{metric: _mean(per_class.values()) for metric, per_class in aps.items()},
            "per_class": aps["map50"],
            "per_class_voc07": aps["map50_voc07"],
            "objects": objects,
            "precision": float(hits.sum() / max(len(hits), 1)),
            "recall": float(hits.sum() / sum(objects.values())),
        }
        if unknown is not None:
            report["unknown_classes"] = [name for name in unknown if name in objects]
            known = sorted(objects.keys() - unknown)
            for metric, per_class in aps.items():
                report[f"{metric}_known"] = _mean(per_class[name] for name in known)
        return report


def _mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values) or [0]))


def proposal_recall(dataset: Dataset, proposals: Sequence[Array]) -> dict[str, float]:
    best = np.concatenate(
        [best_overlaps(*pair) for pair in zip(dataset.examples, proposals, strict=True)]
    )
    return {str(level): float((best >= level).mean()) for level in (0.5, 0.7)}


def as_table(report: Report) -> str:
    def percent(*values: float) -> list[str]:
        return [f"{100 * value:.1f}" for value in values]

    unknown = report.get("unknown_classes", [])
    rows: list[tuple[object, ...]] = [
        (
            f"{name} (not in the weights)" if name in unknown else name,
            count,
            *percent(report["per_class"][name], report["per_class_voc07"][name]),
        )
        for name, count in report["objects"].items()
    ]
    rows.append(("mean", "", *percent(report["map50"], report["map50_voc07"])))
    coco = f"COCO AP (IoU 0.5 to 0.95): {report['map'] * 100:.1f}"
    if unknown:
        known = percent(report["map50_known"], report["map50_voc07_known"])
        rows.append(("mean of known classes", "", *known))
        coco += f", or {report['map_known'] * 100:.1f} over the known classes"
    precision, recall = percent(report["precision"], report["recall"])
    lines = [
        table(rows, ("class", "objects", "AP@0.5", "VOC07 AP")),
        coco,
        f"At score {_WORKING_THRESHOLD}: precision {precision}, recall {recall}",
        *(
            f"Proposal recall at IoU {level}: {100 * value:.1f}"
            for level, value in report.get("proposal_recall", {}).items()
        ),
    ]
    return "\n".join(lines) + "\n"
