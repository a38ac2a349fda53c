"""Stand-ins for the layers that do not trace as they are."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from roicli.errors import UsageError
from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.fit_head import FitPooling
from roicli.model.pooling import RoIPooling
from roicli.model.spec import POOLED_SIZE, Spec
from roicli.ops.bins import crop_taps
from roicli.ops.native import operators
from roicli.ops.pooling import TORCHVISION_RULES, in_cells


def make_exportable(model: FasterRCNN, spec: Spec) -> None:
    plain = model.pool
    if plain.rule not in (*TORCHVISION_RULES, "crop") or spec.coding.whole_cells:
        raise UsageError(
            f"pooling by {plain.rule} for these weights has no standard ONNX operator; pool, align "
            "and crop can be exported"
        )
    if plain.rule == "crop":
        crop = _CropByAlign(plain.rule, plain.stride)
        model.set_submodule("pool.grid" if isinstance(plain, FitPooling) else "pool", crop)
    for name, part in list(model.backbone.named_children()):
        if isinstance(part, nn.MaxPool2d) and part.ceil_mode:
            # To round up, the tracer would have to know whether each side is odd.
            padding = nn.ConstantPad2d((0, 1, 0, 1), -torch.inf)
            setattr(model.backbone, name, nn.Sequential(padding, nn.MaxPool2d(part.kernel_size)))


class _CropByAlign(RoIPooling):
    """crop_and_resize is one-sample RoIAlign on a box half a step larger, and zero off the map."""

    def forward(self, maps: Tensor, rois: Tensor) -> Tensor:
        points = 2 * POOLED_SIZE
        image, low, high = in_cells(rois, self.stride).split([1, 2, 2], 1)
        half_step = (high - low) / (points - 1) / 2
        larger = torch.cat([image, low - half_step + 0.5, high + half_step + 0.5], 1)
        sampled = operators().roi_align(maps, larger, 1.0, points, points, 1, True)
        columns, rows = (
            crop_taps(low[:, axis], high[:, axis], maps.shape[3 - axis], points).weights.sum(2)
            for axis in (0, 1)
        )
        return functional.max_pool2d(sampled * (rows[:, :, None] * columns[:, None])[:, None], 2)
