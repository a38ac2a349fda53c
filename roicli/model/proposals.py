"""From the RPN's outputs to boxes, in the network's input pixels."""

import torch
from torch import Tensor

from roicli.model.spec import STRIDE, BoxCoding, Rpn
from roicli.ops.boxes import clip, decode, nms, sizes


def anchors_at(indices: Tensor, rpn: Rpn, map_width: int) -> Tensor:
    """The anchors at these places in y, x, anchor order."""
    cell = indices // len(rpn.anchors)
    shift = torch.stack([cell % map_width, cell // map_width], 1).repeat(1, 2) * STRIDE
    return torch.tensor(rpn.anchors, device=indices.device)[indices % len(rpn.anchors)] + shift


def select_proposals(
    logits: Tensor,
    deltas: Tensor,
    map_hw: tuple[int, int],
    input_hw: tuple[int, int],
    rpn: Rpn,
    coding: BoxCoding,
    count: int,
    zoom: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Up to `count` boxes, best first, and their objectness."""
    logits, best = logits.topk(min(max(rpn.before_nms, 4 * count), len(logits)))
    boxes = decode(anchors_at(best, rpn, map_hw[1]), deltas[best])
    if coding.whole_cells:
        boxes = clip(
            snap_to_cells(boxes, at_least=1), ((map_hw[0] - 1) * STRIDE, (map_hw[1] - 1) * STRIDE)
        )
    else:
        boxes = clip(boxes, (input_hw[0] - coding.inclusive, input_hw[1] - coding.inclusive))
    min_size = rpn.min_size * (zoom if rpn.min_size_in_photo_pixels else 1)
    large = (sizes(boxes) + coding.extra_width >= min_size).all(1)
    boxes, logits = boxes[large], logits[large]
    widened = boxes + boxes.new_tensor([0, 0, 1, 1]) * rpn.nms_extra_width
    # NMS is quadratic, and what it keeps among the best boxes does not depend on the rest.
    for prefix in (4 * count, len(boxes)):
        kept = nms(widened[:prefix], logits[:prefix], rpn.nms)[:count]
        if len(kept) == count:
            break
    return boxes[kept], logits[kept].sigmoid()


def snap_to_cells(boxes: Tensor, at_least: int = 0) -> Tensor:
    """keras-frcnn rounds x, y, width and height to whole cells."""
    corner = (boxes[..., :2] / STRIDE).round()
    extent = (sizes(boxes) / STRIDE).round().clamp(min=at_least)
    return torch.cat([corner, corner + extent], -1) * STRIDE
