"""Joining the other processes that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from importlib import import_module

import torch
from torch import distributed

from roicli.errors import UsageError
from roicli.reporting import logger
from roicli.text import counted

# The others wait while the first process validates, which can outlast NCCL's ten minutes.
_LONGEST_WAIT = timedelta(days=1)


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Yields this process's own device. Outside torchrun it changes nothing."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if device.type == "cuda":
        device = _own_gpu()
    # Imported any later, as torch itself would, its default arguments keep the group for ever.
    import_module("torch.distributed.nn")
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=_LONGEST_WAIT
    )
    was_silent = logger.disabled
    logger.disabled |= distributed.get_rank() > 0  # the first process speaks for all
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield device
    finally:
        logger.disabled = was_silent
        distributed.destroy_process_group()


def _own_gpu() -> torch.device:
    processes, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if processes > gpus:
        raise UsageError(
            f"torchrun started {processes} processes on a machine with {counted(gpus, 'GPU')}; "
            "lower its --nproc-per-node, or use `device='cpu'`"
        )
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def process_rank() -> tuple[int, int]:
    """This process's number, and how many train together."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1
