"""Roboflow's predictions, whose x and y are the box's centre in pixels."""

from typing import Any

from roicli.errors import InputError
from roicli.reading.boxes.fields import IMAGE_FIELDS, Item, first_present, plain_keys, stated_size
from roicli.reading.boxes.items import named_file, shape_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile, BoxRows, by_name

_BOX = ("x", "y", "width", "height")


def claims(file: Content) -> bool:
    """An answer of its API, a list or mapping of them, or only the list of predictions."""
    first = next(iter(file.objects), {})
    answers = [first, *list(first.values())[:1]]
    return any(map(_is_answer, answers)) or _is_marked_prediction(first)


def read(file: Content) -> BoxFile:
    answers, origin = file.objects, file.origin
    if _is_marked_prediction(answers[0]):
        return named_file([_item(one) for one in answers], origin, "cxcywh")
    if not _is_answer(answers[0]):
        if len(answers) == 1 and "predictions" not in answers[0]:
            return BoxFile(by_image={name: _rows(one, origin) for name, one in answers[0].items()})
        answers = [output | output["predictions"] for output in answers]  # a workflow wraps them
    names = [_image(answer) for answer in answers]
    rows = [_rows(answer, origin) for answer in answers]
    if len(answers) == 1:
        return BoxFile(by_image={names[0]: rows[0]}) if names[0] else BoxFile(rows[0])
    if not any(names):
        return BoxFile(in_order=rows)
    # An answer names its image only inside its predictions, so an empty one cannot.
    if any(answer["predictions"] and not name for answer, name in zip(answers, names, strict=True)):
        raise InputError(f"{origin}: some of its predictions name their image and some do not")
    entries = ((name, own) for name, own in zip(names, rows, strict=True) if name)
    return BoxFile(by_image=by_name(entries), sparse=not all(names))


def _is_answer(value: Any) -> bool:
    found = value.get("predictions") if isinstance(value, dict) else None
    return isinstance(found, list) and all(
        isinstance(one, dict) and {*_BOX, "confidence"} <= one.keys() for one in found[:1]
    )


def _is_marked_prediction(entry: dict[str, Any]) -> bool:
    """Without one of these marks, x and y could be anyone's top left corner."""
    return set(_BOX) <= entry.keys() and ("detection_id" in entry or "prediction_type" in entry)


def _image(answer: dict[str, Any]) -> str | None:
    for owner in (answer, *answer["predictions"][:1]):
        names = {key: value for key, value in plain_keys(owner).items() if isinstance(value, str)}
        if name := first_present(names, IMAGE_FIELDS):
            return str(name)
    return None


def _rows(answer: dict[str, Any], origin: str) -> BoxRows:
    image = answer.get("image")
    rows = shape_rows(answer["predictions"], _item, origin, "cxcywh")
    return rows.sized(stated_size(image) if isinstance(image, dict) else None)


def _item(prediction: dict[str, Any]) -> Item:
    return {"id": first_present(prediction, ("tracker_id", "detection_id"))} | plain_keys(
        prediction
    )
