"""Where each pooling mode looks, one axis at a time.

Every mode is separable. `low` and `high` are the (R,) box edges on one axis, in cells, and
`length` is the map's size on that axis. Float32 steps follow the originals' order, because a
different rounding moves a bin edge by a whole cell.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Spans(NamedTuple):
    """Cells start <= i < stop of each bin, both (R, size) and inside the map."""

    start: Tensor
    stop: Tensor


class Taps(NamedTuple):
    """Each output is a weighted sum of cells; both are (R, size, taps)."""

    cells: Tensor
    weights: Tensor


def _steps(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def _spans(start: Tensor, stop: Tensor, length: int) -> Spans:
    return Spans(start.clamp(0, length).long(), stop.clamp(0, length).long())


def _round_half_away(values: Tensor) -> Tensor:
    whole = values.trunc()
    return whole + (2 * (values - whole)).trunc()


def roi_pool_spans(low: Tensor, high: Tensor, length: int, size: int) -> Spans:
    first, last = _round_half_away(low)[:, None], _round_half_away(high)[:, None]
    edges = _steps(size + 1, low) * ((last - first + 1).clamp(min=1) / low.new_full((), size))
    return _spans(first + edges[:, :-1].floor(), first + edges[:, 1:].ceil(), length)


def keras_max_spans(low: Tensor, high: Tensor, length: int, size: int) -> Spans:
    bin_length = ((high - low) / low.new_full((), size))[:, None]
    exact_start = low[:, None] + _steps(size, low) * bin_length
    start = exact_start.trunc()
    return _spans(start, torch.maximum((exact_start + bin_length).trunc(), start + 1), length)


def average_taps(low: Tensor, high: Tensor, length: int, size: int) -> Taps:
    start, stop = (edge[..., None] for edge in roi_pool_spans(low, high, length, size))
    cells = start + _steps(max(int((stop - start).max()), 1), start)
    weights = (cells < stop) / (stop - start).clamp(min=1).to(low.dtype)
    return Taps(cells.clamp(max=length - 1), weights)


def _bilinear(points: Tensor, weights: Tensor, last_cell: Tensor | int) -> Taps:
    """(R, size, samples) positions, each shared between the cells on its two sides."""
    last = last_cell if isinstance(last_cell, Tensor) else points.new_full((), last_cell)
    points = torch.minimum(points.clamp(min=0), last)
    below = points.floor()
    fraction = points - below
    cells = torch.cat([below, torch.minimum(below + 1, last)], -1).long()
    return Taps(cells, torch.cat([(1 - fraction) * weights, fraction * weights], -1))


def align_taps(low: Tensor, high: Tensor, length: int, size: int, *, aligned: bool) -> Taps:
    """RoIAlign: half-cell aligned with 2 samples a bin, or the original with one a cell."""
    extent = high - low if aligned else (high - low).clamp(min=1)
    start = (low - 0.5 if aligned else low)[:, None, None]
    bin_length = (extent / size)[:, None, None]
    samples = torch.full_like(bin_length, 2) if aligned else bin_length.ceil()
    sample = _steps(2 if aligned else int(samples.max()), low)
    points = start + _steps(size, low)[:, None] * bin_length + (sample + 0.5) * bin_length / samples
    counted = (points >= -1) & (points <= length) & (sample < samples)
    return _bilinear(points, counted / samples, length - 1)


def corner_align_taps(low: Tensor, high: Tensor, length: int, size: int) -> Taps:
    """jwyang's RoIAlignAvg: the mean of each bin's corners, extrapolated past the last cell."""
    step = ((high - low + 1).clamp(min=0) / size)[:, None]
    corners = low[:, None] + _steps(size + 1, low) * step
    points = torch.stack([corners[:, :-1], corners[:, 1:]], -1)
    below = points.floor().clamp(max=length - 2)
    fraction, weights = points - below, ((points >= 0) & (points < length)) / 2
    cells = torch.cat([below, below + 1], -1).clamp(0, length - 1).long()
    return Taps(cells, torch.cat([(1 - fraction) * weights, fraction * weights], -1))


def crop_taps(low: Tensor, high: Tensor, length: int, size: int) -> Taps:
    """TensorFlow's crop_and_resize: corners included, zero outside the map."""
    last = low.new_full((), max(length - 1, 1))
    low, high = low / last, high / last
    step = (high - low) * (length - 1) / low.new_full((), size - 1)
    points = ((low * (length - 1))[:, None] + _steps(size, low) * step[:, None])[..., None]
    return _bilinear(points, ((points >= 0) & (points <= length - 1)).to(low.dtype), length - 1)


def keras_resize_taps(low: Tensor, high: Tensor, length: int, size: int) -> Taps:
    """A whole-cell slice, which ends with the map, resized by TensorFlow 1's bilinear rule."""
    start = low.trunc().clamp(0, length - 1)[:, None, None]
    extent = torch.minimum((high - low).trunc().clamp(min=1)[:, None, None], length - start)
    points = _steps(size, low)[:, None] * (extent / size)
    cells, weights = _bilinear(points, torch.ones_like(points), extent - 1)
    return Taps(cells + start.long(), weights)
