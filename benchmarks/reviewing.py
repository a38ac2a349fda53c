"""How many planted mistakes `roicli review` finds, and how that compares with cleanlab.

python -m benchmarks.reviewing DATA [--split NAME] [--kinds wrong-label] [--cleanlab FOLDS]
"""

import argparse
import tempfile
import time
from pathlib import Path

import roicli
from benchmarks import cleanlab_peer
from benchmarks.planting import SHARES, Json, corners, overlap, plant
from roicli.reading.datasets.load import load_dataset
from roicli.speed.memory import tune_process_memory
from roicli.writing.tables import table

CLEANLAB_THRESHOLDS = (0.95, 0.7, 0.5, 0.3)  # the first, its default, few of our scores reach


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


def scores(findings: list[Json], planted: dict[str, list[Json]], classes: tuple[str, ...]) -> str:
    """For each kind with N mistakes, the share of them among its top N and top 2N findings."""
    rows = []
    for kind, mistakes in planted.items():
        own, count = [found for found in findings if found["kind"] == kind], len(mistakes)
        hits = [
            next(
                ((rank, f, one) for rank, f in enumerate(own[: 2 * count]) if is_about(f, one)),
                None,
            )
            for one in mistakes
        ]
        found = list(filter(None, hits))
        shares = [sum(rank < top for rank, _, _ in found) / count for top in (count, 2 * count)]
        if found and ("suggested_box" if kind == "loose" else "suggested_label") in found[0][1]:
            shares.append(sum(is_mended(f, one, classes) for _, f, one in found) / len(found))
        rows.append((kind, count, len(own), *(f"{share:.0%}" for share in shares)))
    return table(rows, ("kind", "planted", "findings", "in top N", "in top 2N", "mended"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--cleanlab", type=int, metavar="FOLDS", help="also run cleanlab")
    parser.add_argument("--epochs", type=int, help="for each of cleanlab's folds")
    options = parser.parse_args()
    tune_process_memory()
    dataset = load_dataset(options.data, options.split, ())
    with tempfile.TemporaryDirectory() as folder:
        labels = Path(folder, "labels.json")
        planted = plant(dataset, options.kinds, options.seed, labels)
        started = time.process_time()
        findings = roicli.review(labels, cache=False)
        print(f"roicli review: {time.process_time() - started:.0f} s of CPU time")
        print(scores(findings, planted, dataset.classes))
        if options.cleanlab:
            started = time.process_time()
            detections = cleanlab_peer.out_of_fold(labels, options.cleanlab, options.epochs)
            print(f"detections for cleanlab: {time.process_time() - started:.0f} s of CPU time")
            for sure in CLEANLAB_THRESHOLDS:
                findings = cleanlab_peer.cleanlab_findings(labels, detections, sure)
                print(f"cleanlab, heeding scores above {sure}")
                print(scores(findings, planted, dataset.classes))


if __name__ == "__main__":
    main()
