"""The Python API. The command line is a thin layer over it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from roicli.choices import POOL_MODES
from roicli.errors import InputError, UsageError
from roicli.model.encoded import EncodedImage
from roicli.model.hardware import choose_device, choose_precision
from roicli.model.lanes import map_in_lanes
from roicli.model.memory import keep_few_kernels
from roicli.model.network import Network
from roicli.model.resizing import Scaled, at_size, scale_photo
from roicli.model.spec import Spec
from roicli.model.storage import load_weights
from roicli.model.tiles import TiledImage
from roicli.model.weights import Weights
from roicli.reading.images import ImageSource, Photo, read_image
from roicli.results.selection import Selection
from roicli.results.types import Features, Proposals, Result
from roicli.scene import Scene

Item = TypeVar("Item")
Answer = TypeVar("Answer")
_LIMITS = {
    "threshold": (0, 1),
    "nms": (0, 1),
    "size": (32, 3000),
    "max-detections": (1, 10**9),
    "max-proposals": (1, 20_000),
}


class Detector:
    """Scores boxes in images. Arguments are the options of `roicli detect`.

    An image is a path, a file's bytes, a PIL image or an (H, W, 3) RGB array.
    """

    def __init__(
        self,
        weights: str | os.PathLike[str] | Weights | None = None,
        *,
        backbone: str | os.PathLike[str] | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        pool: str | None = None,
        size: int | None = None,
        threshold: float = 0.5,
        nms: float | None = None,
        max_detections: int | None = None,
        max_proposals: int | None = None,
        classes: Sequence[str] | None = None,
        refine: bool | None = None,
        tile: bool = False,
    ) -> None:
        for (name, (least, most)), value in zip(
            _LIMITS.items(), (threshold, nms, size, max_detections, max_proposals), strict=True
        ):
            if value is not None and not least <= value <= most:
                raise UsageError(f"--{name} must be from {least} to {most:,}, not {value}")
        if pool not in (None, *POOL_MODES):
            raise UsageError(f"--pool must be one of {', '.join(POOL_MODES)}, not {pool!r}")
        if not isinstance(weights, Weights):
            weights = load_weights(_path(weights), _path(backbone))
        spec = self.spec = weights.spec
        spec.require_trained()
        self.classes = spec.classes
        self.device = choose_device(str(device))
        self.precision = choose_precision(precision, self.device, weights)
        if self.device.type == "cuda" and self.precision == "fp32":
            torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]  # not TF32
        self.pool = pool or spec.pooling.mode
        self.preprocessing = at_size(spec.preprocessing, size)
        self.tile = tile
        self.selection = Selection(
            threshold,
            spec.nms if nms is None else nms,
            max_detections,
            _class_ids(classes, spec),
            spec.refine if refine is None else refine,
        )
        self.max_proposals = max_proposals or (spec.rpn.after_nms if spec.rpn else 0)
        keep_few_kernels()
        self.network = Network(weights, self.precision).to(self.device)

    def detect(
        self, image: ImageSource, boxes: Any = None, box_format: str | None = None
    ) -> Result:
        return self.encode(image).detect(boxes, box_format)

    __call__ = detect

    def propose(self, image: ImageSource) -> Proposals:
        return self.encode(image).propose()

    def features(
        self,
        image: ImageSource,
        boxes: Any = None,
        box_format: str | None = None,
        layer: str = "fc7",
    ) -> Features:
        return self.encode(image).features(boxes, box_format, layer)

    def detect_many(self, images: Iterable[ImageSource]) -> Iterator[Result]:
        """`detect` on each image, in order, with several in flight to keep the machine busy."""

        def detect(numbered: tuple[int, ImageSource]) -> Result:
            index, image = numbered
            try:
                return self.detect(image)
            except InputError as error:
                name = image if isinstance(image, str | os.PathLike) else f"image {index}"
                raise InputError(f"{name}: {error}") from error

        return self.map(detect, enumerate(images))

    def map(
        self, work: Callable[[Item], Answer], items: Iterable[Item], jobs: int | None = None
    ) -> Iterator[Answer]:
        """As `detect_many`, for any function that uses this detector."""
        return map_in_lanes(work, items, self.device, jobs)

    def read(self, image: ImageSource | Photo) -> Photo:
        """Decodes no more finely than the network needs."""
        if isinstance(image, Photo):
            return image
        reducible = self.preprocessing.resize == "antialiased" and not self.tile
        return read_image(image, self.preprocessing.short_side if reducible else None)

    @torch.inference_mode()
    def encode(self, image: ImageSource | Photo) -> Scene:
        """Runs the backbone once; the scene then answers for any number of boxes."""
        photo, rules = self.read(image), self.preprocessing
        encoded = (
            TiledImage(photo, rules, self._encode)
            if self.tile
            else self._encode(scale_photo(photo, rules))
        )
        return Scene(encoded, self.classes, self.selection, self.max_proposals)

    def _encode(self, scaled: Scaled) -> EncodedImage:
        maps = self.network.backbone(self.network.normalise(scaled.pixels))
        native = self.precision == "fp32" or self.device.type == "cuda"
        return EncodedImage(self.network, scaled, maps, self.pool, native)


def _path(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path)


def _class_ids(wanted: Sequence[str] | None, spec: Spec) -> tuple[int, ...]:
    ids = {name: index for index, name in enumerate(spec.classes) if index}
    if wanted is None:
        return tuple(ids.values())
    folded = {name.casefold(): index for name, index in ids.items()}
    chosen = set()
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if not (index := ids.get(name) or folded.get(str(name).strip().casefold())):
            raise UsageError(f"--classes: these weights know no {name!r}, only {', '.join(ids)}")
        chosen.add(index)
    if not chosen:
        raise UsageError("--classes names no class")
    return tuple(sorted(chosen))
