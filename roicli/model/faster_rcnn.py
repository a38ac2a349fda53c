"""The whole detector: backbone → RPN → RoI pooling → head → decode (docs/how-it-works.md).

N counts images, R regions, K classes with the background, C channels. s is the backbone's stride.
A row of `rois` is [image, x1, y1, x2, y2], in the pixels of `images`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from roicli.model.coder import BoxCoder
from roicli.model.head import Head, Scores
from roicli.model.pooling import RoIPooling
from roicli.model.rpn import RegionProposalNetwork
from roicli.ops.boxes import as_rois


class FasterRCNN(nn.Module):
    """Faster R-CNN (Ren, He, Girshick and Sun 2015). Each stage can be called alone."""

    def __init__(
        self,
        backbone: nn.Module,
        rpn: RegionProposalNetwork | None,
        pool: RoIPooling,
        head: Head,
        coder: Callable[..., BoxCoder],
    ) -> None:
        super().__init__()
        self.backbone, self.rpn, self.pool, self.head, self.coder = backbone, rpn, pool, head, coder

    def forward(self, images: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        """What is in these boxes? (N,3,H,W) and (R,5) give logits (R,K) and deltas (R,K,4)."""
        maps = self.backbone(images)
        scores = self.score(maps, rois)
        return scores.logits, scores.deltas

    def detect(self, images: Tensor, count: int = 300) -> tuple[Tensor, Tensor, Tensor]:
        """Both stages: the rois (R,5), each class's probability (R,K) and its box (R,K,4)."""
        coder = self.coder(images.shape[2:])
        maps = self.backbone(images)  # (N,C,H/s,W/s)
        proposals = self.propose(maps, coder, count)  # for each image, (count,4) boxes and scores
        rois = as_rois([boxes for boxes, _ in proposals])  # (R,5)
        scores = self.score(maps, rois)
        boxes = coder.decode(coder.to_photo(rois[:, None, 1:]), scores.deltas)  # (R,K,4)
        return rois, scores.logits.softmax(1), boxes

    @torch.no_grad()
    def propose(self, maps: Tensor, coder: BoxCoder, count: int) -> list[tuple[Tensor, Tensor]]:
        """The first stage: where might there be an object, of any class?"""
        assert self.rpn is not None, "a Fast R-CNN has no RPN"
        anchors, objectness, deltas = self.rpn(maps)  # (A,4), (N,A), (N,A,4)
        return [
            self.rpn.select(anchors, *of_image, coder, count)
            for of_image in zip(objectness, deltas, strict=True)
        ]

    def score(self, maps: Tensor, rois: Tensor) -> Scores:
        """The second stage: which class is each region, and where is its object exactly?"""
        pooled = self.pool(maps, rois)  # (R,C,7,7)
        scores: Scores = self.head(pooled)  # logits (R,K), deltas (R,K,4)
        return scores

    def features(self, maps: Tensor, rois: Tensor, layer: str) -> Tensor:
        """The second stage, stopped at one of the head's layers."""
        return self.head.features(self.pool(maps, rois), layer)
