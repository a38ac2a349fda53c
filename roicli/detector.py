"""The Python API. The command line is a thin layer over it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from roicli.choices import DINOV2
from roicli.errors import UsageError, check_range, naming
from roicli.files import Place
from roicli.inference.encoded import EncodedImage, backbone_maps
from roicli.inference.selection import Selection
from roicli.inference.tiles import TiledImage
from roicli.model.backbones import backbone_of
from roicli.model.resizing import at_size, scale_photo
from roicli.model.storage import load_weights
from roicli.model.weights import Weights
from roicli.prompting.named import NamedImage, Namer
from roicli.prompting.names import Names
from roicli.prompting.prompt import Prompt, as_prompt
from roicli.reading.images import ImageSource, Photo, read_image, snapshot
from roicli.reading.pages import each_picture
from roicli.reading.sources import images_under
from roicli.results.scored import Scored
from roicli.results.types import Features, Proposals, Result
from roicli.scene import Scene
from roicli.speed.accelerate import accelerate
from roicli.speed.batches import BatchingBackbone
from roicli.speed.hardware import choose_device, choose_precision
from roicli.speed.lanes import map_in_lanes
from roicli.speed.memory import make_room_for
from roicli.speed.threads import within_allowed_cores
from roicli.text import some

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Detector:
    """Scores boxes in images. Arguments are the options of `roicli detect`.

    An image is a path, a file's bytes, a PIL image, an (H,W,3) RGB array or a tensor.
    """

    @within_allowed_cores()
    def __init__(
        self,
        weights: Place | Weights | None = None,
        *,
        prompt: Names | Prompt | None = None,
        siglip: Place | None = None,
        backbone: Place | None = None,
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
        check_range("threshold", threshold, 0, 1)
        check_range("nms", nms, 0, 1)
        check_range("size", size, 32, 3000)
        check_range("max_detections", max_detections, 1, 10**9)
        check_range("max_proposals", max_proposals, 1, 20_000)
        self.device = choose_device(str(device))
        self.prompt = prompt = as_prompt(prompt, siglip, self.device)
        if not isinstance(weights, Weights):
            weights = load_weights(DINOV2 if prompt and weights is None else weights, backbone)
        # A copy is built anew, because int8 kernels belong to one process and one processor.
        self._build_again: Callable[[], Detector] = partial(
            Detector, weights, device=str(device), precision=precision, pool=pool, size=size,
            threshold=threshold, nms=nms, max_detections=max_detections,
            max_proposals=max_proposals, classes=classes, refine=refine, tile=tile, prompt=prompt,
        )  # fmt: skip
        spec = self.spec = weights.spec
        spec.require_trained()
        self.classes, self.stride = (prompt or spec).classes, backbone_of(spec).stride
        self.precision = choose_precision(precision, self.device, weights)
        self.pool = pool or spec.pooling.mode
        self.preprocessing = at_size(spec.preprocessing, size)
        self.tile = tile
        self.selection = Selection(
            threshold,
            spec.nms if nms is None else nms,
            max_detections,
            _class_ids(classes, self.classes),
            spec.refine if refine is None else refine,
        )
        self.max_proposals = max_proposals or (spec.rpn.after_nms if spec.rpn else 0)
        self.normalise, self.model = accelerate(weights, self.precision, self.device, pool)
        self._backbone = BatchingBackbone(
            partial(backbone_maps, normalise=self.normalise, model=self.model, device=self.device),
            self.device,
        )
        zoom = self.preprocessing.short_side / spec.preprocessing.short_side
        self.namer = prompt and Namer(
            prompt, spec.classes, self.precision, self.device, zoom, crops=bool(refine)
        )

    def __reduce__(self) -> tuple[Callable[[], "Detector"], tuple[()]]:
        return self._build_again, ()

    def detect(
        self, image: ImageSource, boxes: Any = None, box_format: str | None = None
    ) -> Result:
        return self.encode(image).detect(boxes, box_format)

    __call__ = detect

    def score(self, image: ImageSource, boxes: Any, box_format: str | None = None) -> Scored:
        return self.encode(image).score(boxes, box_format)

    def propose(self, image: ImageSource) -> Proposals:
        return self.encode(image).propose()

    def features(
        self,
        image: ImageSource,
        boxes: Any = None,
        box_format: str | None = None,
        layer: str | None = None,
    ) -> Features:
        return self.encode(image).features(boxes, box_format, layer)

    def detect_many(self, images: Iterable[ImageSource] | Place) -> Iterator[Result]:
        """`detect` on each image, or on those of a directory, in order and several at a time."""
        if isinstance(images, str | os.PathLike):
            if not Path(images).is_dir():
                raise UsageError(f"{images} is not a directory; for one image, use detect")
            images = each_picture(images_under(Path(images)))

        def detect(numbered: tuple[int, ImageSource]) -> Result:
            index, image = numbered
            with naming(image if isinstance(image, str | os.PathLike) else f"image {index}"):
                return self.detect(image)

        # Copied as they are drawn, for a caller that fills one buffer again and again.
        return self.map(detect, enumerate(map(snapshot, images)))

    def map(
        self, work: Callable[[Item], Answer], items: Iterable[Item], jobs: int | None = None
    ) -> Iterator[Answer]:
        """As `detect_many`, for any function that uses this detector."""
        check_range("jobs", jobs, 1, 10**4)
        return map_in_lanes(self._backbone.expecting(work), items, self.device, jobs)

    def read(self, image: ImageSource | Photo) -> Photo:
        """Decodes no more finely than the network needs."""
        if isinstance(image, Photo):
            return image
        needs_detail = self.tile or (self.namer and self.namer.crops)
        reducible = self.preprocessing.resize == "antialiased" and not needs_detail
        return read_image(image, self.preprocessing.short_side if reducible else None)

    @within_allowed_cores()
    @torch.inference_mode()
    def encode(self, image: ImageSource | Photo) -> Scene:
        """Runs the backbone once; the scene then answers for any number of boxes."""
        photo = self.read(image)
        encoded = (
            TiledImage(photo, self.preprocessing, self._run_backbone)
            if self.tile
            else self._run_backbone(photo)
        )
        return Scene(
            encoded, self.classes, self.selection, self.max_proposals, _for_plotting(image, photo)
        )

    def _run_backbone(self, photo: Photo, zoom: float | None = None) -> EncodedImage:
        scaled = scale_photo(photo, self.preprocessing, self.stride, zoom)
        if self.device.type == "cpu":
            make_room_for(scaled.input_hw)
        if self.namer:
            return NamedImage(self.model, scaled, self._backbone, self.namer, photo)
        return EncodedImage(self.model, scaled, self._backbone(scaled.pixels), self.device)


def _for_plotting(image: ImageSource | Photo, photo: Photo) -> ImageSource | None:
    """The least that a result has to keep of its image."""
    if isinstance(image, str | os.PathLike):
        return Path(image).absolute()
    if isinstance(image, bytes):
        return image
    return photo.pixels if photo.pixels.size == (photo.width, photo.height) else None


def _class_ids(wanted: Sequence[str] | None, classes: Sequence[str]) -> tuple[int, ...]:
    ids = {name: index for index, name in enumerate(classes) if index}
    if wanted is None:
        return tuple(ids.values())
    folded = {name.casefold(): index for name, index in ids.items()}
    chosen = set()
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if not (index := ids.get(name) or folded.get(str(name).strip().casefold())):
            raise UsageError(f"`classes=`: these weights know no {name!r}, only {some(list(ids))}")
        chosen.add(index)
    if not chosen:
        raise UsageError("`classes=` names no class")
    return tuple(sorted(chosen))
