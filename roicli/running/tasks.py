"""The work on one input. It writes nothing, so it runs the same here and on a cluster."""

import base64
import io
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image

from roicli.detector import Detector
from roicli.errors import InputError, with_flags
from roicli.model.resizing import zoom_for
from roicli.model.spec import STRIDE
from roicli.reading.images import ImageSource, read_image
from roicli.reading.sources import Input
from roicli.results.records import Record, detection_record, proposal_record, to_line
from roicli.results.types import Proposals
from roicli.scene import Scene
from roicli.text import counted
from roicli.writing.drawing import crop_detections, draw_detections, encode_picture, picture_suffix
from roicli.writing.labels import voc_xml, yolo_text

SMALL_BOXES = (
    "some boxes shrink below one feature cell at this --size, so their scores are poor; try --tile"
)


@dataclass
class Outcome:
    """`own_file` is the input's label or feature file. `count` is what the summary adds up."""

    line: bytes = b""
    count: int = 0
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    own_file: bytes | None = None
    drawing: bytes | None = None
    drawn_frame: Image.Image | None = None
    crops: list[tuple[str, bytes]] = field(default_factory=list)


def failure(item: Input, error: object) -> Outcome:
    message = with_flags(error)
    return Outcome(to_line(_identity(item) | {"error": message}), error=message)


def _identity(item: Input) -> Record:
    return {"image": item.name} | (
        {"frame": item.frame.number, "time": item.frame.time} if item.frame else {}
    )


def _source(item: Input) -> ImageSource:
    return item.frame.image if item.frame else item.path or item.data or b""


class Task(ABC):
    noun: str

    def __call__(self, detector: Detector, item: Input) -> Outcome:
        if item.error:
            return failure(item, item.error)
        outcome = Outcome()
        try:
            scene = detector.encode(_source(item))
            proposals = scene.propose(item.rows)
            if item.rows:
                outcome.warnings = _warnings(item, proposals, scene, detector)
            outcome.line = to_line(_identity(item) | self.answer(item, scene, proposals, outcome))
        except InputError as error:
            return failure(item, error)
        except (MemoryError, torch.OutOfMemoryError):
            return failure(item, "out of memory; lower --size or --jobs")
        return outcome

    @abstractmethod
    def answer(self, item: Input, scene: Scene, proposals: Proposals, outcome: Outcome) -> Record:
        """The input's record. Anything else that it yields goes into `outcome`."""


def _warnings(item: Input, proposals: Proposals, scene: Scene, detector: Detector) -> list[str]:
    warnings = []
    if len(skipped := np.flatnonzero(proposals.skipped)):
        warnings.append(
            f"{item.name}: skipped {counted(len(skipped), 'box')} with no area inside the image, "
            f"first row {skipped[0]} of {proposals.origin}"
        )
    sides = (proposals.boxes[:, 2:] - proposals.boxes[:, :2]).min(1)
    zoom = zoom_for((scene.height, scene.width), detector.preprocessing)
    if zoom < 1 and not detector.tile and ((sides > 0) & (sides * zoom < STRIDE)).any():
        warnings.append(SMALL_BOXES)
    return warnings


class ProposeTask(Task):
    noun = "box"

    def answer(self, item: Input, scene: Scene, proposals: Proposals, outcome: Outcome) -> Record:
        outcome.count = len(proposals.boxes)
        return proposal_record(proposals, scene.width, scene.height)


@dataclass(frozen=True)
class DetectTask(Task):
    raw: bool = False
    draw: bool = False
    crops: bool = False
    label_format: str | None = None
    noun = "detection"

    def answer(self, item: Input, scene: Scene, proposals: Proposals, outcome: Outcome) -> Record:
        result = scene.detect(proposals)
        outcome.count = len(found := result.detections)
        if self.label_format:
            outcome.own_file = (
                voc_xml(result, item.relative.name)
                if self.label_format == "voc"
                else yolo_text(result)
            )
        if self.draw or self.crops:
            photo, suffix = read_image(_source(item)).pixels, picture_suffix(item.relative.suffix)
            if self.crops:
                outcome.crops = [
                    (name + suffix, encode_picture(crop, suffix))
                    for name, crop in crop_detections(photo, found)
                ]
            if self.draw and item.frame:
                outcome.drawn_frame = draw_detections(photo, found)
            elif self.draw:
                outcome.drawing = encode_picture(draw_detections(photo, found), suffix)
        return detection_record(result, self.raw)


@dataclass(frozen=True)
class FeaturesTask(Task):
    layer: str = "fc7"
    of_detections: bool = False
    tsv: bool = False
    noun = "vector"

    def answer(self, item: Input, scene: Scene, proposals: Proposals, outcome: Outcome) -> Record:
        arrays: Record = {}
        if self.of_detections:
            found = scene.detect(proposals).detections
            proposals = Proposals(proposals.origin, found.boxes, found.boxes)
            arrays = {"labels": found.labels, "scores": found.scores, "indices": found.indices}
        features = scene.features(proposals, layer=self.layer)
        outcome.count = len(features.boxes)
        record: Record = {"width": scene.width, "height": scene.height, "count": outcome.count}
        if self.tsv:
            packed = {
                key: base64.b64encode(getattr(features, key).astype("<f4").tobytes()).decode()
                for key in ("boxes", "features")
            }
            return record | packed
        stream = io.BytesIO()
        np.savez(stream, **vars(features), **arrays)
        outcome.own_file = stream.getvalue()
        return record
