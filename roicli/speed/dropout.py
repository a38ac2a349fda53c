"""Dropout from one random byte a value. torch's own costs more than the layer on a CPU."""

import torch
from torch import Tensor, nn


class ByteDropout(nn.Module):
    """Draws from `generator` on the CPU, so a seed means the same on every device."""

    def __init__(self, share: float, generator: torch.Generator) -> None:
        super().__init__()
        self.share, self.generator = share, generator

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        words = torch.empty(-(-values.numel() // 8), dtype=torch.int64)
        words.random_(-(2**63), None, generator=self.generator)
        noise = (
            words.to(values.device, non_blocking=True)
            .view(torch.uint8)[: values.numel()]
            .view_as(values)
        )
        cut = round(256 * self.share)
        return values * ((noise >= cut).to(values.dtype) * (256 / (256 - cut)))
