"""Working ahead on a thread without changing the order of results."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def ahead(items: Iterable[Item], depth: int) -> Iterator[Item]:
    """Draw up to `depth` items early. Waiting for one never holds back those already drawn."""
    slots = threading.Semaphore(depth)
    drawn: queue.SimpleQueue[tuple[Item] | BaseException | None] = queue.SimpleQueue()
    abandoned = threading.Event()

    def draw() -> None:
        try:
            iterator = iter(items)
            while slots.acquire() and not abandoned.is_set():
                drawn.put((next(iterator),))
        except StopIteration:
            drawn.put(None)
        except BaseException as error:  # raised again in the consumer
            drawn.put(error)

    threading.Thread(target=draw, daemon=True).start()
    try:
        while (entry := drawn.get()) is not None:
            if isinstance(entry, BaseException):
                raise entry
            slots.release()
            yield entry[0]
    finally:
        abandoned.set()
        slots.release()


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, depth: int = 0
) -> Iterator[Result]:
    """`map` on `threads` threads, with bounded work in flight. With none, plain `map`."""
    if not threads:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        futures: Iterator[Future[Result]] = ahead(
            (pool.submit(work, item) for item in items), depth or threads
        )
        for future in futures:
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
