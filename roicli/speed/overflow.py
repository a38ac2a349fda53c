"""An int8 backbone that hands print and drawings to a float one.

Their edges are sharper than any photo's, so they overflow the calibrated ranges several times over.
Wider ranges do not help: on flat paper, every position then makes the same rounding error.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from roicli.speed.int8 import Int8Layer, Quantised, rounded

_WATCHED_LAYERS = slice(1, 4)  # where the two kinds of image differ most, and little work is lost
_MOST_OVERFLOW = 0.06  # a photo's is about 0.005, and print's 0.1 to 0.3
_SAMPLED_VALUES, _FEW_VALUES = 1 << 19, 20


class GuardedBackbone(nn.Module):
    """Runs `quick` on pixels. For those that overflow it, builds and runs the float layers."""

    def __init__(self, quick: nn.Module, build_exact: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.quick, self._build_exact = quick, build_exact
        layers = [part for part in quick.children() if isinstance(part, Int8Layer)]
        self._watched, self._last = layers[_WATCHED_LAYERS], layers[-1:]

    def forward(self, pixels: Tensor) -> Quantised:
        maps: Any = pixels
        for part in self.quick.children():
            maps = part(maps)
            if part in self._watched and _overflow(maps.values) > _MOST_OVERFLOW:
                return self._for_int8_head(self._exact(pixels).float())
        return cast(Quantised, maps)

    @cached_property
    def _exact(self) -> nn.Module:
        return self._build_exact()

    def _for_int8_head(self, maps: Tensor) -> Quantised:
        usual_step = self._last[0].output_step
        widening = max(float(maps.max()) / (255 * usual_step), 1.0)
        step = usual_step * widening
        return Quantised(rounded(maps / step), step, 0, widening)


def _overflow(maps: Tensor) -> float:
    """Of the values in the upper half of the range, the share at its end.

    Unlike a share of all values, this is as large for one word on a page as for a full page.
    """
    cells = maps.permute(0, 2, 3, 1).flatten(0, 2).numpy()
    sample = cells[:: cells.size // _SAMPLED_VALUES | 1]
    return float(np.count_nonzero(sample == 255) / (np.count_nonzero(sample > 127) + _FEW_VALUES))
