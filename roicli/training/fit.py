"""A whole training run: epochs, validation, checkpoints and the final weights file."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from roicli.choices import EVALUATION_THRESHOLD
from roicli.evaluating.evaluate import mean_ap50
from roicli.files import Place
from roicli.inference.selection import Selection
from roicli.model.storage import load_weights, save_weights
from roicli.model.weights import Weights
from roicli.reading.examples import Dataset
from roicli.reading.images import read_named_image
from roicli.reporting import note, progress
from roicli.results.types import Result
from roicli.scene import Scene
from roicli.speed.calibrate import calibrated
from roicli.training.checkpoint import Checkpoint
from roicli.training.processes import process_rank
from roicli.training.trainer import Trainer

_CHECKPOINT_SECONDS = 300


def checkpoint_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.checkpoint")


def best_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.best-so-far")


def fit(
    trainer: Trainer,
    checkpoint: Checkpoint,
    validation: Dataset | None,
    output: Path,
    backbone: Place | None,
) -> None:
    """`output` is written last, so an earlier file there outlives a failed run."""
    if checkpoint.step:
        trainer.restore(checkpoint.state)
    if process_rank()[0]:
        for _ in trainer.run(checkpoint.step):
            pass
        return
    epochs, saved_at = trainer.steps // trainer.steps_per_epoch, time.monotonic()
    recent: list[torch.Tensor] = []
    with progress("Training", trainer.steps, checkpoint.step) as advance:
        for step, losses in trainer.run(checkpoint.step):
            recent.append(losses)
            advance(_shown(trainer, recent[-50:]))
            epoch, within = divmod(step, trainer.steps_per_epoch)
            if not within:
                summary = f"epoch {epoch}/{epochs}: {_shown(trainer, recent)}"
                recent.clear()
                if validation:
                    score = _validate(trainer, checkpoint.start, validation)
                    summary += f"  val mAP@0.5 {100 * score:.1f}"
                    if checkpoint.best_map is None or score >= checkpoint.best_map:
                        checkpoint = replace(checkpoint, best_map=score)
                        save_weights(
                            _recorded(trainer.weights(), checkpoint, epoch), best_path(output)
                        )
            if not within or time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
                replace(checkpoint, state=trainer.state(), step=step).save(checkpoint_path(output))
                saved_at = time.monotonic()
            if not within:
                note(summary)
    has_best = checkpoint.best_map is not None and best_path(output).exists()
    final = (
        load_weights(best_path(output), backbone)
        if has_best
        else _recorded(trainer.weights(), checkpoint, epochs)
    )
    save_weights(calibrated(final, trainer.dataset.photos), output)
    checkpoint_path(output).unlink(missing_ok=True)
    if has_best:
        best_path(output).unlink()


def _shown(trainer: Trainer, losses: list[torch.Tensor]) -> str:
    return "  ".join(
        f"{name} {value:.3f}"
        for name, value in zip(trainer.loss_names, torch.stack(losses).mean(0), strict=True)
    )


def _recorded(weights: Weights, checkpoint: Checkpoint, epoch: int) -> Weights:
    """The weights for storing."""
    scores = {} if checkpoint.best_map is None else {"val_map50": round(checkpoint.best_map, 4)}
    return (
        weights.without_background()
        .uncalibrated()
        .quantised()
        .with_history(step="train", **checkpoint.settings, kept_epoch=epoch, **scores)
    )


def _validate(trainer: Trainer, start: Weights, dataset: Dataset) -> float:
    spec = start.spec
    assert spec.rpn is not None
    max_proposals = spec.rpn.after_nms
    selection = Selection(
        EVALUATION_THRESHOLD, spec.nms, None, tuple(range(1, len(spec.classes))), spec.refine
    )

    def results() -> Iterator[Result]:
        for example in dataset.examples:
            photo = read_named_image(example.path, spec.preprocessing.short_side)
            scene = Scene(trainer.encode(photo), spec.classes, selection, max_proposals)
            yield scene.detect(example.proposals, "xyxy")

    with torch.no_grad(), trainer.autocast():
        return mean_ap50(dataset, results())
