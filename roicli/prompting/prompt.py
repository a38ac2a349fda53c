"""A list of names as a classifier of SigLIP's vectors. K counts the names and the background."""

import hashlib
import math
import os
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from roicli.choices import BACKGROUND
from roicli.errors import UsageError
from roicli.prompting.names import Names, read_names
from roicli.prompting.published import Published
from roicli.prompting.shipped import Shipped
from roicli.prompting.texts import Texts
from roicli.prompting.vocabulary import relate, things

_SHARPNESS = 100.0  # from cosines to logits
_KIND_BIAS, _RIVAL_BIAS = -1.0, -1.7  # a built-in word weighs less than a name that was asked for
_FAMILY_DISCOUNT = 0.3  # or a name with fifty kinds would win boxes just by their number


@dataclass(frozen=True)
class Prompt:
    """W words, each of which speaks for one class. The background's are the names' rivals.

    It holds no model, so it is small enough to send to other processes.
    """

    classes: tuple[str, ...]
    synonyms: tuple[tuple[str, ...], ...]  # of each class
    vectors: Tensor  # (W,C)
    biases: Tensor  # (W,)
    owners: Tensor  # (W,)
    folder: str | None  # SigLIP's, if it is not the hub's
    fingerprint: str

    @classmethod
    def of(cls, prompt: Names, siglip: str | os.PathLike[str] | None, device: torch.device) -> Self:
        names = read_names(prompt)
        published = Published(siglip)
        texts, shipped = Texts(published, device), Shipped.of(published.fingerprint)
        texts.check_distinct(names)
        row_of = {word: row for row, word in enumerate(things(), start=len(names))}
        vectors = texts.vectors([*names, *row_of], shipped.vectors)
        related = relate(names, vectors[: len(names)], vectors[len(names) :])

        words = [(row_of[word], _RIVAL_BIAS, 0) for word in related.rivals]
        for row, owned in enumerate(related.owns):
            discount = _FAMILY_DISCOUNT * math.log(1 + len(owned))
            words.append((row, -discount, row + 1))
            words += [(row_of[word], _KIND_BIAS - discount, row + 1) for word in owned]
        rows, biases, owners = map(torch.tensor, zip(*words, strict=True))
        synonyms = tuple(tuple(thing.words) if thing else () for thing in (None, *related.means))
        folder = None if siglip is None else os.path.abspath(siglip)
        return cls(
            (BACKGROUND, *names), synonyms, vectors[rows], biases, owners, folder,
            published.fingerprint,
        )  # fmt: skip

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.classes, self.fingerprint)).encode()).hexdigest()[:16]

    def to(self, device: torch.device) -> Self:
        tensors = {name: getattr(self, name).to(device) for name in ("vectors", "biases", "owners")}
        return replace(self, **tensors)

    def logits(self, regions: Tensor) -> Tensor:
        """(R,C) vectors give (R,K): the log of each class's share of a softmax over all words."""
        shares = torch.addmm(self.biases, regions, self.vectors.T, alpha=_SHARPNESS).softmax(1)
        summed = shares.new_zeros(len(regions), len(self.classes)).index_add(1, self.owners, shares)
        return (summed + torch.finfo(summed.dtype).tiny).log()


def as_prompt(
    prompt: Names | Prompt | None, siglip: str | os.PathLike[str] | None, device: torch.device
) -> Prompt | None:
    """What the options `prompt=` and `siglip=` mean."""
    if prompt is None and siglip is not None:
        raise UsageError("`siglip=` is only used with `prompt=`; give your names too")
    if prompt is None or isinstance(prompt, Prompt):
        return prompt
    return Prompt.of(prompt, siglip, device)
