"""`roicli.pool`: RoI pooling for users' own feature maps."""

import torch
from torch import Tensor

from roicli.choices import POOL_MODES
from roicli.ops.pooling import in_cells, pool_regions


def pool(
    features: Tensor, rois: Tensor, mode: str = "pool", size: int = 7, stride: float = 16
) -> Tensor:
    """Pool (N,C,H,W) features at (R,5) `[image, x1, y1, x2, y2]` rows, given in input pixels.

    Returns (R, C, size, size) in the features' dtype. Gradients flow to `features` only.
    """
    features = torch.as_tensor(features)
    rois = torch.as_tensor(rois).detach().to(features.device, torch.float32)
    _check(features, rois, mode, size, stride)
    return pool_regions(features, in_cells(rois, stride), mode, size).contiguous()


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
