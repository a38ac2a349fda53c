"""Joining the other processes that torchrun started."""

import gc
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import cast

import torch
from torch import distributed, nn

# The only strong references, so that `joined` can end what holds on to the process group.
_wrappers: list[nn.Module] = []


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Yields this process's own device. Outside torchrun it changes nothing."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # Imported any later, as torch itself would, its default arguments keep the group for ever.
    import_module("torch.distributed.nn")
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        # A group that is still held keeps its threads, which can abort the process as it exits.
        _wrappers.clear()
        gc.collect()
        distributed.destroy_process_group()


def in_step(module: nn.Module) -> nn.Module:
    """Inside `joined`, the module with its gradients averaged over all processes."""
    if process_rank()[1] == 1:
        return module
    _wrappers.append(nn.parallel.DistributedDataParallel(module))
    return cast(nn.Module, weakref.proxy(_wrappers[-1]))


def process_rank() -> tuple[int, int]:
    """This process's number, and how many train together."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1
