"""python -m benchmarks.naming DATA FIGURE...: how accurate is `--prompt` on a labelled dataset?

The names are the dataset's classes. Nothing is drawn at random. Each figure is given for the even
photos, the odd ones (in the order of their files' names) and all.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from roicli import Detector
from roicli.choices import BACKGROUND, EVALUATION_THRESHOLD, VOC_CLASSES
from roicli.evaluating.evaluate import mean_ap50
from roicli.prompting.prompt import Prompt
from roicli.reading.datasets.load import VALIDATION_SPLITS, load_dataset
from roicli.reading.examples import Dataset, Example
from roicli.results.class_names import class_numbers
from roicli.speed.hardware import FLOAT_TYPES, fastest_training_float

LEAST_AREA = 32 * 32
Line = Callable[[slice], str]


def boxes(dataset: Dataset, refine: bool = False) -> Line:
    detector = Detector(prompt=dataset.classes, refine=refine)
    return _named(dataset, lambda *given: detector.score(*given, "xyxy").detections.class_ids)


def crops(dataset: Dataset) -> Line:
    """What `benchmarks.prompting` times: SigLIP on each crop, against the bare names."""
    from benchmarks.prompting import by_crops, published_model

    cpu = torch.device("cpu")
    names = Prompt.of(dataset.classes, None, cpu).words.vectors[: len(dataset.classes)]
    model = published_model(FLOAT_TYPES[fastest_training_float(cpu)])
    return _named(dataset, lambda *given: np.add(by_crops(model, names, *given), 1))


def _named(dataset: Dataset, name: Callable[[Path, np.ndarray], np.ndarray]) -> Line:
    """True boxes over 32x32 pixels that get their own name."""

    def true_and_given(example: Example) -> np.ndarray:
        large = (example.boxes[:, 2:] - example.boxes[:, :2]).prod(1) > LEAST_AREA
        if not (wanted := large & ~example.difficult).any():
            return np.zeros((2, 0), int)
        inside = example.boxes[wanted].clip(0, (example.width, example.height) * 2)
        return np.stack([example.labels[wanted], name(example.path, inside)])

    pairs = list(map(true_and_given, dataset.examples))

    def line(part: slice) -> str:
        true, given = np.hstack(pairs[part])
        of_classes = np.mean([(given[true == label] == label).mean() for label in set(true)])
        return f"{(true == given).mean():.1%} of {len(true)} boxes, {of_classes:.1%} over classes"

    return line


def detection(dataset: Dataset, by_name: bool = True) -> Line:
    """AP50 over the classes that VOC has and those that it lacks."""
    prompt = dataset.classes if by_name else None
    detector = Detector("dinov2", prompt=prompt, threshold=EVALUATION_THRESHOLD)
    results = list(detector.detect_many(example.path for example in dataset.examples))
    in_voc = np.array(class_numbers((None, *dataset.classes), (BACKGROUND, *VOC_CLASSES))) > 0

    def figures(part: slice) -> Iterator[str]:
        for title, wanted in {"VOC's classes": in_voc, "the others": ~in_voc}.items():
            examples = [_only(example, wanted) for example in dataset.examples[part]]
            if any(len(example.labels) for example in examples):
                ap50 = mean_ap50(replace(dataset, examples=examples), results[part])
                yield f"{100 * ap50:.1f} AP50 on {title}"

    return lambda part: ", ".join(figures(part))


def _only(example: Example, wanted: np.ndarray) -> Example:
    kept = wanted[example.labels]
    columns = {
        name: own[kept] for name, own in vars(example).items() if isinstance(own, np.ndarray)
    }
    return replace(example, **columns)


def alone(dataset: Dataset, name: str) -> Line:
    """Photos in which `detect --prompt NAME` finds something, among those with and without one."""
    label = dataset.classes.index(name) + 1
    results = Detector(prompt=[name]).detect_many(example.path for example in dataset.examples)
    found = np.array([len(result.detections) > 0 for result in results])
    has = np.array([label in example.labels for example in dataset.examples])

    def line(part: slice) -> str:
        hits, alarms = found[part][has[part]], found[part][~has[part]]
        return f"in {hits.sum()} of {len(hits)} with one, {alarms.sum()} of {len(alarms)} without"

    return line


FIGURES: dict[str, Callable[[Dataset], Line]] = {
    "boxes": boxes,
    "refined": lambda dataset: boxes(dataset, refine=True),
    "crops": crops,
    "detection": detection,
    "trained": lambda dataset: detection(dataset, by_name=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("figures", nargs="+", help=f"{', '.join(FIGURES)}, or one class's name")
    parser.add_argument("--split")
    given = parser.parse_args()
    dataset = load_dataset(given.data, given.split, VALIDATION_SPLITS)
    dataset = replace(dataset, examples=sorted(dataset.examples, key=lambda example: example.path))
    parts = {"even": slice(0, None, 2), "odd": slice(1, None, 2), "all": slice(None)}
    for figure in given.figures:
        line = FIGURES[figure](dataset) if figure in FIGURES else alone(dataset, figure)
        for title, part in parts.items():
            print(f"{figure}, {title} photos: {line(part)}", flush=True)


if __name__ == "__main__":
    main()
