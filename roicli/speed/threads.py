"""How many threads torch may use for roicli's work. The host program's own count is left alone."""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_FIRST_PROCESS = os.getpid()
_changing = threading.Lock()


def allowed_cores() -> int:
    """torch counts the machine's cores, but a container or a scheduler may allow far fewer."""
    if os.getpid() != _FIRST_PROCESS:  # after a fork, OpenMP would wait for threads that are gone
        return 1
    return min(torch.get_num_threads(), _cores_granted())


@contextmanager
def within_allowed_cores() -> Iterator[None]:
    """Also a decorator. Whatever does tensor work for a caller runs inside this."""
    before, allowed = torch.get_num_threads(), allowed_cores()
    if allowed == before:
        yield
        return
    set_own_threads(allowed)
    try:
        yield
    finally:
        set_own_threads(before)


def set_own_threads(count: int) -> None:
    """Sets this thread's count only. torch would also hand it to every thread started later."""
    with _changing:
        torch.get_num_threads()  # its first call in a thread sets that thread's count
        inherited: list[int] = []
        _in_new_thread(lambda: inherited.append(torch.get_num_threads()))
        torch.set_num_threads(count)
        _in_new_thread(functools.partial(torch.set_num_threads, *inherited))


def _in_new_thread(work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@functools.cache
def _cores_granted() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1 << 16]
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        limits.append(math.ceil(quota / period))
    return min(limits)


if hasattr(os, "register_at_fork"):  # a child must not inherit the lock while it is held
    os.register_at_fork(
        before=_changing.acquire,
        after_in_parent=_changing.release,
        after_in_child=_changing.release,
    )
