"""How many planted mistakes `roicli review` finds, and how that compares with cleanlab.

python -m benchmarks.reviewing DATA [--split NAME] [--seeds 1 2 3] [--kinds ...] [--cleanlab FOLDS]
"""

import argparse
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import roicli
from benchmarks import cleanlab_peer
from benchmarks.planting import SHARES, Json, corners, overlap, plant
from roicli.reading.datasets.load import load_dataset
from roicli.speed.memory import tune_process_memory
from roicli.writing.tables import table

CLEANLAB_THRESHOLDS = (0.95, 0.7, 0.5, 0.3)  # the first, its default, few of our scores reach
CONFIDENCES = (0.02, 0.1, 0.2, 0.5, 0.8, 1.0)


def is_about(finding: Json, mistake: Json) -> bool:
    if finding["image"] != mistake["image"]:
        return False
    if finding["kind"] == "missing":
        return overlap(finding["suggested_box"], corners(mistake)) >= 0.5
    return finding["id"] in (mistake["id"], mistake.get("twin"))


def is_mended(finding: Json, mistake: Json, classes: tuple[str, ...]) -> bool:
    """Whether the suggestion is the true class, or brings a loose box back to IoU 0.75."""
    if finding["kind"] == "loose":
        return overlap(finding["suggested_box"], corners(mistake)) >= 0.75
    return bool(finding["suggested_label"] == classes[mistake["category_id"] - 1])


class Tally:
    """One tool's successes and CPU time, over all the seeds."""

    def __init__(self, classes: tuple[str, ...]) -> None:
        self.classes, self.seconds = classes, 0.0
        # For each kind's N mistakes: whether each is in the top N, in the top 2N, and then mended.
        self.outcomes: dict[str, tuple[list[bool], ...]] = defaultdict(lambda: ([], [], []))
        self.claims: list[
            tuple[float, bool]
        ] = []  # each finding's confidence, and if it was planted

    def add(self, findings: list[Json], planted: dict[str, list[Json]], seconds: float) -> None:
        self.seconds += seconds
        for kind, mistakes in planted.items():
            own, count = [found for found in findings if found["kind"] == kind], len(mistakes)
            in_top, in_twice, mended = self.outcomes[kind]
            for mistake in mistakes:
                rank = next((n for n, f in enumerate(own) if is_about(f, mistake)), 2 * count)
                in_top.append(rank < count)
                in_twice.append(rank < 2 * count)
                suggestion = "suggested_box" if kind == "loose" else "suggested_label"
                if in_twice[-1] and suggestion in own[rank]:
                    mended.append(is_mended(own[rank], mistake, self.classes))
            if kind != "duplicate":
                self.claims += [
                    (f["confidence"], any(is_about(f, m) for m in mistakes)) for f in own
                ]

    def found(self) -> str:
        rows = [(kind, len(own[0]), *map(_share, own)) for kind, own in self.outcomes.items()]
        return table(rows, ("kind", "planted", "in top N", "in top 2N", "mended"))

    def calibration(self) -> str:
        """A real mistake that was not planted counts against a finding."""
        rows = []
        for low, high in pairwise(CONFIDENCES):
            hits = [hit for confidence, hit in self.claims if low < confidence <= high]
            rows.append((f"{low} to {high}", len(hits), _share(hits)))
        return table(rows, ("confidence", "findings", "planted"))


def _share(outcomes: list[bool]) -> str:
    return f"{fmean(outcomes):.0%}" if outcomes else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--kinds", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--cleanlab", type=int, metavar="FOLDS", help="also run cleanlab")
    parser.add_argument(
        "--epochs", type=int, help="for cleanlab's folds, instead of train's default"
    )
    options = parser.parse_args()
    if options.cleanlab:
        import cleanlab  # noqa: F401  (if it is missing, that shows before the training)
    tune_process_memory()
    dataset = load_dataset(options.data, options.split, ())
    ours, theirs = (
        Tally(dataset.classes),
        {own: Tally(dataset.classes) for own in CLEANLAB_THRESHOLDS},
    )
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            labels = Path(folder, "labels.json")
            planted = plant(dataset, options.kinds, seed, labels)
            started = time.process_time()
            ours.add(roicli.review(labels, cache=False), planted, time.process_time() - started)
            if options.cleanlab:
                started = time.process_time()
                detections = cleanlab_peer.out_of_fold(labels, options.cleanlab, options.epochs)
                detecting = time.process_time() - started
                for sure, tally in theirs.items():
                    started = time.process_time()
                    findings = cleanlab_peer.cleanlab_findings(labels, detections, sure)
                    tally.add(findings, planted, detecting + time.process_time() - started)
    print(f"roicli review: {ours.seconds / len(options.seeds):.0f} s of CPU time")
    print(ours.found(), ours.calibration(), sep="\n")
    for sure, tally in theirs.items() if options.cleanlab else ():
        seconds, ratio = tally.seconds / len(options.seeds), tally.seconds / ours.seconds
        print(f"cleanlab, heeding scores above {sure}: {seconds:.0f} s, {ratio:.1f} times as long")
        print(tally.found())


if __name__ == "__main__":
    main()
