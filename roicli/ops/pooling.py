"""RoI pooling in six modes. `bins` says where each one looks; this gathers the values."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from roicli.choices import POOL_MODES
from roicli.ops import bins
from roicli.ops.native import operators
from roicli.ops.range_max import RangeMax

SPAN_RULES: dict[str, Callable[..., bins.Spans]] = {
    "pool": bins.roi_pool_spans,
    "keras-max": bins.keras_max_spans,
}
# The two extra kinds of `align` are only ever named by converted weights.
TAP_RULES: dict[str, Callable[..., bins.Taps]] = {
    "align": partial(bins.align_taps, aligned=True),
    "align-unaligned": partial(bins.align_taps, aligned=False),
    "align-corners": bins.corner_align_taps,
    "avg": bins.average_taps,
    "crop": bins.crop_taps,
    "keras-resize": bins.keras_resize_taps,
}
TORCHVISION_ALIGN = {"align": (2, True), "align-unaligned": (0, False)}  # sampling ratio, aligned


class Pooler:
    """Pools boxes from one (C, H, W) map, and keeps the tables that later calls can share.

    With `native`, RoIPool and RoIAlign are torchvision's kernels; without, quicker CPU stand-ins.
    A uint8 map gives uint8 maxima and float32 means.
    """

    def __init__(self, feature_map: Tensor, mode: str, native: bool, size: int = 7) -> None:
        self._map, self._mode, self._native, self._size = feature_map, mode, native, size

    def __call__(self, cell_boxes: Tensor) -> Tensor:
        """(R,4) boxes, measured in cells, give (R, size, size, C)."""
        size = self._size
        if not len(cell_boxes):
            return self._map[None, None, None, :, 0, 0].expand(1, size, size, -1)[:0]
        if self._native and (self._mode == "pool" or self._mode in TORCHVISION_ALIGN):
            return self._torchvision(cell_boxes).permute(0, 2, 3, 1)
        _, height, width = self._map.shape
        left, top, right, bottom = cell_boxes.unbind(1)
        if spans := SPAN_RULES.get(self._mode):
            return self._range_max(
                spans(top, bottom, height, size), spans(left, right, width, size)
            )
        taps, points = TAP_RULES[self._mode], 2 * size if self._mode == "crop" else size
        sampled = self._sample(taps(top, bottom, height, points), taps(left, right, width, points))
        if self._mode == "crop":
            sampled = functional.max_pool2d(sampled.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        return sampled

    @cached_property
    def _range_max(self) -> RangeMax:
        return RangeMax(self._map.permute(1, 2, 0).contiguous())

    @cached_property
    def _float_map(self) -> Tensor:
        return self._map.to(torch.promote_types(self._map.dtype, torch.float32))

    @cached_property
    def _cell_vectors(self) -> Tensor:
        return self._float_map.flatten(1).T.contiguous()

    def _torchvision(self, cell_boxes: Tensor) -> Tensor:
        kernels = operators(differentiable=self._map.requires_grad)
        maps = self._float_map[None]
        shared = (maps, functional.pad(cell_boxes, (1, 0)).to(maps), 1.0, self._size, self._size)
        pooled: Tensor = (
            kernels.roi_pool(*shared)[0]
            if self._mode == "pool"
            else kernels.roi_align(*shared, *TORCHVISION_ALIGN[self._mode])
        )
        return pooled

    def _sample(self, rows: bins.Taps, columns: bins.Taps) -> Tensor:
        """Weighted sums of cell vectors: an embedding bag does that with no intermediate."""
        by_row, by_column = (
            (slice(None), slice(None), None, slice(None), None),
            (slice(None), None, slice(None), None),
        )
        cells = (rows.cells * self._map.shape[2])[by_row] + columns.cells[by_column]
        weights = (rows.weights[by_row] * columns.weights[by_column]).to(self._cell_vectors.dtype)
        grid = cells.shape[:3]
        cells, weights = cells.reshape(grid.numel(), -1), weights.reshape(grid.numel(), -1)
        offsets = None
        if cells.shape[1] > 16:  # padded to the largest bin, so mostly zeros
            used = weights != 0
            offsets = used.sum(1).cumsum(0) - used.sum(1)
            cells, weights = cells[used], weights[used]
        sums = functional.embedding_bag(
            cells, self._cell_vectors, offsets, mode="sum", per_sample_weights=weights
        )
        return sums.view(*grid, -1)


def bin_cells(rule: str, low: float, high: float, length: int, size: int = 7) -> list[range]:
    """Which cells of one axis each bin reads."""
    edges = torch.tensor([low]), torch.tensor([high])
    if spans := SPAN_RULES.get(rule):
        starts, stops = (edge[0].tolist() for edge in spans(*edges, length, size))
        return [range(start, stop) for start, stop in zip(starts, stops, strict=True)]
    taps = TAP_RULES[rule](*edges, length, 2 * size if rule == "crop" else size)
    used = (
        cells[weights != 0].tolist()
        for cells, weights in zip(*(part.view(size, -1) for part in taps), strict=True)
    )
    return [range(min(cells), max(cells) + 1) if cells else range(0) for cells in used]


def pool(
    features: Tensor, rois: Tensor, mode: str = "pool", size: int = 7, stride: float = 16
) -> Tensor:
    """Pool (N,C,H,W) features at (R,5) `[image, x1, y1, x2, y2]` rows, given in input pixels.

    Returns (R, C, size, size) in the features' dtype. Gradients flow to `features` only.
    """
    features = torch.as_tensor(features)
    rois = torch.as_tensor(rois).detach().to(features.device, torch.float32)
    _check(features, rois, mode, size, stride)
    pooled = features.new_zeros(len(rois), size, size, features.shape[1])
    for image in rois[:, 0].unique().long().tolist() or [0]:
        rows = (rois[:, 0] == image).nonzero()[:, 0]
        pooler = Pooler(features[image], mode, native=True, size=size)
        pooled[rows] = pooler(rois[rows, 1:] / stride).to(pooled.dtype)
    return pooled.permute(0, 3, 1, 2).contiguous()


def _check(features: Tensor, rois: Tensor, mode: str, size: int, stride: float) -> None:
    if mode not in POOL_MODES:
        raise ValueError(f"unknown pooling mode {mode!r}; choose from {', '.join(POOL_MODES)}")
    if features.ndim != 4 or not features.is_floating_point() or not features.numel():
        raise ValueError(
            f"features must be float (N,C,H,W), not {features.dtype} {tuple(features.shape)}"
        )
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois must be (R,5) [image, x1, y1, x2, y2], not {tuple(rois.shape)}")
    if size < 1 or not stride > 0:
        raise ValueError(f"size and stride must be positive, not {size} and {stride}")
    images = rois[:, 0]
    faults = {
        "is not finite, or lies over a million cells away": ~(rois.abs() < 1e6 * stride).all(1),
        "has x2 < x1 or y2 < y1": (rois[:, 3:] < rois[:, 1:3]).any(1),
        f"names none of the {len(features)} images": images
        != images.trunc().clamp(0, len(features) - 1),
    }
    for fault, rows in faults.items():
        if rows.any():
            raise ValueError(f"roi {int(rows.nonzero()[0])} {fault}")
