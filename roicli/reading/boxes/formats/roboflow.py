"""Roboflow's predictions, whose x and y are the box's centre in pixels."""

import os
from pathlib import PureWindowsPath
from typing import Any

from roicli.errors import InputError
from roicli.reading.boxes.fields import IMAGE_FIELDS, Item, first_present, plain_keys, stated_size
from roicli.reading.boxes.items import named_file, shape_rows
from roicli.reading.boxes.opening import Content
from roicli.reading.boxes.rows import BoxFile, BoxRows, by_name

_BOX = ("x", "y", "width", "height")
_MARKS = (("detection_id",), ("prediction_type",), ("class", "class_id", "confidence"))


def claims(file: Content) -> bool:
    """An answer of its API, a list or mapping of them, or only the list of predictions."""
    first = next(iter(_outputs(file)), {})
    if _is_marked_prediction(first):
        return not file.box_format
    return any(map(_is_answer, [first, *first.values()]))


def read(file: Content) -> BoxFile:
    outputs, origin = _outputs(file), file.origin
    if _is_marked_prediction(outputs[0]):
        return named_file([_item(one) for one in outputs], origin, "cxcywh")
    if outputs == [file.data] and not any(key.endswith("predictions") for key in file.data):
        return BoxFile(by_image={name: _rows(one, origin) for name, one in file.data.items()})
    answers = [_unwrapped(output, origin) for output in outputs]
    names = [_image(answer) for answer in answers]
    rows = [_rows(answer, origin) for answer in answers]
    if len(answers) == 1:
        return _of_one_image(names[0], rows[0])
    if not any(names):
        return BoxFile(in_order=rows)
    # An answer names its image only inside its predictions, so an empty one cannot.
    if any(answer["predictions"] and not name for answer, name in zip(answers, names, strict=True)):
        raise InputError(f"{origin}: some of its predictions name their image and some do not")
    entries = ((name, own) for name, own in zip(names, rows, strict=True) if name)
    return BoxFile(by_image=by_name(entries), sparse=not all(names))


def _outputs(file: Content) -> list[dict[str, Any]]:
    """The file's objects, which a workflow's server lists under `outputs`."""
    listed = file.objects[0].get("outputs") if len(file.objects) == 1 else None
    is_wrapped = isinstance(listed, list) and all(isinstance(one, dict) for one in listed)
    return list(listed or ()) if is_wrapped else file.objects


def _unwrapped(output: dict[str, Any], origin: str) -> dict[str, Any]:
    """A workflow puts each model's answer under a name of its own."""
    keys = [key for key, value in output.items() if _is_answer(value)]
    if len(keys) > 1:
        raise InputError(f"{origin}: both {keys[0]} and {keys[1]} hold predictions; keep one")
    return output | output[keys[0]] if keys else output


def _of_one_image(path: str | None, rows: BoxRows) -> BoxFile:
    """The path is that of the machine that asked. If it leads nowhere, the file's name will do."""
    if path is None:
        return BoxFile(rows)
    return BoxFile(by_image={path if os.path.exists(path) else PureWindowsPath(path).name: rows})


def _is_answer(value: Any) -> bool:
    found = value.get("predictions") if isinstance(value, dict) else None
    return isinstance(found, list) and all(
        isinstance(one, dict) and {*_BOX, "confidence"} <= one.keys() for one in found[:1]
    )


def _is_marked_prediction(entry: dict[str, Any]) -> bool:
    """Without one of these marks, x and y could be anyone's top left corner."""
    return any(entry.keys() >= {*_BOX, *marks} for marks in _MARKS)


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
