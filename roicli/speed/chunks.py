"""The second stage on a few regions at a time, so that its memory does not grow with them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.head import Scores

# On a CPU, few enough for the pooled values to stay in cache.
_CPU_CHUNK, _GPU_CHUNK = 320, 2048


class ChunkedRCNN(FasterRCNN):
    def score(self, maps: Tensor, rois: Tensor) -> Scores:
        of_chunk = super().score
        return Scores(*_in_chunks(lambda chunk: of_chunk(maps, chunk).columns(), rois))

    def features(self, maps: Tensor, rois: Tensor, layer: str) -> Tensor:
        of_chunk = super().features
        return _in_chunks(lambda chunk: [of_chunk(maps, chunk, layer).float()], rois)[0]


def _in_chunks(work: Callable[[Tensor], Sequence[Tensor]], rois: Tensor) -> Sequence[Tensor]:
    """`work(rois)`. When a GPU's memory runs out, the chunks shrink."""
    size, done = _CPU_CHUNK if rois.is_cpu else _GPU_CHUNK, 0
    columns: list[Tensor] = []
    while not columns or done < len(rois):
        try:
            parts = work(rois[done : done + size])
        except torch.OutOfMemoryError:
            if size == 1:
                raise
            size //= 2
            continue
        if len(rois) <= size:
            return parts
        columns = columns or [part.new_empty(len(rois), *part.shape[1:]) for part in parts]
        for column, part in zip(columns, parts, strict=True):
            column[done : done + size] = part
        done += size
    return columns
