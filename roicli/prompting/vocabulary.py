"""The built-in words: which of them count for a user's name, and which compete with the names."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor
from torch.nn import functional

from roicli.results.class_names import plain_name

# Cosines between centred text vectors. "settee" has 0.8 with "sofa", and "okapi" 0.5 with "zebra".
_SAME, _TOO_ALIKE = 0.72, 0.6


@dataclass(eq=False)
class Thing:
    """A line of `things.txt`. One that `overlaps` can be true together with any of its siblings."""

    words: list[str]
    overlaps: bool = False
    kinds: list["Thing"] = field(default_factory=list)
    parents: list["Thing"] = field(default_factory=list)

    def family(self) -> set["Thing"]:
        """Itself and all its kinds."""
        return {self}.union(*(kind.family() for kind in self.kinds))

    def vague(self) -> set["Thing"]:
        """Itself and its overlapping kinds, which leave open which other kind something is."""
        return {self} | _families(kind for kind in self.kinds if kind.overlaps)

    def ancestors(self) -> set["Thing"]:
        return set(self.parents).union(*(parent.ancestors() for parent in self.parents))


@functools.cache
def things() -> dict[str, Thing]:
    """What each built-in word stands for."""
    by_word: dict[str, Thing] = {}
    above: list[Thing] = []
    for line in Path(__file__).with_name("things.txt").read_text("utf-8").splitlines():
        if line.startswith("#"):
            continue
        text = line.lstrip()
        words = text.removeprefix("~").split(", ")
        thing = by_word.get(words[0]) or Thing(words, overlaps=text.startswith("~"))
        by_word |= dict.fromkeys(words, thing)
        above[(len(line) - len(text)) // 2 :] = [thing]
        if len(above) > 1:
            above[-2].kinds.append(thing)
            thing.parents.append(above[-2])
    return by_word


@dataclass(frozen=True)
class Relations:
    """For each name, the built-in words that it `owns`; and the `rivals` of all the names.

    `means` holds the thing that each name is another word for, if any. Each of `splits` is a
    thing whose kinds the names tell apart, as "woman" does with "person".
    """

    owns: list[list[str]]
    rivals: list[str]
    means: list[Thing | None]
    splits: list[Thing]


def relate(names: Sequence[str], name_vectors: Tensor, word_vectors: Tensor) -> Relations:
    """SigLIP calls a person on a board "a surfer" and hardly ever "a person". So a name owns its
    synonyms and its kinds, unless a narrower name does. `word_vectors` follow `things()`."""
    by_letters = {word.replace(" ", ""): thing for word, thing in things().items()}
    means = [next(filter(None, map(by_letters.get, _bare_forms(name))), None) for name in names]
    doubtful = _match_by_vector(means, name_vectors, word_vectors)
    owners = _owners(means)
    meant = {thing for thing in means if thing} | doubtful
    above = set().union(*(thing.ancestors() for thing in meant))
    splits = [
        thing
        for thing in dict.fromkeys(things().values())
        if thing in above and len(thing.vague()) > 1 and not thing.vague() & (meant | owners.keys())
    ]
    silent = _families(meant) | above | {vague for thing in splits for vague in thing.vague()}

    owns: list[list[str]] = [[] for _ in names]
    spelled = set(map(plain_name, names))
    for word, thing in things().items():
        for number in owners.get(thing, ()) if word not in spelled else ():
            owns[number].append(word)
    rivals = [word for word, thing in things().items() if thing not in silent]
    return Relations(owns, rivals, means, splits)


def _bare_forms(name: str) -> tuple[str, ...]:
    """With no article or spaces, and then as if it were a plural."""
    letters = re.sub(r"^(an?|the) | ", "", plain_name(name))
    return letters, letters.removesuffix("s"), letters.removesuffix("es")


def _match_by_vector(
    means: list[Thing | None], name_vectors: Tensor, word_vectors: Tensor
) -> set[Thing]:
    """Fills the gaps in `means`, and returns the things that may or may not be what a name means.

    A thing that several names are like, as "retriever" among dog breeds, goes to none of them.
    """
    centre, listed = word_vectors.mean(0), list(things().values())
    alike = (
        functional.normalize(name_vectors - centre) @ functional.normalize(word_vectors - centre).T
    )
    claims: dict[Thing, list[int]] = {}
    doubtful = set()
    for number in (number for number, thing in enumerate(means) if thing is None):
        doubtful |= {
            listed[word] for word in (alike[number] >= _TOO_ALIKE).nonzero()[:, 0].tolist()
        }
        if alike[number].max() >= _SAME:
            claims.setdefault(listed[int(alike[number].argmax())], []).append(number)
    for thing, numbers in claims.items():
        if len(numbers) == 1 and thing not in means:
            means[numbers[0]] = thing
    return doubtful


def _owners(means: list[Thing | None]) -> dict[Thing, list[int]]:
    """The nearest names at or above each thing."""
    owners: dict[Thing, list[int]] = {}
    level = [(thing, number) for number, thing in enumerate(means) if thing]
    while level := [(thing, n) for thing, n in dict.fromkeys(level) if thing not in owners]:
        for thing, number in level:
            owners.setdefault(thing, []).append(number)
        level = [(kind, number) for thing, number in level for kind in thing.kinds]
    return owners


def _families(of: Iterable[Thing]) -> set[Thing]:
    return set().union(*(thing.family() for thing in of))
