"""A vector for each box of a photo, from one pass of SigLIP over the whole of it."""

import math

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from roicli.model.normalise import Normalise
from roicli.model.resizing import resize
from roicli.model.spec import Preprocessing
from roicli.model.transformer import TransformerBlock
from roicli.ops.devices import constant, to_device
from roicli.prompting.published import Published
from roicli.prompting.shipped import Shipped
from roicli.prompting.siglip import PATCH, AttentionHead, ImageTower, Read, products_in
from roicli.speed.hardware import FLOAT_TYPES, float_precision
from roicli.speed.transformer import QuickAttention

TOKENS = 280  # for a photo; twice as many are no more accurate, since SigLIP learnt on 196
_PIXELS = Preprocessing(mean=(127.5, 127.5, 127.5), std=(127.5, 127.5, 127.5))
# Every token has attended to the whole photo, so a cup's vector is partly its table's. Taking
# away some of the vector of the box's surroundings leaves more of what is the box's own.
_SURROUNDINGS, _SURROUNDINGS_SHARE, _SURROUNDINGS_KEENNESS = 1.7, 0.33, 0.5


class RegionEncoder(nn.Module):
    """SigLIP's image side. Boxes are (R,4) in shares of the picture's width and height."""

    def __init__(self, published: Published, precision: str, device: torch.device) -> None:
        super().__init__()
        self.dtype, self.device = FLOAT_TYPES[float_precision(precision)], device
        layers = published.image_layers(self.dtype)
        self.normalise = Normalise(_PIXELS, self.dtype)
        self.tower, self.head = ImageTower(layers), AttentionHead(layers)
        self.correction: Tensor | None
        self.register_buffer("correction", Shipped.of(published.fingerprint).correction)
        if device.type == "cpu" and self.dtype == torch.bfloat16:
            for block in self.tower.blocks:
                assert isinstance(block, TransformerBlock)
                block.attention = QuickAttention()
        self.to(device)

    def read(self, picture: Image.Image, tokens: int = TOKENS) -> Read:
        """Runs the tower, on about so many patches in the picture's own proportions."""
        zoom = math.sqrt(tokens / (picture.width * picture.height))
        height, width = (
            min(max(round(side * zoom), 1), tokens) * PATCH for side in picture.size[::-1]
        )
        pixels = to_device(resize(picture, (height, width), "pillow-cubic"), self.device)
        with products_in(self.dtype, self.device):
            return self.head.read(self.tower(self.normalise(pixels[None]))[0])

    def forward(self, read: Read, boxes: Tensor) -> Tensor:
        """(R,C) vectors, to be compared with those of names."""
        cells = boxes.float()
        cells = cells * constant(read.appeal.shape[:0:-1] * 2, cells)
        with products_in(self.dtype, self.device):
            own = self.head(read, cells, keenness=0)
            around = self.head(read, grown(cells, _SURROUNDINGS), _SURROUNDINGS_KEENNESS)
        vectors: Tensor = (own - _SURROUNDINGS_SHARE * around) / (1 - _SURROUNDINGS_SHARE)
        return vectors if self.correction is None else corrected(vectors, self.correction)


def corrected(vectors: Tensor, correction: Tensor) -> Tensor:
    """SigLIP learnt from captions of whole photos. A small linear change suits it to boxes."""
    return vectors + functional.linear(vectors, correction[:, :-1], correction[:, -1])


def grown(boxes: Tensor, factor: float) -> Tensor:
    margins = (boxes[:, 2:] - boxes[:, :2]) * (factor - 1) / 2
    return boxes + torch.cat([-margins, margins], 1)
