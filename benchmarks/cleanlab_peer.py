"""cleanlab's findings on a COCO file, from out-of-fold predictions of the default `train`."""

import json
from pathlib import Path
from typing import Any

import numpy as np

import roicli
from benchmarks.planting import Json, corners


def out_of_fold(labels: Path, folds: int, epochs: int | None) -> list[Json]:
    """Each image's detections, by a detector that was trained on the other folds."""
    document = json.loads(labels.read_text())
    names = [image["file_name"] for image in document["images"]]
    found: dict[str, Json] = {}
    for fold in range(folds):
        held_out, split = names[fold::folds], labels.with_name(f"fold-{fold}.txt")
        split.write_text("\n".join(sorted(set(names) - set(held_out))))
        weights = roicli.train(
            labels, split.with_suffix(".safetensors"), split=split, epochs=epochs
        )
        results = roicli.Detector(weights, threshold=0.05).detect_many(held_out)
        for name, result in zip(held_out, results, strict=True):
            found[name] = result.detections.to_dict()
    return [found[name] for name in names]


def cleanlab_findings(labels: Path, detections: list[Json], sure: float) -> list[Json]:
    """Its three kinds of issue, in the form of `roicli review`. It heeds scores above `sure`."""
    from cleanlab.object_detection import rank

    document = json.loads(labels.read_text())
    classes = [category["name"] for category in document["categories"]]
    owned: list[list[Json]] = [[] for _ in document["images"]]
    for entry in document["annotations"]:
        owned[entry["image_id"]].append(entry)
    given = [
        {
            "bboxes": np.array([corners(entry) for entry in own]).reshape(-1, 4),
            "labels": np.array([entry["category_id"] - 1 for entry in own], int),
        }
        for own in owned
    ]
    predicted = [_by_class(own, classes) for own in detections]
    inputs = {"labels": given, "predictions": predicted}
    findings = []
    for kind, scores in (
        ("wrong-label", rank.compute_swap_box_scores(**inputs, high_probability_threshold=sure)),
        (
            "loose",
            rank.compute_badloc_box_scores(**inputs, low_probability_threshold=min(sure, 0.5)),
        ),
        ("missing", rank.compute_overlooked_box_scores(**inputs, high_probability_threshold=sure)),
    ):
        for image, own, boxes, qualities in zip(
            document["images"], owned, predicted, scores, strict=True
        ):
            subjects = (
                [{"suggested_box": row[:4].tolist()} for row in np.concatenate(boxes)]
                if kind == "missing"
                else [{"id": entry["id"]} for entry in own]
            )
            findings += [
                {"image": image["file_name"], "kind": kind, "confidence": 1 - quality} | subject
                for subject, quality in zip(subjects, qualities.tolist(), strict=True)
                if quality < 1
            ]
    return sorted(findings, key=lambda finding: -finding["confidence"])


def _by_class(columns: Json, classes: list[str]) -> Any:
    rows = np.column_stack([columns[name] for name in ("x1", "y1", "x2", "y2", "score")])
    split = np.empty(len(classes), object)
    split[:] = [rows[[label == name for label in columns["label"]]] for name in classes]
    return split
