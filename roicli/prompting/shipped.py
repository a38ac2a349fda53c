"""What was worked out beforehand for the published SigLIP, and is kept in `shipped.safetensors`."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from roicli.model.storage import read_tensors, write_tensors

FILE = Path(__file__).with_name("shipped.safetensors")
_KIND = "naming"


@dataclass(frozen=True)
class Shipped:
    """The built-in words' `vectors`, and a linear `correction` (C,C+1) of a box's vector."""

    vectors: dict[str, Tensor] = field(default_factory=dict)
    correction: Tensor | None = None

    @classmethod
    def of(cls, fingerprint: str) -> "Shipped":
        """Empty for any other SigLIP, whose vectors point elsewhere."""
        tensors, header = read_tensors(FILE, _KIND)
        if header["siglip"] != fingerprint:
            return cls()
        vectors = dict(zip(header["words"], tensors["vectors"], strict=True))
        return cls(vectors, tensors["correction"].float())

    def save(self, fingerprint: str) -> None:
        assert self.correction is not None
        vectors = torch.stack(list(self.vectors.values()))
        tensors = {"vectors": vectors.half(), "correction": self.correction.half()}
        write_tensors(FILE, _KIND, tensors, {"siglip": fingerprint, "words": list(self.vectors)})
