"""`roicli compress`: a model with fewer multiplications."""

from collections.abc import Sequence
from pathlib import Path

from roicli.errors import UsageError, check_range
from roicli.files import Place, Protected
from roicli.model.backbones import backbone_of
from roicli.model.storage import save_weights, weights_file, weights_output
from roicli.reading.datasets.load import photos_of
from roicli.reporting import note
from roicli.speed.compress import HEAD_RANKS, imitating, narrowed, with_smaller_rpn
from roicli.speed.hardware import choose_device
from roicli.speed.threads import within_allowed_cores
from roicli.speed.widths import multiplications, present_widths, widths_for
from roicli.tools import shrinking
from roicli.training.plan import IMAGENET, source_weights


@within_allowed_cores()
def compress(
    photos: Place,
    output: Path,
    *,
    weights: Place = IMAGENET,
    split: Place | None = None,
    rank: float | Sequence[float] | None = HEAD_RANKS,
    speed: float | None = None,
    steps: int = 1600,
    backbone: Place | None = None,
    device: str = "auto",
) -> None:
    check_range("speed", speed, 1, 100)
    ranks, paths = shrinking.head_ranks(rank), photos_of(photos, split)
    with weights_output(output, Protected([weights_file(weights), backbone, photos, *paths])):
        before = after = source_weights(weights, backbone).without_background()
        if not (kind := backbone_of(before.spec)).factorisable:
            raise UsageError(f"{weights}: {kind.title} cannot be compressed")
        chosen, notes = choose_device(device), {}
        if (widths := widths_for(before, speed)) != (present := present_widths(before)):
            saving = multiplications(present, kind.strides) / multiplications(widths, kind.strides)
            note(f"the backbone will take {saving:.1f} times fewer multiplications")
            after, error = imitating(narrowed(before, widths, paths), before, paths, steps, chosen)
            notes = {"speed": speed, "distillation_steps": steps, "map_error": round(error, 4)}
            note(
                f"the feature map now differs by {error:.0%}; `roicli train --weights {output}` "
                "adapts the detector to that"
            )
        after = with_smaller_rpn(after, paths) if speed else after
        after = shrinking.with_smaller_head(after, paths, ranks, chosen) if ranks else after
        after = after.with_layers(after.layers)  # the file carries ImageNet's layers too
        after = after.with_history(step="compress", photos=len(paths), **notes)
        if after.spec.classes:
            after = after.quantised()
            shrinking.report_change(before, after, paths)
            after = shrinking.ready_for_int8(after, paths)
        save_weights(after, output)
    note(f"wrote {output}")
