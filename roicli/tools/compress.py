"""`roicli compress`: a model with fewer multiplications."""

from collections.abc import Sequence
from pathlib import Path

from roicli.errors import UsageError
from roicli.files import Protected
from roicli.model.backbones import backbone_of
from roicli.model.storage import Place, save_weights, weights_file, weights_output
from roicli.reporting import note
from roicli.speed.compress import HEAD_RANKS, compress_backbone
from roicli.speed.hardware import choose_device
from roicli.speed.threads import within_allowed_cores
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
    steps: int = 1600,
    backbone: Place | None = None,
    device: str = "auto",
) -> None:
    ranks, paths = shrinking.head_ranks(rank), shrinking.photos_of(photos, split)
    with weights_output(output, Protected([weights_file(weights), backbone, photos, *paths])):
        before = after = source_weights(weights, backbone).without_background()
        if not (kind := backbone_of(before.spec)).factorisable:
            raise UsageError(f"{weights}: {kind.title} cannot be compressed")
        chosen, notes = choose_device(device), {}
        if any(len(before.layers[name]) == 1 for name in kind.factorisable):
            after, error = compress_backbone(before, paths, steps, chosen)
            notes = {"distillation_steps": steps, "map_error": round(error, 4)}
            note(
                f"the feature map now differs by {error:.0%}; `roicli train --weights {output}` "
                "adapts the detector to that"
            )
        after = shrinking.with_smaller_head(after, paths, ranks, chosen) if ranks else after
        after = after.with_layers(after.layers)  # the file carries ImageNet's layers too
        after = after.with_history(step="compress", photos=len(paths), **notes)
        if after.spec.classes:
            after = after.quantised()
            shrinking.report_change(before, after, paths)
            after = shrinking.ready_for_int8(after, paths)
        save_weights(after, output)
    note(f"wrote {output}")
