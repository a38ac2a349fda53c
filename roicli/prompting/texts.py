"""Names as SigLIP's vectors. Each is worked out once and then kept in the cache directory."""

import hashlib
import string
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from roicli.cache import VECTOR_SUFFIX, cache_directory
from roicli.errors import UsageError
from roicli.files import write_whole
from roicli.prompting.published import Published
from roicli.prompting.siglip import TextTower, products_in
from roicli.reporting import note, progress
from roicli.results.class_names import plain_name
from roicli.speed.hardware import FLOAT_TYPES, fastest_training_float

_CAPTION = "a photo of a {}"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation + "\N{RIGHT SINGLE QUOTATION MARK}")
_BATCH, _WORTH_A_NOTE = 8, 500

Ids = tuple[int, ...]


class Texts:
    """Spells names in SigLIP's pieces of words, and gives their vectors."""

    def __init__(self, published: Published, device: torch.device) -> None:
        from sentencepiece import SentencePieceProcessor

        self._published, self._device = published, device
        self._length, self._width = published.text_shape
        try:
            self._pieces = SentencePieceProcessor(model_proto=published.files[1].read_bytes())
            self._pieces.encode("")  # an empty file gets this far
        except RuntimeError as error:
            raise UsageError(f"{published.files[1]} is not a whole SentencePiece model") from error

    def ids(self, name: str) -> Ids:
        """The caption's tokens. SigLIP learnt from lower-case text with no punctuation."""
        text = " ".join(plain_name(name).replace("/", " ").translate(_NO_PUNCTUATION).split())
        letters = unicodedata.normalize("NFD", text)
        unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
        spelling = next(filter(self._can_spell, (text, unaccented)), None)
        if spelling is None:
            raise UsageError(f"`prompt=`: SigLIP cannot spell {name!r:.80}; name it in English")
        ids = self._pieces.encode(_CAPTION.format(spelling))
        if len(ids) >= self._length:
            raise UsageError(f"`prompt=`: {name[:40]!r}... is too long; use 30 words at most")
        return (*ids, *[self._pieces.eos_id()] * (self._length - len(ids)))

    def check_distinct(self, names: Sequence[str]) -> None:
        first: dict[Ids, str] = {}
        for name in names:
            if (other := first.setdefault(self.ids(name), name)) != name:
                raise UsageError(
                    f"`prompt=`: {name!r} repeats {other!r}, since SigLIP reads no punctuation"
                )

    def vectors(self, names: Sequence[str], known: Mapping[str, Tensor]) -> Tensor:
        """(N,C). All pass through float16, so a first run gives what later ones will."""
        found = [known.get(plain_name(name)) for name in names]
        wanted = {row: self.ids(names[row]) for row, vector in enumerate(found) if vector is None}
        of_ids = {ids: self._cached(ids) for ids in wanted.values()}
        missing = [ids for ids, vector in of_ids.items() if vector is None]
        for ids, vector in self._computed(missing) if missing else ():
            of_ids[ids] = vector
            with suppress(OSError):  # read-only is no harm
                write_whole(self._file(ids), vector.numpy().tobytes())
        found = [of_ids[wanted[row]] if row in wanted else own for row, own in enumerate(found)]
        return torch.stack([vector for vector in found if vector is not None]).float()

    def _can_spell(self, text: str) -> bool:
        if not text.isprintable():
            return False
        ids = self._pieces.encode(text)
        return bool(ids) and not any(self._pieces.is_byte(ids) + self._pieces.is_unknown(ids))

    def _file(self, ids: Ids) -> Path:
        key = hashlib.sha256(repr((self._published.fingerprint, ids)).encode()).hexdigest()[:32]
        return cache_directory() / (key + VECTOR_SUFFIX)

    def _cached(self, ids: Ids) -> Tensor | None:
        with suppress(OSError):
            values = np.fromfile(self._file(ids), np.float16)
            if len(values) == self._width and abs(np.linalg.norm(values.astype(float)) - 1) < 0.01:
                return torch.from_numpy(values)
        return None

    def _computed(self, texts: Sequence[Ids]) -> Iterator[tuple[Ids, Tensor]]:
        if len(texts) >= _WORTH_A_NOTE:
            note(f"reading {len(texts):,} new names, this once")
        dtype = FLOAT_TYPES[fastest_training_float(self._device)]
        tower = TextTower(self._published.text_layers(dtype)).to(self._device)
        with progress("Names", len(texts)) as advance:
            for start in range(0, len(texts), _BATCH):
                batch = texts[start : start + _BATCH]
                with torch.no_grad(), products_in(dtype, self._device):
                    vectors = tower(torch.tensor(batch, device=self._device))
                for pair in zip(batch, vectors.half().cpu(), strict=True):
                    yield pair
                    advance()
