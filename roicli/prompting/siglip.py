"""SigLIP (Zhai et al. 2023): pictures and texts as vectors that point alike when they mean alike.

N counts images or texts, T tokens, C channels, R boxes and H attention heads.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from roicli.model.spec import POOLED_SIZE
from roicli.model.transformer import HEAD_WIDTH, TransformerBlock, as_patches, positions_at
from roicli.ops.bins import align_taps

PATCH = 16
Layers = Mapping[str, nn.Module]


def products_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Only products run in half precision: the tokens that they add up to stay in float32."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def _blocks(layers: Layers) -> nn.Sequential:
    names = [name.removesuffix("_qkv") for name in layers if name.endswith("_qkv")]
    return nn.Sequential(*(TransformerBlock(layers, name, gelu="tanh") for name in names))


class TextTower(nn.Module):
    """(N,T) token ids, padded to the full length as in training, give (N,C) unit vectors."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.words = layers["words"].get_parameter("weight")
        self.positions = layers["positions"].get_parameter("weight")
        self.blocks, self.norm, self.head = _blocks(layers), layers["norm"], layers["head"]

    def forward(self, ids: Tensor) -> Tensor:
        tokens = self.blocks(self.words[ids] + self.positions)
        return functional.normalize(self.head(self.norm(tokens[:, -1])).float())


class ImageTower(nn.Module):
    """(N,3,H,W) images in -1 to 1 give a token for each patch, as (N,H/16,W/16,C)."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.patches, self.positions = (
            layers["patches"],
            layers["positions"].get_parameter("weight"),
        )
        self.blocks, self.norm = _blocks(layers), layers["norm"]

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(as_patches(images, PATCH))
        _, height, width, _ = patches.shape
        tokens = patches.flatten(1, 2) + positions_at(self.positions, height, width)
        normed: Tensor = self.norm(self.blocks(tokens))
        return normed.view(patches.shape)


class Read(NamedTuple):
    """A map, ready for any number of boxes."""

    appeal: Tensor  # (H,h,w), each cell's key times the query
    values: Tensor  # (H,h*w,64)


class AttentionHead(nn.Module):
    """Sums up the tokens in a box: one learnt query attends to them, and a small network follows.

    On a whole image's box this is SigLIP's own head. Keys, values and RoIAlign are all linear, so
    the first two are taken once for the map and not for each box's 7x7 tokens.
    """

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.appeal, self.value, self.proj, self.norm, self.fc1, self.fc2 = (
            layers[f"head_{part}"] for part in ("appeal", "value", "proj", "norm", "fc1", "fc2")
        )

    def read(self, tokens: Tensor) -> Read:
        """From one image's (h,w,C) tokens."""
        values = self.value(tokens).flatten(0, 1).unflatten(1, (-1, HEAD_WIDTH)).transpose(0, 1)
        return Read(self.appeal(tokens).permute(2, 0, 1).float(), values.contiguous())

    def forward(
        self, read: Read, cells: Tensor, keenness: float = 1.0, size: int = POOLED_SIZE
    ) -> Tensor:
        """(R,4) boxes in cells give (R,C) unit vectors. A `keenness` under 1 evens out the
        attention, which otherwise goes to the most striking thing in the box."""
        _, height, width = read.appeal.shape
        rows = _roi_align(cells[:, 1], cells[:, 3], height, size)  # (R,7,h)
        columns = _roi_align(cells[:, 0], cells[:, 2], width, size)  # (R,7,w)
        appeal = torch.einsum("riy,ayx,rjx->raij", rows, read.appeal, columns).float()
        attention = (appeal * keenness).flatten(2).softmax(2).view_as(appeal)  # (R,H,7,7)
        # Handed back to the cells that the bins were pooled from, so no value has to be pooled.
        of_cells = torch.einsum("riy,raij,rjx->aryx", rows, attention, columns)
        mixed = (of_cells.flatten(2) @ read.values).transpose(0, 1).flatten(1)
        summed = self.proj(mixed).float()
        change = self.fc2(functional.gelu(self.fc1(self.norm(summed)), approximate="tanh"))
        return functional.normalize(summed + change)


def _roi_align(low: Tensor, high: Tensor, length: int, size: int) -> Tensor:
    """RoIAlign along one axis, as each cell's weight in each bin: (R,size,length)."""
    cells, weights = align_taps(low, high, length, size, aligned=True)
    return weights.new_zeros(len(low), size, length).scatter_add_(2, cells, weights)
