"""Moving values to and from a GPU without making the host wait more than it must."""

from collections.abc import Sequence

import torch
from torch import Tensor


def constant(values: Sequence[float], like: Tensor) -> Tensor:
    """Numbers in the type and on the device of `like`. `new_tensor` would wait for the device."""
    if torch.compiler.is_exporting():  # where an image's sizes are known only as the graph runs
        return torch.stack([like.new_ones(()) * value for value in values]).to(like.dtype)
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """For large tensors, which only pinned memory sends while the host goes on."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)


def to_host(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one device on the CPU, for the price of one wait."""
    if tensors[0].is_cpu:
        return list(tensors)
    # The widest type first, so that each part starts at a multiple of its own width.
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].element_size())
    parts = [tensors[index].contiguous().view(-1).view(torch.uint8) for index in order]
    copied = dict(zip(order, torch.cat(parts).cpu().split([len(p) for p in parts]), strict=True))
    return [copied[index].view(t.dtype).view(t.shape) for index, t in enumerate(tensors)]
