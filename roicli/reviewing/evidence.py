"""All that the network says of one image. It needs the boxes but not their classes.

Beside the labelled boxes and some candidates for more, it looks at two spoilt copies of each box.
Those show what a mistake would look like in this very dataset.
"""

import hashlib
import math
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
from roicli.inference.encoded import EncodedImage
from roicli.ops.boxes import clip, decode, iou, nms, paired_overlaps, share_inside, sizes
from roicli.ops.devices import to_device, to_host
from roicli.reading.examples import Dataset, Example
from roicli.running.model import LoadedModel, file_digest
from roicli.scene import WIDER_PRECISION, Scene
from roicli.speed.hardware import int8_weight_limit
from roicli.speed.threads import within_allowed_cores

MOST_BOXES = 5000  # in one image, where every pair is compared
_TRIES = 16  # random copies of a box, of which the best is kept
_VECTOR_STEP = 1 / 24  # a channel has about unit variance
_FC7_WIDTH = 128
_LOOSE_IOU = (0.35, 0.7)
_TILE_STEP = 0.6  # of a tile's side
_TILES_A_BOX, _MOST_TILES = 12, 2000


class Regions(NamedTuple):
    """R boxes, and what the head says of them. The vectors, at a byte a value, are most of it."""

    boxes: Tensor  # (R,4)
    moved: Tensor  # (R,4), where the head would move them
    fit: Tensor  # the logit of how well they fit an object
    background: Tensor  # the logit of their showing none of the head's own classes
    votes: Tensor  # the log of how many proposals the head moves onto them
    mean: Tensor  # (R,S)
    fc7: Tensor  # (R,F)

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


@within_allowed_cores()
@torch.no_grad()
def look_at(scene: Scene, boxes: Tensor) -> Regions:
    """The rows of an `Evidence`."""
    image_hw = scene.height, scene.width
    random = torch.Generator().manual_seed(zlib.crc32(boxes.numpy().tobytes()))
    proposals = torch.from_numpy(scene.propose().boxes[: 100 + 8 * len(boxes)]).float()
    found, fit, *_ = _by_head(scene, proposals)
    best = found[nms(found, fit, 0.6)[: 24 + 4 * len(boxes)]]
    copies = _shaken(boxes, image_hw, random), _strayed(boxes, image_hw, random)
    rows = torch.cat([boxes, *copies, best, _tiles(boxes, image_hw)])
    moved, fit, background, mean, fc7 = _by_head(scene, rows)
    votes = (iou(rows, found) ** 4).sum(1).log1p()
    # Most of fc7 is zero, so little is lost by adding its channels together in groups.
    fc7 = fc7.unflatten(1, (-1, math.gcd(fc7.shape[1], _FC7_WIDTH))).sum(1)
    vectors = ((own / _VECTOR_STEP).round().clamp(-127, 127).to(torch.int8) for own in (mean, fc7))
    return Regions(rows, moved, fit, background, votes, *vectors)


def _by_head(scene: Scene, boxes: Tensor) -> list[Tensor]:
    """The moved boxes, the fit, the background, the mean and fc7, from one pooling."""
    image = scene.encoded
    assert isinstance(image, EncodedImage)
    pooled, fc7, (logits, deltas, fit) = image.through_head(to_device(boxes, image.device))
    assert fit is not None
    background = logits[:, 0] - logits[:, 1:].logsumexp(1)
    columns = to_host(deltas[:, 0].float(), fit, background, pooled.mean.float(), fc7.float())
    if not all(own.sum().isfinite() for own in columns):
        raise InputError(WIDER_PRECISION)
    return [moved_by(boxes, columns[0], image.photo_hw), *columns[1:]]


def moved_by(boxes: Tensor, deltas: Tensor, image_hw: tuple[int, int]) -> Tensor:
    """A box stays where it is if next to nothing of it would be left in the image."""
    moved = clip(decode(boxes, deltas), image_hw)
    return moved.where((sizes(moved) >= 1).all(1, keepdim=True), boxes)


def _tiles(boxes: Tensor, image_hw: tuple[int, int]) -> Tensor:
    """Boxes of the usual size all over a crowded image, where proposals run objects together."""
    if not len(boxes):
        return boxes
    size = sizes(boxes).median(0).values.clamp(min=1)
    room = (torch.tensor(image_hw[::-1]) - size).clamp(min=0)
    counts = (room / (_TILE_STEP * size)).round() + 1
    if counts.prod() > min(_TILES_A_BOX * len(boxes), _MOST_TILES):
        return boxes[:0]
    starts = torch.cartesian_prod(*(torch.linspace(0, 1, int(own)) for own in counts)) * room
    return torch.cat([starts, starts + size], 1)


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
