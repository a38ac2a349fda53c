"""python -m benchmarks.tightening DATA SPLIT [WEIGHTS]: one pass on loose and exact boxes."""

import sys
from pathlib import Path

import numpy as np

from roicli import Detector
from roicli.evaluating.metrics import overlaps
from roicli.reading.datasets.load import load_dataset
from roicli.reading.examples import Example


def loosened(truth: np.ndarray, example: Example, rng: np.random.Generator) -> np.ndarray:
    """A box in the image at IoU 0.5 to 0.7, by moving each edge at random."""
    while True:
        box = truth + rng.normal(0, 0.2, 4) * np.tile(truth[2:] - truth[:2], 2)
        box = box.clip(0, (example.width, example.height) * 2)
        if 0.5 <= overlaps(box[None], truth[None])[0, 0] <= 0.7:
            return box


def main() -> None:
    dataset, detector = load_dataset(Path(sys.argv[1]), sys.argv[2], ()), Detector(*sys.argv[3:])

    def before_and_after(numbered: tuple[int, Example]) -> np.ndarray:
        rng, example = np.random.default_rng(numbered[0]), numbered[1]
        truths = example.boxes[~example.difficult]
        given = np.array([loosened(truth, example, rng) for truth in truths]).reshape(-1, 4)
        regions = detector.detect(example.path, np.vstack([given, truths]), "xyxy").regions
        moved = regions.boxes[np.arange(2 * len(given)), regions.scores[:, 1:].argmax(1) + 1]
        kinds = (given, *np.split(moved, 2))
        return np.array([overlaps(boxes, truths).diagonal() for boxes in kinds])

    parts = detector.map(before_and_after, enumerate(dataset.examples))
    before, after, exact = np.hstack(list(parts))
    print(f"{len(before)} boxes: mean IoU {before.mean():.3f} before and {after.mean():.3f} after")
    print(
        f"{(after > before).mean():.0%} became tighter; exact ones come back at {exact.mean():.3f}"
    )


main()
