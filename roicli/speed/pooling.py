"""RoI pooling for a CPU: the plain module's values, from tables that are built once for a map."""

import threading
from typing import Any

import torch
from torch import Tensor

from roicli.model.pooling import RoIPooling
from roicli.model.spec import POOLED_SIZE
from roicli.ops.pooling import SPAN_RULES, bin_spans, in_cells, weighted_means
from roicli.speed.int8 import Quantised
from roicli.speed.range_max import RangeMax


class QuickPooling(RoIPooling):
    """Pools from one image's map. A uint8 map gives uint8 maxima and float32 means.

    Tables are many times the size of their map, so each thread keeps only those of its last one.
    """

    def __init__(self, plain: RoIPooling) -> None:
        super().__init__(plain.rule, plain.stride)
        self._last = threading.local()

    def forward(self, maps: Any, rois: Tensor) -> Any:
        if isinstance(maps, Quantised):
            return maps.holding(self.forward(maps.values, rois))
        assert len(maps) == 1
        cells, table = in_cells(rois, self.stride), self._table(maps)
        if isinstance(table, RangeMax):
            spans = bin_spans(cells, self.rule, (maps.shape[2], maps.shape[3]), POOLED_SIZE)
            return table(*spans).permute(0, 3, 1, 2)
        pooled = weighted_means(table, cells, self.rule, POOLED_SIZE)
        return pooled.to(maps.dtype) if maps.is_floating_point() else pooled

    def _table(self, maps: Tensor) -> RangeMax | Tensor:
        if getattr(self._last, "maps", None) is not maps:
            by_cell = maps.permute(0, 2, 3, 1).contiguous()
            self._last.maps, self._last.table = (
                maps,
                RangeMax(by_cell[0])
                if self.rule in SPAN_RULES
                else by_cell.to(torch.promote_types(maps.dtype, torch.float32)),
            )
        table: RangeMax | Tensor = self._last.table
        return table
