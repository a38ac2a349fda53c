"""From a photo's pixels to the values that the backbone was trained on."""

import torch
from torch import Tensor, nn

from roicli.model.spec import Preprocessing


class Normalise(nn.Module):
    """(N,H,W,3) RGB in 0-255 becomes (N,3,H,W) of (pixel - mean) / std."""

    def __init__(self, rules: Preprocessing, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.reverses_channels, self.dtype = rules.channel_order == "bgr", dtype
        gain = 1 / torch.tensor(rules.std)
        self.gain = nn.Buffer(gain, persistent=False)
        self.offset = nn.Buffer(-torch.tensor(rules.mean) * gain, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        count, height, width, _ = pixels.shape
        if self.reverses_channels:
            pixels = pixels.flip(-1)
        # Whole rows at a time: broadcasting over three channels does not vectorise.
        rows = pixels.reshape(-1, width * 3).float()
        rows = torch.addcmul(self.offset.repeat(width), rows, self.gain.repeat(width))
        return rows.to(self.dtype).view(count, height, width, 3).permute(0, 3, 1, 2)
