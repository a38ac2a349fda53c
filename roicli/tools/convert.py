"""`roicli.convert`: a classic checkpoint as a roicli weights file."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from roicli.converting.checkpoint import convert_checkpoint
from roicli.converting.containers import checkpoint_files
from roicli.converting.families import AnchorRatio
from roicli.errors import UsageError
from roicli.files import Place, Protected
from roicli.model.storage import save_weights, weights_output
from roicli.reading.datasets.listing import listed_names
from roicli.reading.datasets.load import photos_of
from roicli.reporting import note
from roicli.speed.calibrate import SAMPLES
from roicli.speed.compress import truncate_head
from roicli.speed.threads import within_allowed_cores
from roicli.tools import shrinking


@within_allowed_cores()
def convert(
    checkpoint: Place,
    output: Place,
    *,
    family: str | None = None,
    class_names: Sequence[str] | Place | None = None,
    config: Place | None = None,
    anchor_sizes: Sequence[float] | None = None,
    anchor_ratios: Sequence[AnchorRatio] | None = None,
    calibrate: Place | None = None,
    rank: float | Sequence[float] | None = None,
) -> Path:
    """Imports a checkpoint. Keywords are the options of `roicli convert`; `family` is --from."""
    checkpoint, output, ranks = Path(checkpoint), Path(output), shrinking.head_ranks(rank)
    if config and not Path(config).is_file():
        raise UsageError(f"{config}: no such config file")
    config = Path(config or checkpoint.with_name("config.pickle"))
    photos = photos_of(calibrate) if calibrate else []
    read = Protected([*checkpoint_files(checkpoint), config, *photos])
    if isinstance(class_names, str | os.PathLike):
        read.add(class_names)
        class_names = _names(os.fspath(class_names))

    with weights_output(output, read):
        weights = convert_checkpoint(
            checkpoint, family, class_names, config, anchor_sizes, anchor_ratios
        )
        samples = photos or sorted(SAMPLES.glob("*.jpg"))
        if ranks:
            smaller = (
                shrinking.with_smaller_head(weights, photos, ranks, torch.device("cpu"))
                if photos
                else truncate_head(weights, ranks)
            )
            shrinking.report_change(weights, smaller, samples)
            weights = smaller.with_history(step="compress", ranks=ranks)
        save_weights(shrinking.ready_for_int8(weights, samples), output)
    note(f"wrote {output}")
    return output


def _names(text: str) -> list[str]:
    """A file with a name on each line, or names with commas between them."""
    if "," not in text and os.path.isfile(text):
        return listed_names(Path(text))
    if text.lower().endswith((".txt", ".names")):
        raise UsageError(f"{text}: no such file of class names")
    return [name.strip() for name in text.split(",") if name.strip()]
