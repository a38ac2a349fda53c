"""Joining the other processes that torchrun started."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from importlib import import_module

import torch
from torch import Tensor, distributed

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


def average_over_processes(tensors: Sequence[Tensor]) -> None:
    """In place. They travel as one, because each message costs a wait."""
    if (processes := process_rank()[1]) == 1:
        return
    total = torch.cat([tensor.flatten() for tensor in tensors])
    distributed.all_reduce(total)
    means = (total / processes).split([tensor.numel() for tensor in tensors])
    for tensor, mean in zip(tensors, means, strict=True):
        tensor.copy_(mean.view(tensor.shape))


def copy_from_first_process(tensors: Iterable[Tensor]) -> None:
    """In place. Unlike machines may have worked out slightly different starting weights."""
    for tensor in tensors if process_rank()[1] > 1 else ():
        distributed.broadcast(first := tensor.detach().contiguous(), 0)
        tensor.detach().copy_(first)


def process_rank() -> tuple[int, int]:
    """This process's number, and how many train together."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1
