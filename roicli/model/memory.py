"""Process-wide memory settings."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_few_kernels() -> None:
    """oneDNN would keep a thousand kernels, one set for each image size: over a gigabyte.

    Building one again is cheap. Both settings are read when the first kernel is built.
    """
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so each feature map would be faulted in anew.

    This holds for the whole process, so only roicli's own processes call it.
    """
    if platform.system() == "Linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_MAX, 0)
        mallopt(_ARENA_MAX, 1)
        mallopt(_TRIM_THRESHOLD, 1 << 30)
