"""RoI pooling in six modes. `bins` says where each one looks; this gathers the values."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from roicli.ops import bins
from roicli.ops.native import operators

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
TORCHVISION_RULES = ("pool", *TORCHVISION_ALIGN)


def in_cells(rois: Tensor, stride: float) -> Tensor:
    """(R,5) rows in the image's pixels, measured in cells of its feature map."""
    return torch.cat([rois[:, :1], rois[:, 1:] / stride], 1)


def pool_regions(maps: Tensor, rois: Tensor, rule: str, size: int) -> Tensor:
    """(N,C,H,W) maps and (R,5) rois, measured in cells, give (R,C,size,size)."""
    # Half precision has too few digits for the boxes, which take the maps' type.
    exact = maps.to(torch.promote_types(maps.dtype, torch.float32))
    kernels = operators(differentiable=maps.requires_grad)
    pooled: Tensor
    if rule == "pool":
        pooled = kernels.roi_pool(exact, rois.to(exact.dtype), 1.0, size, size)[0]
    elif rule in TORCHVISION_ALIGN:
        settings = TORCHVISION_ALIGN[rule]
        pooled = kernels.roi_align(exact, rois.to(exact.dtype), 1.0, size, size, *settings)
    elif rule in SPAN_RULES:
        pooled = _maxima(exact, rois, rule, size)
    else:
        pooled = weighted_means(exact.permute(0, 2, 3, 1).contiguous(), rois, rule, size)
    return pooled.to(maps.dtype)


def bin_spans(rois: Tensor, rule: str, map_hw: tuple[int, int], size: int) -> list[bins.Spans]:
    """The rows and the columns of each bin, for a rule that takes maxima."""
    return [
        SPAN_RULES[rule](rois[:, 2 - axis], rois[:, 4 - axis], map_hw[axis], size)
        for axis in (0, 1)
    ]


def _maxima(maps: Tensor, rois: Tensor, rule: str, size: int) -> Tensor:
    """Any bins' maxima: each bin is a region of its own, pooled to one value."""
    rows, columns = bin_spans(rois, rule, (maps.shape[2], maps.shape[3]), size)
    top, bottom = rows.start[:, :, None], rows.stop[:, :, None] - 1
    left, right = columns.start[:, None], columns.stop[:, None] - 1
    each = torch.stack(torch.broadcast_tensors(rois[:, 0, None, None], left, top, right, bottom), 3)
    values = pool_regions(maps, each.flatten(0, 2), "pool", 1).view(*each.shape[:3], maps.shape[1])
    return (values * ((top <= bottom) & (left <= right))[..., None]).permute(0, 3, 1, 2)


def weighted_means(maps: Tensor, rois: Tensor, rule: str, size: int) -> Tensor:
    """As `pool_regions`, for a rule that mixes cells, on contiguous (N,H,W,C) maps."""
    _, height, width, channels = maps.shape
    if not len(rois):
        return maps[:1, :1, :1].expand(1, size, size, -1)[:0].permute(0, 3, 1, 2)
    image, left, top, right, bottom = rois.unbind(1)
    points = 2 * size if rule == "crop" else size
    rows = TAP_RULES[rule](top, bottom, height, points)
    columns = TAP_RULES[rule](left, right, width, points)
    first_cells = (rows.cells + image.long()[:, None, None] * height) * width
    cells = (first_cells[:, :, None, :, None] + columns.cells[:, None, :, None]).flatten(0, 2)
    weights = (rows.weights[:, :, None, :, None] * columns.weights[:, None, :, None]).flatten(0, 2)
    cells, weights, offsets = cells.flatten(1), weights.flatten(1).to(maps.dtype), None
    if cells.shape[1] > 16:  # padded to the largest bin, so mostly zeros
        used = weights != 0
        offsets = used.sum(1).cumsum(0) - used.sum(1)
        cells, weights = cells[used], weights[used]
    # An embedding bag takes weighted sums of rows with no intermediate.
    sums = functional.embedding_bag(
        cells, maps.view(-1, channels), offsets, mode="sum", per_sample_weights=weights
    )
    sampled = sums.view(-1, points, points, channels).permute(0, 3, 1, 2)
    return functional.max_pool2d(sampled, 2) if rule == "crop" else sampled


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
