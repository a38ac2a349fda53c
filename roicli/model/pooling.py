"""RoI pooling as a module: a region of any size becomes a 7x7 grid."""

from torch import Tensor, nn

from roicli.model.spec import POOLED_SIZE
from roicli.ops.pooling import in_cells, pool_regions


class RoIPooling(nn.Module):
    """`rule` is a pooling mode, such as RoIPool's `pool` or RoIAlign's `align`."""

    def __init__(self, rule: str, stride: int) -> None:
        super().__init__()
        self.rule, self.stride = rule, stride

    def forward(self, maps: Tensor, rois: Tensor) -> Tensor:
        """(N,C,h,w) maps and (R,5) rois, in the image's pixels, give (R,C,7,7)."""
        return pool_regions(maps, in_cells(rois, self.stride), self.rule, POOLED_SIZE)

    def under_grid(self, maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        """The maps and the boxes that the 7x7 grid is laid on."""
        return maps, rois

    def extra_repr(self) -> str:
        return f"{self.rule}, stride={self.stride}"
