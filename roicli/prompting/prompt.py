"""A list of names as a classifier of SigLIP's vectors. K counts the names and the background."""

import hashlib
import os
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from roicli.choices import BACKGROUND
from roicli.errors import UsageError
from roicli.files import Place
from roicli.prompting.names import Names, read_names
from roicli.prompting.published import Published
from roicli.prompting.shipped import Shipped
from roicli.prompting.texts import Texts
from roicli.prompting.vocabulary import Relations, relate, things

_SHARPNESS = 100.0  # from cosines to logits
_KIND_BIAS, _RIVAL_BIAS = -1.0, -1.7  # a built-in word weighs less than a name that was asked for
_FAMILY_DISCOUNT = 0.3  # or a name with fifty kinds would win boxes just by their number


class Words(NamedTuple):
    """W words, each of which speaks for one class. The background's are the names' rivals.

    A vague word speaks for none: what "surfer" wins is shared among the other words of its group,
    such as "man" and "woman". Group 0 has no vague words.
    """

    vectors: Tensor  # (W,C)
    biases: Tensor
    classes: Tensor
    groups: Tensor
    is_vague: Tensor
    discounts: Tensor  # (K-1,), for each name

    def logits(self, regions: Tensor) -> Tensor:
        """(R,C) vectors give (R,K): the log of each class's share of a softmax over all words."""
        tiny = torch.finfo(regions.dtype).tiny ** 0.5
        logits = torch.addmm(self.biases, regions, self.vectors.T, alpha=_SHARPNESS)
        shares = logits.softmax(1) + tiny
        exact = shares * ~self.is_vague
        whole, kept = (_sums(own, self.groups, len(self.groups)) for own in (shares, exact))
        shares = exact * whole[:, self.groups] / kept[:, self.groups].clamp(min=tiny)
        summed = _sums(shares, self.classes, len(self.discounts) + 1) + tiny
        # The discounts move shares between the names, and none to the background.
        names, discounted = summed[:, 1:], summed[:, 1:] * self.discounts
        names = discounted * (names.sum(1, keepdim=True) / discounted.sum(1, keepdim=True))
        return torch.cat([summed[:, :1], names], 1).log()

    def to(self, device: torch.device) -> "Words":
        return Words(*(column.to(device) for column in self))


def _sums(shares: Tensor, places: Tensor, count: int) -> Tensor:
    return shares.new_zeros(len(shares), count).index_add(1, places, shares)


def _words(vectors: Tensor, related: Relations) -> Words:
    """`vectors` are the names' and then the built-in words'."""
    row_of = {word: row for row, word in enumerate(things(), start=len(related.owns))}
    group_of = {
        member: group
        for group, split in enumerate(related.splits, start=1)
        for member in split.family()
    }
    vague = {member for split in related.splits for member in split.vague()}

    def built_in(word: str, bias: float, owner: int) -> tuple[int, float, int, int, bool]:
        return row_of[word], bias, owner, group_of.get(things()[word], 0), things()[word] in vague

    table = [
        (row, 0.0, row + 1, group_of.get(thing, 0) if thing else 0, False)
        for row, thing in enumerate(related.means)
    ]
    for owner, owned in enumerate(related.owns, start=1):
        table += [built_in(word, _KIND_BIAS, owner) for word in owned]
    table += [built_in(word, _RIVAL_BIAS, 0) for word in related.rivals]
    table += [built_in(word, _RIVAL_BIAS, 0) for word in row_of if things()[word] in vague]
    rows, *columns = map(torch.tensor, zip(*table, strict=True))
    family_sizes = torch.tensor([1.0 + len(owned) for owned in related.owns])
    return Words._make([vectors[rows], *columns, family_sizes**-_FAMILY_DISCOUNT])


@dataclass(frozen=True)
class Prompt:
    """The user's names, ready for use. It holds no model, so it is cheap to send to a worker."""

    classes: tuple[str, ...]
    synonyms: tuple[tuple[str, ...], ...]  # of each class
    words: Words
    folder: str | None  # SigLIP's, if it is not the hub's
    fingerprint: str

    @classmethod
    def of(cls, prompt: Names, siglip: Place | None, device: torch.device) -> Self:
        names = read_names(prompt)
        published = Published(siglip)
        texts, shipped = Texts(published, device), Shipped.of(published.fingerprint)
        texts.check_distinct(names)
        vectors = texts.vectors([*names, *things()], shipped.vectors)
        related = relate(names, vectors[: len(names)], vectors[len(names) :])
        return cls(
            (BACKGROUND, *names),
            tuple(tuple(thing.words) if thing else () for thing in (None, *related.means)),
            _words(vectors, related),
            None if siglip is None else os.path.abspath(siglip),
            published.fingerprint,
        )

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.classes, self.fingerprint)).encode()).hexdigest()[:16]


def as_prompt(
    prompt: Names | Prompt | None, siglip: Place | None, device: torch.device
) -> Prompt | None:
    """What the options `prompt=` and `siglip=` mean."""
    if prompt is None and siglip is not None:
        raise UsageError("`siglip=` is only used with `prompt=`; give your names too")
    if prompt is None or isinstance(prompt, Prompt):
        return prompt
    return Prompt.of(prompt, siglip, device)
