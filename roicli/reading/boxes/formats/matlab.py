"""MATLAB: one matrix, EdgeBoxes' `bbs`, or selective search's cell array."""

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.matrices import bare_file, bare_rows
from roicli.reading.boxes.opening import Content, Variables
from roicli.reading.boxes.rows import BoxFile, by_name


def claims(file: Content) -> bool:
    return isinstance(file.data, Variables)


def read(file: Content) -> BoxFile:
    variables, origin = file.data.by_name, file.origin
    name = next(
        (n for n in variables if n.lower() in ("boxes", "bbs") or len(variables) == 1), None
    )
    if name is None:
        raise InputError(
            f"{origin}: no variable called boxes among {', '.join(variables) or 'none'}"
        )
    boxes = variables[name]
    if boxes.dtype != object:
        box_format = file.box_format or ("edgeboxes" if name == "bbs" else None)
        return bare_file(boxes, origin, box_format, score=variables.get("scores"))
    # A cell array is selective search's collection, with MATLAB's order and counting.
    images = [bare_rows(cell, origin, file.box_format or "matlab") for cell in boxes.ravel()]
    if "images" not in variables:
        return BoxFile(in_order=images)
    names = [str(np.squeeze(cell)).strip() for cell in variables["images"].ravel()]
    if len(names) != len(images):
        raise InputError(f"{origin}: {len(names)} images, but boxes for {len(images)}")
    return BoxFile(by_image=by_name(zip(names, images, strict=True)))
