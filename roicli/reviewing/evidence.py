"""All that the network says of one image. It needs the boxes but not their classes.

Beside the labelled boxes and some candidates for more, it looks at two spoilt copies of each box.
Those show what a mistake would look like in this very dataset.
"""

import hashlib
import zlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from roicli import reporting
from roicli.cache import REVIEW_SUFFIX, cache_directory
from roicli.errors import InputError, UsageError
from roicli.files import replacing
from roicli.ops.boxes import area, clip, iou, nms, paired_overlaps, sizes
from roicli.reading.examples import Dataset, Example
from roicli.results.types import Proposals
from roicli.running.model import LoadedModel, file_digest
from roicli.scene import Scene
from roicli.speed.hardware import int8_weight_limit

MOST_BOXES = 5000  # in one image, where every pair is compared
_TRIES = 16  # random copies of a box, of which the best is kept
_VECTOR_STEP = 1 / 24  # each channel has unit variance
_LOOSE_IOU = (0.35, 0.7)


class Regions(NamedTuple):
    """R boxes, where the head would move them, and the logit of how well they fit an object."""

    boxes: Tensor  # (R,4)
    fit: Tensor
    moved: Tensor  # (R,4), after two passes
    moved_fit: Tensor
    vectors: Tensor  # (R,D), at a byte a value, as they are nearly all of the memory

    def where(self, rows: Tensor | slice) -> "Regions":
        return Regions(*(column[rows] for column in self))


class Evidence(NamedTuple):
    """Four `parts` of rows: `labelled` boxes, as many shaken, as many strayed, and candidates."""

    regions: Regions
    labelled: int

    def parts(self) -> list[slice]:
        starts = [part * self.labelled for part in range(4)]
        return list(map(slice, starts, [*starts[1:], None]))


def gather_evidence(
    dataset: Dataset, model: LoadedModel, cache: bool, jobs: int | None
) -> list[Evidence | None]:
    """None for an image that failed."""
    detector = model.detector
    if "mean" not in detector.model.head.feature_layers:
        raise UsageError("`weights=` must be dinov2, or weights that were trained from it")
    store = _Store(model) if cache else None

    def of_image(example: Example) -> Evidence | InputError:
        try:
            if len(example.boxes) > MOST_BOXES:
                raise InputError(f"{len(example.boxes):,} boxes; the limit is {MOST_BOXES:,}")
            path = store.path(example) if store else None
            if (regions := _stored(path)) is None:
                boxes = torch.tensor(example.boxes).float()
                regions = look_at(detector.encode(example.path), boxes)
                _store(path, regions)
            return Evidence(regions, len(example.boxes))
        except (InputError, OSError) as error:
            return InputError(f"{example.path}: {getattr(error, 'strerror', error)}")

    found: list[Evidence | None] = []
    with reporting.progress("Images", len(dataset.examples)) as advance:
        for own in detector.map(of_image, dataset.examples, jobs):
            if isinstance(own, InputError):
                reporting.error(str(own))
            found.append(None if isinstance(own, InputError) else own)
            advance()
    return found


def look_at(scene: Scene, boxes: Tensor) -> Regions:
    """The rows of an `Evidence`."""
    image_hw = scene.height, scene.width
    random = torch.Generator().manual_seed(zlib.crc32(boxes.numpy().tobytes()))
    proposals = torch.from_numpy(scene.propose().boxes[: 100 + 8 * len(boxes)]).float()
    candidates, fit = _regressed(scene, proposals)
    candidates = candidates[nms(candidates, fit, 0.6)[: 24 + 4 * len(boxes)]]
    copies = _shaken(boxes, image_hw, random), _strayed(boxes, image_hw, random)
    rows = torch.cat([boxes, *copies, candidates])
    once, fit = _regressed(scene, rows)
    twice, moved_fit = _regressed(scene, once)
    vectors = torch.from_numpy(scene.features(_given(rows), layer="mean").features)
    in_steps = (vectors / _VECTOR_STEP).round().clamp(-127, 127).to(torch.int8)
    return Regions(rows, fit, twice, moved_fit, in_steps)


def _given(boxes: Tensor) -> Proposals:
    return Proposals("review", boxes.double().numpy(), boxes.double().numpy())


def _regressed(scene: Scene, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Where the head moves each box, and the fit of the box as it was."""
    regions = scene.score(_given(boxes)).regions
    moved = clip(torch.from_numpy(regions.boxes[:, 0]).float(), (scene.height, scene.width))
    moved = torch.where((sizes(moved) >= 1).all(1, keepdim=True), moved, boxes)
    return moved, torch.from_numpy(regions.fit).float().logit(eps=1e-3)


def _shaken(boxes: Tensor, image_hw: tuple[int, int], random: torch.Generator) -> Tensor:
    """Each box with its sides moved so far that it is loose."""
    steps = torch.randn(_TRIES, *boxes.shape, generator=random).clamp(-2, 2) / 5
    options = clip(boxes + steps * sizes(boxes).repeat(1, 2), image_hw)
    wanted = torch.empty(len(boxes)).uniform_(*_LOOSE_IOU, generator=random)
    reached, _ = paired_overlaps(options.flatten(0, 1), boxes.repeat(_TRIES, 1))
    nearest = (reached.view(_TRIES, len(boxes)) - wanted).abs().argmin(0)
    return options[nearest, torch.arange(len(boxes))]


def _strayed(boxes: Tensor, image_hw: tuple[int, int], random: torch.Generator) -> Tensor:
    """Each box at another place, as clear of all the boxes as a few tries can find."""
    room = torch.tensor(image_hw[::-1]) - sizes(boxes)
    starts = torch.rand(_TRIES, len(boxes), 2, generator=random) * room
    options = torch.cat([starts, starts + sizes(boxes)], 2)
    covered = torch.stack([share_inside(own, boxes).sum(1) for own in options])
    return options[covered.argmin(0), torch.arange(len(boxes))]


def share_inside(rows: Tensor, columns: Tensor) -> Tensor:
    """(N,M): how much of each of the `rows` lies inside each of the `columns`."""
    overlaps, own = iou(rows, columns), area(rows)[:, None]
    return overlaps / (1 + overlaps) * (own + area(columns)) / own.clamp(min=1e-9)


class _Store:
    """Names a file by the image's bytes, its boxes, the model and this code: it cannot go stale."""

    def __init__(self, model: LoadedModel) -> None:
        code = version("roicli"), file_digest(Path(__file__))
        self._identity = repr((model.settings(), int8_weight_limit(), code))

    def path(self, example: Example) -> Path:
        key = hashlib.sha256(f"{self._identity}{file_digest(example.path)}".encode())
        key.update(example.boxes.tobytes())
        return cache_directory() / f"{key.hexdigest()[:32]}{REVIEW_SUFFIX}"


def _stored(path: Path | None) -> Regions | None:
    with suppress(OSError, SafetensorError, TypeError):
        return Regions(**load(path.read_bytes())) if path else None
    return None


def _store(path: Path | None, regions: Regions) -> None:
    if path:
        with suppress(OSError), replacing(path) as temporary:  # a full disk costs only time
            temporary.write_bytes(save(regions._asdict()))
