"""python -m roicli.training.naming DATA SPLIT OBJECTS: remakes `prompting/shipped.safetensors`.

OBJECTS holds another detector's labelled boxes for the same photos, which add to DATA's classes.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from roicli.ops.boxes import nms, sizes
from roicli.prompting.prompt import Prompt, Words
from roicli.prompting.published import Published
from roicli.prompting.regions import RegionEncoder, corrected
from roicli.prompting.shipped import Shipped
from roicli.prompting.texts import Texts
from roicli.prompting.vocabulary import things
from roicli.reading.boxes import BoxRows
from roicli.reading.datasets.load import load_dataset, rows_by_example
from roicli.reading.examples import Dataset
from roicli.reading.images import read_named_image
from roicli.results.class_names import match_classes
from roicli.speed.hardware import fastest_training_float

_CPU = torch.device("cpu")
_PHOTOS, _LEAST_SCORE, _LEAST_SIDE, _SAME_OBJECT_IOU = 1000, 0.75, 26, 0.7
_STEPS, _BATCH, _RATE = 300, 96, 3e-4
_DECAY = 0.02  # of the correction at each step: it has to stay small to suit names it never saw
_BALANCE = 0.3  # 0 draws all boxes alike, and 1 all classes


class Labelled(NamedTuple):
    """A photo's boxes, in shares of its size."""

    path: Path
    boxes: Tensor
    names: list[str]


def labelled_photos(dataset: Dataset, objects: Path) -> list[Labelled]:
    """The dataset's boxes, and the other detector's sure ones of classes that it lacks."""
    entries = rows_by_example(dataset, objects, None, "proposals")
    found = [rows if isinstance(rows, BoxRows) else BoxRows(str(objects)) for rows in entries]
    others = {extra["label"] for rows in found for extra in rows.extras or ()} & things().keys()
    spelled = list(match_classes(dataset.classes, others, {})[0].values())
    others -= set(spelled)
    photos = []
    for example, rows in zip(dataset.examples, found, strict=True):
        own = zip(example.boxes.tolist(), example.labels, strict=True)
        listed = [(box, spelled[label - 1], 2.0) for box, label in own] + [
            (box, extra["label"], extra["score"])
            for box, extra in zip(rows.values.tolist(), rows.extras or (), strict=False)
            if extra["label"] in others and extra["score"] > _LEAST_SCORE
        ]
        listed = [row for row in listed if sizes(torch.tensor(row[0])).prod() > _LEAST_SIDE**2]
        if listed:
            boxes = torch.tensor([box for box, _, _ in listed])
            kept = nms(boxes, torch.tensor([score for _, _, score in listed]), _SAME_OBJECT_IOU)
            shares = boxes[kept] / torch.tensor([example.width, example.height] * 2)
            photos.append(Labelled(example.path, shares, [listed[row][1] for row in kept]))
    return photos


def most_varied(photos: Sequence[Labelled], count: int) -> list[Labelled]:
    """Each next photo is the one with most of the classes that are still rare."""
    names = sorted({name for photo in photos for name in photo.names})
    holds = torch.tensor([[name in photo.names for name in names] for photo in photos]).float()
    seen, chosen = torch.zeros(len(names)), []
    for _ in range(min(count, len(photos))):
        best = int((holds @ (1 / (seen + 3))).argmax())
        seen += holds[best]
        holds[best] = 0
        chosen.append(photos[best])
    return chosen


def fit_correction(vectors: Tensor, labels: Tensor, words: Words) -> Tensor:
    """The (C,C+1) linear change of boxes' vectors under which `words` best give their labels."""
    centre = vectors.mean(0)
    change = torch.zeros(len(centre), len(centre) + 1, requires_grad=True)
    optimiser = torch.optim.AdamW([change], _RATE, weight_decay=_DECAY / _RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, _STEPS)
    chances, generator = labels.bincount()[labels] ** -_BALANCE, torch.Generator().manual_seed(0)
    for _ in range(_STEPS):
        rows = torch.multinomial(chances, _BATCH, replacement=True, generator=generator)
        logits = words.logits(centre + corrected(vectors[rows] - centre, change))
        # Without the rivals: no box is labelled with one, so they would only ever be pushed away.
        functional.cross_entropy(logits[:, 1:], labels[rows] - 1).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    correction = change.detach()
    correction[:, -1] -= correction[:, :-1] @ centre
    return correction


def save_shipped(published: Published, vectors: Tensor, names: Sequence[str]) -> None:
    """From boxes' uncorrected `vectors` and the name of each."""
    prompt = Prompt.of(sorted(set(names)), None, _CPU)
    labels = torch.tensor([prompt.classes.index(name) for name in names])
    of_words = Texts(published, _CPU).vectors(list(things()), {})
    correction = fit_correction(vectors, labels, prompt.words)
    Shipped(dict(zip(things(), of_words, strict=True)), correction).save(published.fingerprint)


def main(data: str, split: str, objects: str) -> None:
    photos = most_varied(
        labelled_photos(load_dataset(Path(data), split, ()), Path(objects)), _PHOTOS
    )
    published = Published(None)
    encoder = RegionEncoder(published, fastest_training_float(_CPU), _CPU)
    encoder.correction = None
    vectors = [encoder(encoder.read(read_named_image(p.path).pixels), p.boxes) for p in photos]
    save_shipped(published, torch.cat(vectors), [name for p in photos for name in p.names])


if __name__ == "__main__":
    main(*sys.argv[1:])
