"""Keeps float32 exact on a GPU, where torch would convolve in TF32, which keeps only three digits.

The switches are the whole process's. They are turned while any thread needs it, then put back.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_lock = threading.Lock()
_users = 0
_undo = ExitStack()


@contextmanager
def without_tf32(needed: bool = True) -> Iterator[None]:
    global _users
    if not needed:
        yield
        return
    with _lock:
        if not _users:
            _turn_off()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _turn_off() -> None:
    backends: Any = torch.backends
    # A switch that was never set follows the one above it, and setting it would end that for good.
    # So the one for all of CUDA goes first, and the others only if they did not follow.
    everything, cuda = backends, backends.cudnn
    if cuda.fp32_precision != "ieee":
        follows = cuda.fp32_precision == everything.fp32_precision
        _set_exact(cuda, "none" if follows else cuda.fp32_precision)
    for switch in (cuda.conv, backends.cuda.matmul):
        if switch.fp32_precision == "tf32":
            _set_exact(switch, "tf32")


def _set_exact(switch: Any, afterwards: str) -> None:
    switch.fp32_precision = "ieee"
    _undo.callback(setattr, switch, "fp32_precision", afterwards)
