"""SigLIP's published files, from the hub or a folder, as the layers that `siglip.py` takes."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path

import torch
from torch import Tensor, nn

from roicli.errors import UsageError
from roicli.files import Place
from roicli.model.hub import HubFile, fetch, read_pretrained
from roicli.model.layers import as_module
from roicli.model.transformer import HEAD_WIDTH
from roicli.model.weights import Factor, raw_bytes

TENSORS = HubFile(
    "google/siglip-base-patch16-224",
    "model.safetensors",
    megabytes=813,
    revision="7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
)
_PIECES = replace(TENSORS, name="spiece.model", megabytes=1)
_BLOCK_KEYS = {
    "norm1": "layer_norm1", "proj": "self_attn.out_proj",
    "norm2": "layer_norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2",
}  # fmt: skip
_HEAD_KEYS = {"proj": "attention.out_proj", "norm": "layernorm", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}


class Published:
    """The files are mapped, so a tower that is not asked for is never read."""

    def __init__(self, folder: Place | None) -> None:
        self.files = [_place(file, folder) for file in (TENSORS, _PIECES)]
        self._tensors = read_pretrained(TENSORS, self.files[0])

    @cached_property
    def fingerprint(self) -> str:
        """Of the biases and norms, which are few to read and which any training changes."""
        digest = hashlib.sha256()
        for key in sorted(key for key, tensor in self._tensors.items() if tensor.ndim == 1):
            digest.update(raw_bytes(self._tensors[key]))
        return digest.hexdigest()[:16]

    @property
    def text_shape(self) -> tuple[int, int]:
        """How many tokens a text is padded to, and the width of its vector."""
        with self._expecting():
            length, width = self._tensors["text_model.embeddings.position_embedding.weight"].shape
        return length, width

    def text_layers(self, dtype: torch.dtype) -> dict[str, nn.Module]:
        with self._expecting():
            tables = self._tables("text_model", words="token", positions="position")
            return tables | _modules(
                self._blocks("text_model"),
                dtype,
                norm=self._factor("text_model.final_layer_norm"),
                head=self._factor("text_model.head"),
            )

    def image_layers(self, dtype: torch.dtype) -> dict[str, nn.Module]:
        with self._expecting():
            patches = self._factor("vision_model.embeddings.patch_embedding")
            return self._tables("vision_model", positions="position") | _modules(
                self._blocks("vision_model") | self._head(),
                dtype,
                patches=Factor(patches.weight.flatten(1), patches.bias),
                norm=self._factor("vision_model.post_layernorm"),
            )

    def _factor(self, *stems: str) -> Factor:
        """Several layers' outputs come side by side."""
        weight, bias = (
            torch.cat([self._tensors[f"{stem}.{part}"] for stem in stems]).float()
            for part in ("weight", "bias")
        )
        return Factor(weight, bias)

    def _tables(self, tower: str, **keys: str) -> dict[str, nn.Module]:
        return {
            name: as_module((Factor(self._tensors[f"{tower}.embeddings.{key}_embedding.weight"]),))
            for name, key in keys.items()
        }

    def _blocks(self, tower: str) -> dict[str, Factor]:
        stems = (f"{tower}.encoder.layers.{number}" for number in count())
        present = takewhile(lambda stem: f"{stem}.mlp.fc1.bias" in self._tensors, stems)
        factors = {}
        for number, stem in enumerate(present, start=1):
            qkv = (f"{stem}.self_attn.{letter}_proj" for letter in "qkv")
            factors[f"block{number}_qkv"] = self._factor(*qkv)
            for part, key in _BLOCK_KEYS.items():
                factors[f"block{number}_{part}"] = self._factor(f"{stem}.{key}")
        return factors

    def _head(self) -> dict[str, Factor]:
        """The query never changes, so it is folded into the keys: one number a head is left."""

        def own(key: str) -> Tensor:
            return self._tensors[f"vision_model.head.{key}"].float().clone()

        weights, biases = (own(f"attention.in_proj_{x}").chunk(3) for x in ("weight", "bias"))
        query = (weights[0] @ own("probe").flatten() + biases[0]) / math.sqrt(HEAD_WIDTH)
        appeal = (query[:, None] * weights[1]).unflatten(0, (-1, HEAD_WIDTH)).sum(1)
        return {"head_appeal": Factor(appeal), "head_value": Factor(weights[2], biases[2])} | {
            f"head_{part}": self._factor(f"vision_model.head.{key}")
            for part, key in _HEAD_KEYS.items()
        }

    @contextmanager
    def _expecting(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise UsageError(
                f"{self.files[0]}: no {error}; expected {TENSORS.repository}"
            ) from error


def _place(file: HubFile, folder: Place | None) -> Path:
    if folder is None:
        return fetch(file, "siglip")
    if Path(folder).is_file():  # one of its files, with the other beside it
        folder = Path(folder).parent
    if not (path := Path(folder, file.name)).is_file():
        raise UsageError(
            f"{path} is missing; `siglip=` is a folder with {TENSORS.name} and {_PIECES.name} "
            f"of {file.repository}"
        )
    return path


def _modules(
    factors: dict[str, Factor], dtype: torch.dtype, **more: Factor
) -> dict[str, nn.Module]:
    """For `products_in` that type."""
    return {
        name: as_module((factor,), dtype if factor.weight.ndim > 1 else torch.float32)
        for name, factor in (factors | more).items()
    }
