"""A training run on disk: the weights it began with, what it has learnt and how far it is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from roicli.files import Place
from roicli.model.storage import pack, read_tensors, unpack, write_tensors
from roicli.model.weights import Weights

_STATE = "state/"


@dataclass(frozen=True)
class Checkpoint:
    """`settings` are all that must be the same for the run to go on."""

    start: Weights
    settings: dict[str, Any]
    state: dict[str, Tensor]
    step: int = 0
    best_map: float | None = None

    def save(self, path: Path) -> None:
        tensors, header = pack(self.start)
        tensors |= {_STATE + name: tensor for name, tensor in self.state.items()}
        write_tensors(
            path,
            "checkpoint",
            tensors,
            header | {"settings": self.settings, "step": self.step, "best_map": self.best_map},
        )

    @classmethod
    def load(cls, path: Path, backbone: Place | None) -> "Checkpoint":
        tensors, header = read_tensors(path, "checkpoint")
        state = {
            name.removeprefix(_STATE): tensor
            for name, tensor in tensors.items()
            if name.startswith(_STATE)
        }
        return cls(
            unpack(tensors, header, path, backbone),
            header["settings"],
            state,
            header["step"],
            header["best_map"],
        )
