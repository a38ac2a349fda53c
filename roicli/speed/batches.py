"""Images of one scaled size, met on different lanes, go through a GPU's backbone together."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")
Answer = TypeVar("Answer")
MOST_PIXELS = 4_000_000  # in one batch: eight photos of 600x800
_PATIENCE = 0.005  # seconds that an image may wait for others


@dataclass
class _Batch:
    """Images of one size. When it is `done`, it has `maps`, or each is to be run alone."""

    patience: float
    images: list[Tensor] = field(default_factory=list)
    done: threading.Event = field(default_factory=threading.Event)
    maps: Tensor | None = None
    written: torch.cuda.Event | None = None


class BatchingBackbone:
    """Gives one image's maps, as `run([pixels])` would. Many threads may call it.

    The first image of a batch waits a moment, but only for images that are already being read. So
    one that comes alone, such as a request on standard input, never waits.
    """

    def __init__(self, run: Callable[[Sequence[Tensor]], Tensor], device: torch.device) -> None:
        self._run, self._device = run, device
        self._batches = device.type == "cuda"  # on a CPU, each lane has cores of its own
        self._changed = threading.Condition()
        self._expected: set[int] = set()  # the threads that are reading an image
        self._open: dict[torch.Size, _Batch] = {}
        self._last_shape: torch.Size | None = None

    def expecting(self, work: Callable[[Item], Answer]) -> Callable[[Item], Answer]:
        """`work`, which will probably bring an image, so that others may wait for it."""

        def announced(item: Item) -> Answer:
            with self._changed:
                self._expected.add(threading.get_ident())
            try:
                return work(item)
            finally:
                with self._changed:
                    self._stop_expecting()

        return announced if self._batches else work

    def __call__(self, pixels: Tensor) -> Tensor:
        if not self._batches:
            return self._run([pixels])
        batch, place = self._join(pixels)
        if place == 0:
            try:
                self._run_for_all(batch)
            finally:
                batch.done.set()
        batch.done.wait()
        if batch.maps is None:
            return self._run([pixels])
        assert batch.written is not None
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(batch.written)
        batch.maps.record_stream(stream)  # or its memory could be reused while this stream reads it
        return batch.maps[place : place + 1]

    def _join(self, pixels: Tensor) -> tuple[_Batch, int]:
        """The image's batch, and its place there."""
        with self._changed:
            self._stop_expecting()
            # Among photos of all sizes, waiting would seldom be repaid.
            patience = _PATIENCE if pixels.shape == self._last_shape else 0
            self._last_shape = pixels.shape
            batch = self._open.setdefault(pixels.shape, _Batch(patience))
            batch.images.append(pixels)
            if (len(batch.images) + 1) * pixels.shape[:2].numel() > MOST_PIXELS:
                del self._open[pixels.shape]
            return batch, len(batch.images) - 1

    def _run_for_all(self, batch: _Batch) -> None:
        shape = batch.images[0].shape

        def is_open() -> bool:
            return self._open.get(shape) is batch

        with self._changed:
            self._changed.wait_for(lambda: not (is_open() and self._expected), batch.patience)
            if is_open():
                del self._open[shape]
        if len(batch.images) > 1:
            with suppress(torch.OutOfMemoryError):  # each image is then run alone
                maps = self._run(batch.images)
                batch.written = torch.cuda.current_stream(self._device).record_event()
                batch.maps = maps

    def _stop_expecting(self) -> None:
        self._expected.discard(threading.get_ident())
        self._changed.notify_all()
