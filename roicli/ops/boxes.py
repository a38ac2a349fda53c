"""Box maths.

Boxes are float x1, y1, x2, y2 in the last dimension, continuous, width = x2 - x1.
Deltas are dx, dy, dw, dh as in Girshick et al. 2014, appendix C. Sizes are (height, width).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from roicli.ops.devices import constant
from roicli.ops.native import operators

# Growth is capped so that exp() stays finite; this is torchvision's cap.
MAX_LOG_GROWTH = math.log(1000 / 16)
FAR_BOX = (-9.0, -9.0, -8.0, -8.0)  # outside every image


def sizes(boxes: Tensor) -> Tensor:
    """Width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Tensor) -> Tensor:
    width, height = sizes(boxes).unbind(-1)
    return width * height


def has_area(boxes: Tensor) -> Tensor:
    return (sizes(boxes) > 0).all(-1)


def _shared_areas(rows: Tensor, columns: Tensor) -> Tensor:
    a, b = rows.T[:, :, None], columns.T[:, None, :]
    width = (torch.minimum(a[2], b[2]) - torch.maximum(a[0], b[0])).clamp_(min=0)
    height = (torch.minimum(a[3], b[3]) - torch.maximum(a[1], b[1])).clamp_(min=0)
    return width * height


def iou(rows: Tensor, columns: Tensor) -> Tensor:
    """(N,4) against (M,4) gives (N,M)."""
    shared = _shared_areas(rows, columns)
    return shared / (area(rows)[:, None] + area(columns) - shared).clamp_(min=1e-12)


def share_inside(rows: Tensor, columns: Tensor) -> Tensor:
    """(N,M): how much of each of the `rows` lies inside each of the `columns`."""
    return _shared_areas(rows, columns) / area(rows)[:, None].clamp(min=1e-9)


def paired_overlaps(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Row by row, the IoU and the generalised IoU, which also falls as boxes move further apart."""
    low, high = torch.minimum(boxes, others), torch.maximum(boxes, others)
    shared = (low[:, 2:] - high[:, :2]).clamp(min=0).prod(1)
    union = (area(boxes) + area(others) - shared).clamp(min=1e-6)
    hull = (high[:, 2:] - low[:, :2]).prod(1).clamp(min=1e-6)
    return shared / union, shared / union - (hull - union) / hull


def deltas_between(sources: Tensor, targets: Tensor) -> Tensor:
    """The deltas that move `sources` onto `targets`."""
    source_wh, target_wh = sizes(sources), sizes(targets)
    shift = targets[..., :2] + target_wh / 2 - sources[..., :2] - source_wh / 2
    return torch.cat([shift / source_wh, torch.log(target_wh / source_wh)], -1)


def decode(sources: Tensor, deltas: Tensor) -> Tensor:
    source_wh = sizes(sources)
    centres = sources[..., :2] + source_wh * (0.5 + deltas[..., :2])
    half_wh = source_wh * deltas[..., 2:].clamp(max=MAX_LOG_GROWTH).exp() / 2
    return torch.cat([centres - half_wh, centres + half_wh], -1)


def clip(boxes: Tensor, image_hw: tuple[int, int]) -> Tensor:
    height, width = image_hw
    return torch.minimum(boxes.clamp(min=0), constant((width, height, width, height), boxes))


def as_rois(boxes: Sequence[Tensor]) -> Tensor:
    """Each image's (R,4) boxes as rows of [image, x1, y1, x2, y2]."""
    return torch.cat(
        [functional.pad(own.float(), (1, 0), value=image) for image, own in enumerate(boxes)]
    )


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Indices of the boxes kept, best first."""
    kept: Tensor = operators().nms(boxes, scores, threshold)
    return kept


def best_after_nms(ranked: Tensor, wanted: Tensor, threshold: float, count: int) -> Tensor:
    """Indices of the first `count` that NMS keeps among the `wanted` boxes, which come best first.

    Picking those out would make the host wait for a GPU. So the others all become one far box and
    go last, where one of them may be kept.
    """
    order = wanted.argsort(descending=True, stable=True)
    boxes = torch.where(wanted[:, None], ranked, constant(FAR_BOX, ranked))[order]
    ranks = -torch.arange(boxes.shape[0], dtype=boxes.dtype, device=boxes.device)
    if boxes.is_cpu and not torch.compiler.is_exporting():
        # NMS is quadratic, and what it keeps among the best boxes does not depend on the rest.
        kept = nms(boxes[: 4 * count], ranks[: 4 * count], threshold)
        if len(kept) >= count or len(boxes) <= 4 * count:
            return order[kept[:count]]
    return order[nms(boxes, ranks, threshold)[:count]]
