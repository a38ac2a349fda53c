"""Fast R-CNN's head: two hidden layers, then a score and a box for each class."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from roicli.errors import check_choice
from roicli.model.layers import in_float32
from roicli.model.shapes import ShapeCheck
from roicli.model.spec import POOLED_SIZE


class Scores(NamedTuple):
    """The head's answer for R regions: class `logits` (R,K) and box `deltas` (R,K,4).

    Some heads add `fit` (R,), the logit of each region's IoU with its object.
    """

    logits: Tensor
    deltas: Tensor
    fit: Tensor | None = None

    def columns(self) -> list[Tensor]:
        return [column for column in self if column is not None]


class Head(nn.Module):
    """The layers after RoI pooling (Girshick 2015)."""

    feature_layers: tuple[str, ...] = ("fc7", "fc6", "pool5")  # the first is the default

    def __init__(
        self, layers: Mapping[str, nn.Module], delta_scales: Sequence[float], dropout: float
    ) -> None:
        super().__init__()
        self.fc6, self.fc7 = layers["fc6"], layers["fc7"]
        self.cls_score, self.bbox_pred = layers["cls_score"], layers["bbox_pred"]
        self.dropout: nn.Module = nn.Dropout(dropout)
        # Deltas are learnt at about unit variance, so that their loss weighs as the classes' does.
        self.delta_scales = nn.Buffer(torch.tensor(delta_scales).float(), persistent=False)

    def forward(self, pooled: Tensor) -> Scores:
        return self.outputs(pooled, self.features(pooled, "fc7"))

    def outputs(self, pooled: Tensor, fc7: Tensor) -> Scores:
        fc7 = in_float32(self.dropout(fc7))  # (R,4096)
        logits = self.cls_score(fc7)  # (R,K)
        deltas = self.bbox_pred(fc7).unflatten(1, (-1, 4))  # (R,K,4)
        return Scores(logits.float(), deltas * self.delta_scales)

    def features(self, pooled: Tensor, layer: str) -> Tensor:
        if layer == "pool5":
            return pooled
        fc6: Tensor = self.fc6(pooled.permute(0, 2, 3, 1).flatten(1)).relu_()  # rows, columns, C
        return fc6 if layer == "fc6" else self.fc7(self.dropout(fc6)).relu_()

    def feature_layer(self, name: str | None) -> str:
        check_choice("layer", name, self.feature_layers)
        return name or self.feature_layers[0]

    @classmethod
    def check(cls, check: ShapeCheck, channels: int, class_count: int) -> None:
        width = check.linear("fc7", check.linear("fc6", channels * POOLED_SIZE**2))
        if class_count:
            check.linear("cls_score", width, class_count)
            check.linear("bbox_pred", width, 4 * class_count)
