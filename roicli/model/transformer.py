"""The parts of a vision transformer (Dosovitskiy et al. 2021). T counts tokens, C channels."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 64
BLOCK_LAYERS = ("norm1", "qkv", "proj", "norm2", "fc1", "fc2")


class Attention(nn.Module):
    """Each token takes a mean of all tokens' values, weighted by how their keys suit its query."""

    def forward(self, qkv: Tensor) -> Tensor:
        """(N,T,3C) queries, keys and values give (N,T,C)."""
        queries, keys, values = qkv.unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(queries, keys, values)
        return mixed.transpose(1, 2).flatten(2)


class TransformerBlock(nn.Module):
    """Attention between tokens, then a small network on each. Layers are `NAME_qkv` and so on."""

    def __init__(self, layers: Mapping[str, nn.Module], name: str, gelu: str = "none") -> None:
        super().__init__()
        self.name = name
        self.norm1, self.qkv, self.proj, self.norm2, self.fc1, self.fc2 = (
            layers[f"{name}_{part}"] for part in BLOCK_LAYERS
        )
        self.attention: nn.Module = Attention()
        self.gelu = nn.GELU(approximate=gelu)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.proj(self.attention(self.qkv(self.norm1(tokens))))
        changed: Tensor = tokens + self.fc2(self.gelu(self.fc1(self.norm2(tokens))))
        return changed


def as_patches(images: Tensor, side: int) -> Tensor:
    """(N,3,H,W) as (N,H/side,W/side,3*side*side). Pixels that fill no patch are left out."""
    rows, columns = images.shape[2] // side, images.shape[3] // side
    cut = images[:, :, : rows * side, : columns * side]
    squares: Tensor = cut.unflatten(3, (columns, side)).unflatten(2, (rows, side))
    return squares.permute(0, 2, 4, 1, 3, 5).flatten(3)


def positions_at(table: Tensor, height: int, width: int) -> Tensor:
    """The (S*S,C) position vectors of a square grid, stretched to (height*width,C)."""
    side = round(len(table) ** 0.5)
    grid = table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
    grid = functional.interpolate(grid, (height, width), mode="bicubic", antialias=True)
    return grid[0].flatten(1).T.to(table.dtype)
