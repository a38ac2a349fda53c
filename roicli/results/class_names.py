"""Which of a model's class names and a dataset's mean the same thing."""

import functools
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from roicli.errors import UsageError

_VOC_TO_COCO = {
    "aeroplane": "airplane", "diningtable": "dining table", "motorbike": "motorcycle",
    "pottedplant": "potted plant", "sofa": "couch", "tvmonitor": "tv",
}  # fmt: skip
_OTHER_SPELLING = _VOC_TO_COCO | {coco: voc for voc, coco in _VOC_TO_COCO.items()}


def plain_name(name: object) -> str:
    """A name without what people vary freely: letter case, spacing, underscores and hyphens."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return " ".join(text.replace("_", " ").replace("-", " ").split())


def class_numbers(labels: Iterable[object], classes: tuple[str, ...]) -> list[int]:
    """Each label's place in `classes`, in any spelling. The background's 0 stands for none."""
    exact, loose = _numbers(classes)
    return [
        0 if label is None else exact.get(str(label)) or loose.get(plain_name(label), 0)
        for label in labels
    ]


@functools.lru_cache(4)
def _numbers(classes: tuple[str, ...]) -> tuple[dict[str, int], dict[str, int]]:
    exact = {name: number for number, name in enumerate(classes) if number}
    plain = {plain_name(name): number for name, number in exact.items()}
    other = {_OTHER_SPELLING[name]: plain[name] for name in plain.keys() & _OTHER_SPELLING.keys()}
    return exact, other | plain


def match_classes(
    predicted: Collection[str], labelled: Collection[str], class_map: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The name that each predicted class, and each labelled one, goes by in a comparison.

    `class_map` renames a class on whichever side has it. Giving several classes one name merges
    them.
    """
    of_labelled = {name: class_map.get(name, name) for name in labelled}
    targets = set(of_labelled.values())
    # A label that the detector itself spells so needs no other spelling.
    unmatched = {plain_name(name): name for name in targets.difference(predicted)}

    def as_labelled(name: str) -> str:
        spelling = _OTHER_SPELLING.get(plain_name(name), "")
        return name if name in targets else unmatched.get(spelling, name)

    of_predicted = {name: as_labelled(class_map.get(name, name)) for name in predicted}
    sources = set(of_predicted.values())
    for old, new in class_map.items():
        if old not in predicted and old not in labelled:
            raise UsageError(f"`class_map=`: neither the detector nor the labels have {old!r}")
        if class_map.get(new, new) != new:
            raise UsageError(f"`class_map=` has {new!r} both as a new name and as an old one")
        if as_labelled(new) not in sources & targets:
            side = "the detector" if new in targets else "the labels"
            raise UsageError(
                f"`class_map=` turns {old!r} into {new!r}, which is no class of {side}"
            )
    return of_predicted, of_labelled
