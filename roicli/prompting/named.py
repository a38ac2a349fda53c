"""A photo whose boxes are found by a detector and named by SigLIP."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from roicli.errors import InputError
from roicli.inference.encoded import EncodedImage
from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.head import Scores
from roicli.model.resizing import ScaledPhoto
from roicli.ops.boxes import clip, has_area, sizes
from roicli.ops.devices import constant
from roicli.prompting.prompt import Prompt
from roicli.prompting.published import Published
from roicli.prompting.regions import TOKENS, RegionEncoder, grown
from roicli.reading.images import Photo
from roicli.results.class_names import class_numbers

MAX_SCORES = 100_000_000  # boxes times names, in one image
_ASSENT = 0.1  # a share from SigLIP at which a trained class keeps all its score
_CHUNK = 512  # boxes at a time
_DOUBTFUL, _CROP_GROWTH, _CROP_TOKENS = 0.5, 1.7, 196


class Namer:
    """What all photos share. `classes` are those of the detector that finds the boxes.

    `zoom` scales SigLIP's view of a photo, and `crops` asks for a second look at doubtful boxes.
    """

    def __init__(
        self,
        prompt: Prompt,
        classes: tuple[str, ...],
        precision: str,
        device: torch.device,
        zoom: float,
        crops: bool,
    ) -> None:
        self.words, self.crops = prompt.words.to(device), crops
        self.tokens = max(round(TOKENS * zoom**2), 1)
        self.encoder = RegionEncoder(Published(prompt.folder), precision, device)
        numbers = [
            next(filter(None, class_numbers((name, *synonyms), classes)), 0)
            for name, synonyms in zip(prompt.classes, prompt.synonyms, strict=True)
        ]
        self._trained = torch.tensor(numbers, device=device)
        self._is_everyday = torch.tensor(list(map(bool, prompt.synonyms)), device=device)

    def combined(self, named: Tensor, trained: Tensor) -> Tensor:
        """SigLIP's (R,K) shares, with the detector's own for each name that it was trained on.

        Those are lowered only where SigLIP knows the word well and sees something else: to a
        detector of 20 classes, a zebra is a horse.
        """
        assent = torch.where(self._is_everyday, (named / _ASSENT).clamp(max=1).sqrt(), 1)
        shares = torch.where(self._trained > 0, trained[:, self._trained] * assent, named)
        shares[:, 0] = (1 - shares[:, 1:].sum(1)).clamp(min=0)
        return shares


class NamedImage(EncodedImage):
    """Each of the two networks runs when it is first needed: `classify` takes only SigLIP."""

    def __init__(
        self,
        model: FasterRCNN,
        scaled: ScaledPhoto,
        backbone: Callable[[Tensor], Tensor],
        namer: Namer,
        photo: Photo,
    ) -> None:
        self.model, self.device, self.photo_hw = model, namer.encoder.device, scaled.photo_hw
        self.coder = model.coder(scaled.input_hw, scaled.photo_hw, scaled.scale)
        self._namer, self._photo = namer, photo
        self._maps = functools.cache(lambda: backbone(scaled.pixels))
        self._read = functools.cache(lambda: namer.encoder.read(photo.pixels, namer.tokens))

    @property
    def maps(self) -> Tensor:  # type: ignore[override]
        return self._maps()

    def classify(self, boxes: Tensor) -> Scores:
        logits = self._logits(boxes, self._namer.crops)
        return Scores(logits, logits.new_zeros(len(boxes), 1, 4).expand(-1, logits.shape[1], -1))

    def score(self, boxes: Tensor) -> Scores:
        """The detector moves each box and says how well it fits; SigLIP names what is there."""
        found = super().score(boxes)
        rows = torch.arange(len(boxes), device=boxes.device)
        deltas = found.deltas[rows, found.logits[:, 1:].argmax(1) + 1]
        named = self._logits(self.coder.decode(boxes, deltas), crops=False).exp()
        shares = self._namer.combined(named, found.logits.softmax(1))
        logits = (shares + torch.finfo(shares.dtype).tiny).log()
        return Scores(logits, deltas[:, None].expand(-1, logits.shape[1], -1), found.fit)

    def _logits(self, boxes: Tensor, crops: bool) -> Tensor:
        words, encoder = self._namer.words, self._namer.encoder
        if len(boxes) * (names := len(words.discounts)) > MAX_SCORES:
            raise InputError(
                f"{len(boxes):,} boxes times {names:,} names is over the limit "
                f"of {MAX_SCORES:,} scores for one image"
            )
        logits = torch.empty(len(boxes), names + 1, device=self.device)
        shares = boxes / constant(self.photo_hw[::-1] * 2, boxes)
        for start in range(0, len(boxes), _CHUNK):
            chunk = shares[start : start + _CHUNK]
            vectors = encoder(self._read(), chunk)
            if crops:
                doubtful = words.logits(vectors)[:, 1:].amax(1) < math.log(_DOUBTFUL)
                for row in (doubtful & has_area(chunk)).nonzero()[:, 0].tolist():
                    vectors[row] = (vectors[row] + self._from_crop(chunk[row])) / 2
            logits[start : start + _CHUNK] = words.logits(vectors)
        return logits

    def _from_crop(self, box: Tensor) -> Tensor:
        """A box's vector, from a picture of just it and its surroundings."""
        pixels, encoder = self._photo.pixels, self._namer.encoder
        box = box[None] * constant(pixels.size * 2, box)
        window = clip(grown(box, _CROP_GROWTH), pixels.size[::-1])
        window = torch.cat([window[:, :2].floor(), window[:, 2:].ceil()], 1)
        read = encoder.read(pixels.crop(tuple(window[0].tolist())), _CROP_TOKENS)
        inside = (box - window[:, :2].repeat(1, 2)) / sizes(window).repeat(1, 2)
        vector: Tensor = encoder(read, inside)[0]
        return vector
