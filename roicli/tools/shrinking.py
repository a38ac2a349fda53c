"""The steps that `convert`, `compress` and `average` share, each reporting what it changed."""

from collections.abc import Sequence
from pathlib import Path

import torch

from roicli.errors import UsageError
from roicli.model.weights import Weights
from roicli.reporting import note
from roicli.speed.calibrate import calibrated, score_change
from roicli.speed.compress import compress_head
from roicli.speed.hardware import MAX_INT8_ERROR


def head_ranks(rank: float | Sequence[float] | None) -> list[int] | None:
    """The ranks of fc6 and fc7, from one number or two."""
    if rank is None:
        return None
    ranks = [int(number) for number in (rank if isinstance(rank, Sequence) else [rank])]
    if len(ranks) not in (1, 2) or min(ranks) < 1:
        raise UsageError(f"`rank=` takes one positive number, or two as in 1024,256; not {ranks}")
    return (ranks * 2)[:2]


def with_smaller_head(
    weights: Weights, photos: list[Path], ranks: list[int], device: torch.device
) -> Weights:
    smaller, error = compress_head(weights, photos, ranks, device)
    note(f"at ranks {ranks[0]} and {ranks[1]}, fc7's values differ by {error:.0%}")
    return smaller


def report_change(before: Weights, after: Weights, photos: list[Path]) -> None:
    old, new = (
        sum(f.weight.numel() for layer in w.layers.values() for f in layer) / 1e6
        for w in (before, after)
    )
    note(
        f"{old:.1f} million weights became {new:.1f} million; the most changed tenth of regions' "
        f"scores moved by {score_change(before, after, photos):.3f}"
    )


def ready_for_int8(weights: Weights, photos: list[Path]) -> Weights:
    weights = calibrated(weights, photos)
    if (error := weights.spec.int8_error) is not None:
        verdict = "will" if error <= MAX_INT8_ERROR else "will not"
        note(
            f"int8 moves the most changed tenth of scores by {error:.3f}, so `precision='auto'` "
            f"{verdict} use it"
        )
    return weights
