"""`model/resizing.py`'s rules, in operators that a graph can hold.

ONNX's own Resize is a grey level off here and there, which is enough to change which proposals
survive NMS. So the two filters that work in whole numbers are spelled out, to give the same bytes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from roicli.model.resizing import resize_pixels, scaling_for
from roicli.model.spec import Preprocessing
from roicli.ops.devices import constant

_PILLOW_BITS = 22


def scale_pixels(photo: Tensor, rules: Preprocessing, stride: int) -> tuple[Tensor, Tensor]:
    """`scale_photo` for (H,W,3) uint8: the input's pixels, and its (x, y) scale."""
    photo_hw = constant(photo.shape[:2], torch.zeros((), dtype=torch.float64))
    scaling = scaling_for(photo_hw, rules, stride)
    height, width = scaling.input_hw.tolist()
    if torch.compiler.is_exporting():
        # The tracer asks whether a map has several cells. The graph is the same if it has one.
        torch._check(height >= 4 * stride)
        torch._check(width >= 4 * stride)

    def by_axis(resample: Callable[[Tensor, int, int], Tensor]) -> Tensor:
        return resample(resample(photo.transpose(0, 1), width, 0).transpose(0, 1), height, 1)

    antialiased = by_axis(lambda lines, new, _: _filtered(lines, new, cubic=False))
    if rules.resize == "antialiased":
        return antialiased, scaling.scale
    if rules.resize == "pillow-cubic":
        pixels = by_axis(lambda lines, new, _: _filtered(lines, new, cubic=True))
    elif rules.resize == "opencv-linear":
        pixels = by_axis(lambda lines, new, axis: _stepped(lines, new, scaling.scale[axis]))
    else:
        pixels = resize_pixels(photo, (height, width), rules.resize)
    return torch.where(scaling.is_sliver, antialiased.float(), pixels.float()), scaling.scale


def _filtered(lines: Tensor, new: int, cubic: bool) -> Tensor:
    """Pillow's bicubic filter, or torch's antialiased bilinear one, along the first axis."""
    old = lines.shape[0]
    centres = torch.arange(new, dtype=torch.float64)[:, None] + 0.5
    step = torch.div(*constant((old, new), centres))
    centres, stretch = centres * step, step.clamp(min=1)
    reach = stretch * (2 if cubic else 1)
    taps = (2 * reach).ceil().long().item()
    torch._check(taps >= 2)
    sources = (centres - reach + 0.5).floor() + torch.arange(taps)
    distance = ((sources - centres + 0.5) / stretch).abs()
    weights = _cubic(distance) if cubic else (1 - distance).clamp(min=0)
    weights = weights * ((sources >= 0) & (sources < old))
    weights = weights / weights.sum(1, keepdim=True)
    unit = weights.new_tensor(2**_PILLOW_BITS) if cubic else _unit_for_int16(weights.max())
    whole = (weights.sign() * (weights.abs() * unit + 0.5).floor()).int()
    sums = _mixed(lines, sources, whole)
    return (sums / unit + 0.5).floor().clamp(0, 255).to(torch.uint8)


def _cubic(x: Tensor) -> Tensor:
    """Keys's kernel, with a = -0.5."""
    outer = -0.5 * (((x - 5) * x + 8) * x - 4) * (x < 2)
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)


def _unit_for_int16(largest_weight: Tensor) -> Tensor:
    """torch counts its weights in the finest power of two that lets all fit in an int16."""
    units = largest_weight.new_tensor([2**bits for bits in range(_PILLOW_BITS + 1)])
    return (units * (largest_weight * units + 0.5 < 2**15)).max()


def _stepped(lines: Tensor, new: int, zoom: Tensor) -> Tensor:
    """OpenCV's bilinear rule, which steps by the zoom, along the first axis."""
    step = (1 / zoom).float()
    points = ((torch.arange(new)[:, None] + 0.5) * step - 0.5).clamp(min=0)
    below = points.floor()
    weights = torch.cat([1 - (points - below), points - below], 1)
    return _mixed(lines, torch.cat([below, below + 1], 1), weights)


def _mixed(lines: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Each new line is a weighted sum of old ones. `sources` and `weights` are (new, taps)."""
    taken = lines.flatten(1)[sources.long().clamp(0, lines.shape[0] - 1)]
    sums: Tensor = torch.bmm(weights[:, None], taken.to(weights.dtype))[:, 0].unflatten(
        1, lines.shape[1:]
    )
    return sums
