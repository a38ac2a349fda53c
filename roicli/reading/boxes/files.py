"""The table of formats, and reading a box file by it."""

from pathlib import Path
from typing import Protocol

from roicli.errors import InputError
from roicli.reading.boxes.formats import (
    bare,
    coco,
    createml,
    cvat,
    detectron,
    kitti,
    label_studio,
    labelme,
    matlab,
    mot,
    named,
    open_images,
    records,
    roboflow,
    score_first,
    voc,
    yolo,
)
from roicli.reading.boxes.opening import Content, Use, open_file
from roicli.reading.boxes.rows import BoxFile
from roicli.reading.boxes.shapes import GARBLED, explain
from roicli.reading.boxes.yolo_project import YoloProject


class Format(Protocol):
    """A module of `formats/`."""

    def claims(self, file: Content) -> bool:
        """Whether the file is in this format. A claimed file is read or refused, not passed on."""

    def read(self, file: Content) -> BoxFile: ...


# The first that claims a file reads it. A tool's format goes by marks that only its files have, and
# the last three take whatever has their shape.
FORMATS: dict[str, Format] = {
    "PASCAL VOC": voc,
    "CVAT": cvat,
    "COCO": coco,
    "labelme": labelme,
    "Label Studio": label_studio,
    "CreateML": createml,
    "Roboflow": roboflow,
    "detectron2": detectron,
    "MATLAB": matlab,
    "Open Images": open_images,
    "KITTI": kitti,
    "MOT": mot,
    "YOLO": yolo,
    "a label and a score before each box": score_first,
    "records of images": records,
    "named columns": named,
    "bare numbers": bare,
}


def read_box_file(
    path: Path,
    box_format: str | None = None,
    use: Use = "proposals",
    project: YoloProject | None = None,
) -> BoxFile:
    try:
        return _read(Content(open_file(path), str(path), box_format, use, project))
    except RecursionError:
        raise InputError(f"{path}: nested too deeply to be a list of boxes") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error


def _read(file: Content) -> BoxFile:
    for name, module in FORMATS.items():
        if module.claims(file):
            try:
                return module.read(file)
            except GARBLED as error:
                raise InputError(
                    f"{file.origin}: read as {name}, an entry {explain(error)}"
                ) from error
    raise InputError(f"{file.origin}: holds no list of boxes in a format that roicli knows")
