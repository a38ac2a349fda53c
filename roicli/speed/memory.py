"""Memory settings that hold for a whole process, so that only roicli's own processes make them."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def tune_process_memory() -> None:
    # oneDNN would keep a thousand kernels, a set for each image size: over a gigabyte. Building
    # one again is cheap. Both settings are read when the first kernel is built.
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    # glibc hands large blocks back to the kernel, so each feature map would be faulted in anew.
    if platform.system() == "Linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_MAX, 0)
        mallopt(_ARENA_MAX, 1)
        mallopt(_TRIM_THRESHOLD, 1 << 30)
