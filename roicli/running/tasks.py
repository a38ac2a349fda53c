"""The work on one input. It writes nothing, so it runs the same here and on a cluster."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from roicli.detector import Detector
from roicli.errors import InputError, with_flags
from roicli.inference.tiles import TILE_SIDE
from roicli.model.resizing import zoom_for
from roicli.reading.images import ImageSource, read_image
from roicli.reading.names import is_video_name
from roicli.reading.sources import Input
from roicli.results.drawing import crop_detections, encode_picture, picture_suffix
from roicli.results.records import Record, detection_record, proposal_record, score_record, to_line
from roicli.results.scored import TOP
from roicli.results.types import Array, Proposals, Result
from roicli.scene import Scene
from roicli.text import counted
from roicli.writing.features import base64_floats, source_columns
from roicli.writing.formats import DETECTION_FORMATS, FEATURE_FORMATS, Format

_USEFUL_SHRINK = 1.5  # below this, tiles would show an image at much the same scale
_SEVERE_SHRINK = 12  # a 100-megapixel photo gets more at the default size, and a phone's less


@dataclass
class Outcome:
    """What came of one input: its record as a `line`, and the files to write for it.

    `image_file` holds its labels or features. `count` is what the summary adds up. `advice` is a
    warning that a run gives only once. `unknown_labels` has one for each box that cannot be judged.
    """

    line: bytes = b""
    count: int = 0
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    advice: str | None = None
    unknown_labels: list[str] = field(default_factory=list)
    image_file: bytes | None = None
    drawing: bytes | None = None
    drawn_frame: Image.Image | None = None
    crops: list[tuple[str, bytes]] = field(default_factory=list)


def failure(item: Input, error: object) -> Outcome:
    message = with_flags(error)
    return Outcome(to_line(_identity(item) | {"error": message}), error=message)


def _identity(item: Input) -> Record:
    identity: Record = {"image": item.name}
    if frame := item.frame:
        identity |= {"frame": frame.number} | ({} if frame.time is None else {"time": frame.time})
    return identity


def _source(item: Input) -> ImageSource:
    return (item.frame and item.frame.image) or item.path or item.data or b""


class Task(ABC):
    """What a command does with each input. `noun` is what its summary counts."""

    noun: str

    def settings(self) -> dict[str, Any]:
        """What a resumed run must share."""
        return {"command": self.noun}

    def __call__(self, detector: Detector, item: Input) -> Outcome:
        if item.error:
            return failure(item, item.error)
        outcome = Outcome()
        try:
            scene = detector.encode(_source(item))
            given = scene.propose(item.rows) if item.rows else None
            outcome.warnings = _skipped_boxes(item, given)
            outcome.advice = _tile_advice(item, given, scene, detector)
            outcome.line = to_line(_identity(item) | self.answer(item, scene, given, outcome))
        except InputError as error:
            return failure(item, error)
        except (MemoryError, torch.OutOfMemoryError):
            return failure(item, "out of memory; lower `size=` or `jobs=`")
        return outcome

    @abstractmethod
    def answer(
        self, item: Input, scene: Scene, given: Proposals | None, outcome: Outcome
    ) -> Record:
        """The record, for the `given` boxes or else the RPN's. All else goes into `outcome`."""


def _skipped_boxes(item: Input, proposals: Proposals | None) -> list[str]:
    if not proposals or not len(skipped := np.flatnonzero(proposals.skipped)):
        return []
    return [
        f"{item.name}: skipped {counted(len(skipped), 'box')} with no area inside the image, "
        f"first row {skipped[0]} of {proposals.origin}"
    ]


def _tile_advice(
    item: Input, proposals: Proposals | None, scene: Scene, detector: Detector
) -> str | None:
    """Only where full-resolution tiles would show what the scaled image has lost."""
    shrink = 1 / zoom_for((scene.height, scene.width), detector.preprocessing)
    if detector.tile or shrink < _USEFUL_SHRINK:
        return None
    if not proposals:
        if shrink < _SEVERE_SHRINK:
            return None
        return (
            f"{item.name} is shrunk {shrink:.0f} times, so objects under "
            f"{detector.stride * shrink:.0f} pixels are missed; try `tile=True`"
        )
    sides = proposals.boxes[:, 2:] - proposals.boxes[:, :2]
    is_lost = sides.min(1) < detector.stride * shrink
    shows_in_a_tile = (sides.min(1) >= detector.stride / 2) & (sides.max(1) <= TILE_SIDE)
    if not (is_lost & shows_in_a_tile).any():
        return None
    return (
        "some boxes shrink below one feature cell at this `size=`, so their scores are poor; "
        "try `tile=True`"
    )


class ProposeTask(Task):
    """Gives the RPN's boxes."""

    noun = "box"

    def answer(
        self, item: Input, scene: Scene, given: Proposals | None, outcome: Outcome
    ) -> Record:
        proposals = scene.propose(given)
        outcome.count = len(proposals.boxes)
        return proposal_record(proposals, scene.width, scene.height)


@dataclass(frozen=True)
class DetectTask(Task):
    """Scores the proposals, and draws or crops the detections."""

    format: Format[Result] = DETECTION_FORMATS[0]
    raw: bool = False
    draw: bool = False
    crops: bool = False
    noun = "detection"

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"raw": self.raw, "crops": self.crops}

    def answer(
        self, item: Input, scene: Scene, given: Proposals | None, outcome: Outcome
    ) -> Record:
        result = scene.detect(given)
        outcome.count = len(found := result.detections)
        if self.format.image_file:
            outcome.image_file = self.format.image_file(result, item.relative.name)
        if self.draw or self.crops:
            photo, suffix = read_image(_source(item)).pixels, picture_suffix(item.relative.suffix)
            if self.crops:
                outcome.crops = [
                    (name + suffix, encode_picture(crop, suffix))
                    for name, crop in crop_detections(photo, found)
                ]
            if self.draw:
                _keep_drawing(result.drawn_on(photo), item, outcome)
        return detection_record(result, self.raw)


@dataclass(frozen=True)
class ScoreTask(Task):
    """Gives each of the user's boxes its `top` classes."""

    top: int = TOP
    draw: bool = False
    noun = "box"

    def settings(self) -> dict[str, Any]:
        return {"command": "score", "top": self.top}

    def answer(
        self, item: Input, scene: Scene, given: Proposals | None, outcome: Outcome
    ) -> Record:
        scored = scene.score(given)
        outcome.count = len(scored.detections)
        own = zip(scored.source_labels, scored.source_class_ids, strict=True)
        outcome.unknown_labels = [str(name) for name, k in own if name is not None and not k]
        if self.draw:
            _keep_drawing(scored.drawn_on(read_image(_source(item)).pixels), item, outcome)
        return score_record(scored, self.top)


def _keep_drawing(drawn: Image.Image, item: Input, outcome: Outcome) -> None:
    if is_video_name(item.name):
        outcome.drawn_frame = drawn
    else:
        outcome.drawing = encode_picture(drawn, picture_suffix(item.relative.suffix))


@dataclass(frozen=True)
class FeaturesTask(Task):
    """Takes a feature vector for each proposal, or for each final detection."""

    format: Format[dict[str, Array]] = FEATURE_FORMATS[0]
    layer: str | None = None
    of_detections: bool = False
    noun = "vector"

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"layer": self.layer, "of_detections": self.of_detections}

    def answer(
        self, item: Input, scene: Scene, given: Proposals | None, outcome: Outcome
    ) -> Record:
        arrays, proposals = source_columns(given) if given else {}, given
        if self.of_detections:
            found = scene.detect(given).detections
            proposals = Proposals("detections", found.boxes, found.boxes)
            arrays = {name: column[found.indices] for name, column in arrays.items()}
            arrays |= {"labels": found.labels, "scores": found.scores, "indices": found.indices}
        arrays = vars(scene.features(proposals, layer=self.layer)) | arrays
        outcome.count = len(arrays["boxes"])
        record: Record = {"width": scene.width, "height": scene.height, "count": outcome.count}
        if not self.format.image_file:
            return record | {name: base64_floats(arrays[name]) for name in ("boxes", "features")}
        outcome.image_file = self.format.image_file(arrays, item.relative.name)
        return record
