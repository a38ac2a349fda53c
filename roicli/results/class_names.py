"""Which of a model's class names and a dataset's mean the same thing."""

from collections.abc import Collection, Mapping

from roicli.errors import UsageError

_VOC_TO_COCO = {
    "aeroplane": "airplane", "diningtable": "dining table", "motorbike": "motorcycle",
    "pottedplant": "potted plant", "sofa": "couch", "tvmonitor": "tv",
}  # fmt: skip
_OTHER_SPELLING = _VOC_TO_COCO | {coco: voc for voc, coco in _VOC_TO_COCO.items()}


def match_classes(
    predicted: Collection[str], labelled: Collection[str], class_map: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The name that each predicted class, and each labelled one, goes by in a comparison.

    `class_map` renames a predicted class, or else a labelled one. Giving several classes one name
    merges them.
    """
    for old in class_map:
        if old not in predicted and old not in labelled:
            raise UsageError(f"`class_map=`: neither the detections nor the labels have {old!r}")
    of_labelled = {
        name: name if name in predicted else class_map.get(name, name) for name in labelled
    }
    of_predicted = {name: class_map.get(name, name) for name in predicted}
    targets, sources = set(of_labelled.values()), set(of_predicted.values())
    for old, new in class_map.items():
        if new not in (targets if old in predicted else sources):
            side = "labels" if old in predicted else "detections"
            raise UsageError(f"`class_map=` turns {old!r} into {new!r}, which the {side} lack")
    unmatched = {name.casefold().replace("_", " "): name for name in targets - sources}
    for name in of_predicted.keys() - class_map.keys() - targets:
        spelling = _OTHER_SPELLING.get(name.casefold().replace("_", " "), "")
        of_predicted[name] = unmatched.get(spelling, name)
    return of_predicted, of_labelled
