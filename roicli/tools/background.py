"""`roicli background`: weights that remember what ordinary regions look like."""

from pathlib import Path

from roicli.files import Place, Protected
from roicli.model.storage import load_weights, save_weights, weights_file, weights_output
from roicli.reading.datasets.load import photos_of
from roicli.reporting import note
from roicli.speed.threads import within_allowed_cores
from roicli.training.background import with_background


@within_allowed_cores()
def background(
    photos: Place,
    output: Path,
    *,
    weights: Place | None = None,
    split: Place | None = None,
    backbone: Place | None = None,
    device: str = "auto",
) -> None:
    paths = photos_of(photos, split)
    with weights_output(
        output, Protected([weights_file(weights), backbone, photos, split, *paths])
    ):
        remembering = with_background(load_weights(weights, backbone), paths, device)
        save_weights(remembering.with_history(step="background", photos=len(paths)), output)
    note(f"wrote {output}")
