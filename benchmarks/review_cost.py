"""The CPU time of `roicli review` beside that of `features`, and how it grows with the dataset.

python -m benchmarks.review_cost DATA [--split NAME]
"""

import argparse
import copy
import resource
import time
from dataclasses import replace
from pathlib import Path

import torch

from roicli.choices import DINOV2, REVIEW_THRESHOLD
from roicli.detector import Detector
from roicli.reading.datasets.load import load_dataset
from roicli.reading.examples import Dataset
from roicli.reviewing.evidence import Evidence, gather_evidence, look_at
from roicli.reviewing.judging import judge
from roicli.running.model import LoadedModel
from roicli.speed.memory import tune_process_memory


def print_steps(detector: Detector, dataset: Dataset, count: int = 20) -> None:
    """Both commands run the backbone, and then each does its own work on the map."""
    seconds = dict.fromkeys(("backbone", "features", "review"), 0.0)
    detector.features(dataset.photos[0])  # the first call prepares kernels
    for example in (chosen := dataset.examples[:count]):
        marks = [time.process_time()]
        scene = detector.encode(example.path)
        marks.append(time.process_time())
        scene.features()
        marks.append(time.process_time())
        look_at(scene, torch.tensor(example.boxes).float())
        marks.append(time.process_time())
        for step, start, end in zip(seconds, marks, marks[1:], strict=False):
            seconds[step] += (end - start) / len(chosen)
    print("ms an image:", ", ".join(f"{step} {own * 1000:.0f}" for step, own in seconds.items()))


def print_growth(dataset: Dataset, evidence: list[Evidence | None]) -> None:
    for copies in (1, 10):
        larger = replace(dataset, examples=dataset.examples * copies)
        seen = [own for _ in range(copies) for own in copy.deepcopy(evidence)]
        started = time.process_time()
        judge(larger, seen, REVIEW_THRESHOLD)
        seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF)
        print(f"judging {len(seen):,} images: {seconds:.1f} s, {peak.ru_maxrss / 1024:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="all")
    options = parser.parse_args()
    tune_process_memory()
    dataset, model = load_dataset(options.data, options.split, ()), LoadedModel(DINOV2, None)
    print_steps(model.detector, dataset)
    print_growth(dataset, gather_evidence(dataset, model, cache=False, jobs=None))


if __name__ == "__main__":
    main()
