"""Keeps memory from growing with the number of image sizes that the CPU has seen.

oneDNN builds a set of kernels for each size and keeps a thousand of them. They are small, but lie
scattered among the freed feature maps, which glibc then cannot reuse or hand back.
"""

import ctypes
import functools
import itertools
import os
import platform
from typing import Any

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
KERNELS, TRAINING_KERNELS = 128, 8192  # training comes back to a few dozen sizes, a hundred each
_NEW_SIZES_PER_TRIM = 2  # 200 sizes then peak at 1.1 GB, and with 8 at 1.4 GB
_new_sizes = itertools.count(1)
_is_tuned = False


def tune_process_memory(kernels: int = KERNELS) -> None:
    """Settings that hold for a whole process, so that only roicli's own processes make them."""
    global _is_tuned
    _is_tuned = True
    # Building a kernel again is cheap. Both settings are read when the first one is built.
    os.environ.setdefault("LRU_CACHE_CAPACITY", str(kernels // 2))
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(kernels))
    # glibc hands large blocks back to the kernel, so each feature map would be faulted in anew.
    if mallopt := _from_glibc("mallopt"):
        mallopt(_MMAP_MAX, 0)
        mallopt(_ARENA_MAX, 1)
        mallopt(_TRIM_THRESHOLD, 1 << 30)


@functools.lru_cache(32)  # about as many sizes as oneDNN has the kernels of
def make_room_for(input_hw: tuple[int, int]) -> None:
    """In someone else's process, hands freed memory back as new sizes come."""
    is_due = next(_new_sizes) % _NEW_SIZES_PER_TRIM == 0
    if is_due and not _is_tuned and (malloc_trim := _from_glibc("malloc_trim")):
        malloc_trim(0)


def _from_glibc(function: str) -> Any:
    return platform.system() == "Linux" and getattr(ctypes.CDLL(None), function, None)
