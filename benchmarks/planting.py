"""Known mistakes, planted in a copy of a dataset's labels."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from roicli.ops.boxes import iou
from roicli.reading.examples import Dataset

Json = dict[str, Any]

# Of the dataset's boxes. No box gets two mistakes.
SHARES = {
    "wrong-label": 0.06, "missing": 0.05, "loose": 0.05, "not-an-object": 0.03, "duplicate": 0.03,
}  # fmt: skip
# A label is swapped within its group. A class that is in none, such as person, keeps its labels.
LOOK_ALIKES = [
    "cat dog", "cow horse sheep", "bicycle motorbike motorcycle", "bus car truck train",
    "chair sofa couch bench", "aeroplane airplane bird kite", "elephant bear zebra giraffe",
    "bottle cup wine_glass vase bowl", "fork knife spoon", "apple orange banana",
    "broccoli carrot", "sandwich hot_dog pizza donut cake", "backpack handbag suitcase",
    "skis snowboard skateboard surfboard", "baseball_bat tennis_racket", "frisbee sports_ball",
    "tv laptop", "mouse remote cell_phone keyboard", "microwave oven toaster refrigerator",
    "toilet sink", "bed dining_table", "traffic_light stop_sign parking_meter fire_hydrant",
    "RBC WBC Platelets",
]  # fmt: skip


def plant(dataset: Dataset, kinds: list[str], seed: int, output: Path) -> dict[str, list[Json]]:
    """Writes the spoilt labels as a COCO file, and returns each kind's annotations as they were."""
    rng, document = np.random.default_rng(seed), _as_coco(dataset)
    annotations, others = document["annotations"], _look_alikes(dataset.classes)
    total, true_boxes = len(annotations), defaultdict(list)
    for entry in annotations:
        true_boxes[entry["image_id"]].append(corners(entry))
    free = [annotations[row] for row in rng.permutation(total) if not annotations[row]["difficult"]]
    planted: dict[str, list[Json]] = {kind: [] for kind in kinds}
    for kind in kinds:
        for entry in list(free):
            if len(planted[kind]) == round(SHARES[kind] * total):
                break
            image, before = document["images"][entry["image_id"]], dict(entry)
            size = np.array([image["width"], image["height"]])
            if kind == "wrong-label":
                if not others[entry["category_id"]]:
                    continue
                entry["category_id"] = int(rng.choice(others[entry["category_id"]]))
            elif kind == "missing":
                entry["removed"] = True
            elif kind == "loose":
                entry["bbox"] = _shaken(corners(entry), size, 0.45, 0.65, rng)
            else:
                box = (
                    _shaken(corners(entry), size, 0.8, 1, rng)
                    if kind == "duplicate"
                    else _elsewhere(corners(entry), size, true_boxes[entry["image_id"]], rng)
                )
                if box is None:
                    continue
                annotations.append(entry | {"id": len(annotations), "bbox": box})
                before = annotations[-1] | ({"twin": entry["id"]} if kind == "duplicate" else {})
            planted[kind].append(before | {"image": image["file_name"]})
            free.remove(entry)
    document["annotations"] = [entry for entry in annotations if "removed" not in entry]
    output.write_text(json.dumps(document))
    return planted


def corners(annotation: Json) -> list[float]:
    x, y, width, height = annotation["bbox"]
    return [x, y, x + width, y + height]


def overlap(one: Any, other: Any) -> float:
    return float(iou(*(torch.tensor(np.array([box], float)) for box in (one, other))))


def _as_coco(dataset: Dataset) -> Json:
    images, annotations = [], []
    for number, own in enumerate(dataset.examples):
        name = str(own.path.absolute())
        images.append({"id": number, "file_name": name, "width": own.width, "height": own.height})
        for box, label, difficult, crowd in zip(
            own.boxes, own.labels, own.difficult, own.crowd, strict=True
        ):
            annotations.append(
                {"id": len(annotations), "image_id": number, "category_id": int(label)}
                | {"bbox": _with_size(box), "difficult": int(difficult), "iscrowd": int(crowd)}
            )
    categories = [{"id": n, "name": name} for n, name in enumerate(dataset.classes, start=1)]
    return {"images": images, "categories": categories, "annotations": annotations}


def _look_alikes(classes: tuple[str, ...]) -> dict[int, list[int]]:
    numbers = {name.replace(" ", "_"): number for number, name in enumerate(classes, start=1)}
    groups = [[numbers[name] for name in line.split() if name in numbers] for line in LOOK_ALIKES]
    others = {one: [other for other in group if other != one] for group in groups for one in group}
    return defaultdict(list, others)


def _shaken(box: Any, size: Any, least: float, most: float, rng: np.random.Generator) -> Any:
    """The box with each side moved at random, to an IoU between `least` and `most`."""
    sides = np.tile(np.subtract(box[2:], box[:2]), 2)
    while True:
        moved = (box + rng.normal(0, (1 - least) / 2.5, 4) * sides).clip(0, np.tile(size, 2))
        if (moved[2:] > moved[:2]).all() and least <= overlap(moved, box) <= most:
            return _with_size(moved)


def _elsewhere(box: Any, size: Any, taken: list[Any], rng: np.random.Generator) -> Any:
    """A box of the same size, less than a fifth of which lies on any object. None if none fits."""
    sides, objects = np.subtract(box[2:], box[:2]), np.array(taken)
    for _ in range(50):
        start = rng.random(2) * (size - sides)
        shared = np.minimum(objects[:, 2:], start + sides) - np.maximum(objects[:, :2], start)
        if shared.clip(0).prod(1).max() < sides.prod() / 5:
            return _with_size(np.concatenate([start, start + sides]))
    return None


def _with_size(box: Any) -> list[float]:
    return [round(float(x), 2) for x in (box[0], box[1], box[2] - box[0], box[3] - box[1])]
