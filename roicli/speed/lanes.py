"""Several images at once on one device.

Decoding, NMS and JSON are serial, so whole images side by side keep more cores busy than one
image spread over all of them. On a GPU, each lane has its own stream.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from roicli.concurrency import map_ahead
from roicli.speed.threads import allowed_cores, set_own_threads

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_LANES = 16  # beyond this, lanes would queue for Python's lock and add memory for nothing
_MAX_GPU_LANES = 6


def default_lanes(device: torch.device) -> int:
    cores = allowed_cores()
    if device.type == "cuda":
        return max(min(cores, _MAX_GPU_LANES), 2)
    return -(-cores // -(-cores // _MAX_LANES))


def map_in_lanes(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    device: torch.device,
    lanes: int | None = None,
) -> Iterator[Result]:
    cores, lanes = allowed_cores(), lanes or default_lanes(device)
    if lanes == 1:
        yield from map(work, items)
        return
    lane = threading.local()

    def in_lane(item: Item) -> Result:
        if not hasattr(lane, "ready"):
            lane.ready = True
            set_own_threads(max(cores // lanes, 1))
        return work(item)

    if device.type != "cuda":
        yield from map_ahead(in_lane, items, lanes, depth=2 * lanes)
        return

    def on_own_stream(drawn: tuple[Item, torch.cuda.Event]) -> Result:
        if not hasattr(lane, "stream"):
            lane.stream = torch.cuda.Stream(device)
            torch.cuda.set_stream(lane.stream)
        item, made = drawn
        lane.stream.wait_event(made)
        try:
            return in_lane(item)
        finally:
            # The caller's stream may now read the result and free the item. roicli's own work ends
            # on the host, so this has nothing left to wait for.
            lane.stream.synchronize()

    drawn = _drawn_on(torch.cuda.current_stream(device), items)
    yield from map_ahead(on_own_stream, drawn, lanes, depth=2 * lanes)


def _drawn_on(
    stream: torch.cuda.Stream, items: Iterable[Item]
) -> Iterator[tuple[Item, torch.cuda.Event]]:
    """Each item, and the point on the caller's `stream` by which it is made.

    Items are drawn on a thread of their own, and a generator may compute them on the GPU.
    """
    torch.cuda.set_stream(stream)
    for item in items:
        yield item, stream.record_event()
