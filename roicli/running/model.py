"""The model of a command: its weights are loaded here, and nowhere else in a run."""

import hashlib
from pathlib import Path
from typing import Any

from roicli.choices import DINOV2
from roicli.detector import Detector
from roicli.files import Place
from roicli.model.spec import Spec
from roicli.model.storage import load_weights, weights_file
from roicli.prompting.names import names_file
from roicli.prompting.prompt import as_prompt
from roicli.reporting import warn
from roicli.speed.hardware import choose_device
from roicli.text import counted


class LoadedModel:
    """Weights, and a `Detector` of them with `options`. `ray` is the address of a cluster."""

    def __init__(
        self, weights: Place | None, backbone: Place | None, ray: str | None = None, **options: Any
    ) -> None:
        names, siglip = options.pop("prompt", None), options.pop("siglip", None)
        # Read here, so that a cluster's workers are sent the names' vectors.
        device = choose_device("cpu" if ray else options.get("device", "auto"))
        prompt = options["prompt"] = as_prompt(names, siglip, device)
        weights = DINOV2 if prompt and weights is None else weights
        self.options, self.ray = options, ray
        self.weights = load_weights(weights, backbone)
        self._weights_file = weights_file(weights)
        self._name = f"the model {weights}" if weights else "the default model (VGG16)"
        self.files = [
            self._weights_file,
            backbone,
            names_file(names),
        ]  # which no output may replace
        # With Ray, this one only checks the options: the workers choose their own devices.
        own: dict[str, Any] = {"device": device} | ({"precision": "auto"} if ray else {})
        self.detector = Detector(self.weights, **options | own)
        warn_if_untrained_mode(self.detector.spec, self.detector.pool)

    def limits(self) -> str:
        """Which model this is and how much it knows, for someone who may not have chosen it."""
        known = counted(len(self.detector.classes) - 1, "class")
        return (
            f"{self._name} knows {known} (see roicli info) and gives their names to other things "
            "too; `prompt=` finds anything by name"
        )

    def settings(self) -> dict[str, Any]:
        """All about the model that decides a result, which a resumed run must share."""
        detector, precision = self.detector, self.options.get("precision", "auto")
        return {
            "weights": file_digest(self._weights_file),
            "precision": detector.precision if precision == "auto" else precision,
            "pool": detector.pool,
            "size": detector.preprocessing.short_side,
            "tile": detector.tile,
            "max proposals": detector.max_proposals,
            "prompt": detector.prompt and detector.prompt.digest,
            **vars(detector.selection),
        }


def warn_if_untrained_mode(spec: Spec, mode: str) -> None:
    trained = spec.pooling.trained_modes
    if mode not in trained:
        warn(
            f"these weights were trained for `pool=` {', '.join(trained)}; {mode} will be less "
            "accurate"
        )
    elif mode == "keras-resize" and mode != spec.pooling.mode:
        warn(f"{mode} cuts boxes to whole cells, so it is less accurate than {spec.pooling.mode}")


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
