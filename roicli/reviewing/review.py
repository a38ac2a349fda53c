"""`roicli.review`: from a dataset to its findings, and from findings to corrected labels."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from roicli.choices import DINOV2, REVIEW_THRESHOLD
from roicli.errors import UsageError, check_range
from roicli.files import Place, Protected
from roicli.reading.datasets.listing import EVERY_IMAGE
from roicli.reading.datasets.load import load_dataset
from roicli.reading.examples import Dataset
from roicli.reporting import note, warn
from roicli.results.records import Record
from roicli.reviewing.applying import editor_for, write_corrected
from roicli.reviewing.corrections import corrections_for
from roicli.reviewing.documents import choose_format, writing_to
from roicli.reviewing.findings import KINDS, Finding, Review, listed_findings, read_findings
from roicli.text import counted

Findings = Place | Iterable[Mapping[str, Any]]


def review(
    data: Place,
    *,
    split: Place | None = None,
    output: Place | None = None,
    format: str | None = None,
    apply: Findings | None = None,
    threshold: float = REVIEW_THRESHOLD,
    box_format: str | None = None,
    weights: Place = DINOV2,
    backbone: Place | None = None,
    size: int | None = None,
    cache: bool = True,
    device: str = "auto",
    precision: str = "auto",
    jobs: int | None = None,
) -> list[Record]:
    """The findings, most certain first. Keywords are the options of `roicli review`.

    `apply` is a file of findings or a list of them. With it, those that were applied come back.
    """
    path = None if output is None else Path(output)
    if apply is not None:
        findings = apply_findings(Path(data), apply, path, split, box_format)
    else:
        findings = find_mistakes(
            Path(data), split, path, choose_format(format, path), threshold, box_format, weights,
            backbone, cache, jobs, size=size, device=device, precision=precision,
        ).findings  # fmt: skip
    return [finding.record() for finding in findings]


def find_mistakes(
    data: Path,
    split: Place | None,
    output: Path | None,
    output_format: str,
    threshold: float,
    box_format: str | None,
    weights: Place,
    backbone: Place | None,
    cache: bool,
    jobs: int | None,
    **options: Any,
) -> Review:
    """`options` are the `Detector`'s."""
    check_range("threshold", threshold, 0, 1)
    dataset, read = _load(data, split, box_format)
    read.add_all([weights, backbone])
    with writing_to(output, output_format, read) as write:
        # Correcting labels needs no torch, and a refused output should not wait for it.
        from roicli.reviewing.evidence import gather_evidence
        from roicli.reviewing.judging import judge
        from roicli.running.model import LoadedModel

        evidence = gather_evidence(dataset, LoadedModel(weights, backbone, **options), cache, jobs)
        found = judge(dataset, evidence, threshold)
        write(found)
    if found.too_few:
        warn(f"too few boxes to judge the labels of {', '.join(found.too_few)}")
    boxes = sum(len(example.boxes) for example in dataset.examples)
    failed = f", {found.failed:,} failed" if found.failed else ""
    looked_at = f"{counted(len(dataset.examples), 'image')}{failed}, {counted(boxes, 'box')}"
    note(f"{looked_at}: {_counts(found.findings)}")
    return found


def apply_findings(
    data: Path, given: Findings, output: Path | None, split: Place | None, box_format: str | None
) -> list[Finding]:
    if output is None:
        raise UsageError("`apply=` needs `output=`, a directory for the corrected label files")
    dataset, read = _load(data, split, box_format)
    edit = editor_for(dataset, data)
    if isinstance(given, str | os.PathLike):
        read.add(given)
        placed = list(read_findings(Path(given)))
    else:
        placed = list(listed_findings(given, "`apply=`"))
    changed = write_corrected(dataset, data, edit, corrections_for(dataset, placed), output, read)
    findings = [finding for _, finding in placed]
    note(f"applied {_counts(findings)}; {counted(changed, 'label file')} changed in {output}")
    return findings


def _load(data: Path, split: Place | None, box_format: str | None) -> tuple[Dataset, Protected]:
    dataset = load_dataset(data, str(split or EVERY_IMAGE), (), box_format=box_format)
    if not any(len(example.boxes) for example in dataset.examples):
        raise UsageError(f"{data}: there are no labelled objects to review")
    return dataset, Protected([data, split, *dataset.photos, *dataset.label_files])


def _counts(findings: list[Finding]) -> str:
    counts = Counter(finding.kind for finding in findings)
    kinds = ", ".join(f"{counts[kind]:,} {kind}" for kind in KINDS if counts[kind])
    return counted(len(findings), "finding") + (f" ({kinds})" if kinds else "")
