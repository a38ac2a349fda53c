"""python -m benchmarks.regions COCO [WEIGHTS]: proposals and features on things of any class."""

import sys
from pathlib import Path

import numpy as np

from roicli import Detector
from roicli.evaluating.metrics import overlaps
from roicli.reading.datasets.load import load_dataset
from roicli.reading.examples import Example
from roicli.results.class_names import class_numbers

LEAST_AREA = 32**2


def main() -> None:
    dataset, detector = load_dataset(Path(sys.argv[1]), None, ("val",)), Detector(*sys.argv[2:])

    def measured(example: Example) -> tuple[np.ndarray, ...]:
        sides = example.boxes[:, 2:] - example.boxes[:, :2]
        large = ~example.crowd & (sides.prod(1) > LEAST_AREA)
        boxes, scene = example.boxes[large], detector.encode(example.path)
        covered = overlaps(boxes, scene.propose().boxes).max(1, initial=0) >= 0.5
        return example.labels[large], covered, scene.features(boxes, "xyxy").features

    parts = list(detector.map(measured, dataset.examples))
    labels, covered, vectors = (np.concatenate(column) for column in zip(*parts, strict=True))
    photos = np.repeat(np.arange(len(parts)), [len(part[0]) for part in parts])
    known = np.array(class_numbers(dataset.classes, detector.classes))[labels - 1] > 0
    print(f"{len(labels)} objects over 32 px, {(~known).sum()} of classes that the weights lack")
    print(f"covered: known {covered[known].mean():.1%}, others {covered[~known].mean():.1%}")

    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    likeness = np.where(photos[:, None] == photos, -np.inf, vectors @ vectors.T)
    right = labels[likeness.argmax(1)] == labels
    by_class = {label: right[labels == label].mean() for label in np.unique(labels)}
    findable = [share for label, share in by_class.items() if len(set(photos[labels == label])) > 1]
    print(
        f"nearest neighbour right: {right.mean():.1%} of boxes, "
        f"{np.mean(list(by_class.values())):.1%} over all {len(by_class)} classes, "
        f"{np.mean(findable):.1%} over the {len(findable)} that are in two photos or more"
    )


main()
