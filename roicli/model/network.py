"""VGG16, the RPN's layers and the head, at any precision. Each stage can be called alone."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from roicli.model.hardware import FLOAT_TYPES, int8_weight_limit
from roicli.model.int8 import Grid, Int8Layer
from roicli.model.layers import FloatLayer
from roicli.model.spec import CONVS, FCS, OUTPUT_LAYERS, POOLED_CONVS
from roicli.model.weights import Layer, Weights

_INPUT_OF = dict(zip(CONVS[1:], CONVS, strict=False)) | {
    "rpn_conv": CONVS[-1],
    "fc6": CONVS[-1],
    "fc7": "fc6",
}


class Network(nn.Module):
    """Builds the layers called `names`, or all of them."""

    def __init__(
        self, weights: Weights, precision: str = "fp32", names: Iterable[str] | None = None
    ) -> None:
        super().__init__()
        self.spec = weights.spec
        names = weights.layers if names is None else names
        self.layers = nn.ModuleDict({name: _build(weights, name, precision) for name in names})
        step = _image_grid(weights).scale if precision == "int8" else 1.0
        mean = torch.tensor(self.spec.preprocessing.mean)
        gain = 1 / (torch.tensor(self.spec.preprocessing.std) * step)
        self.pixel_gain, self.pixel_offset = (
            nn.Buffer(gain, persistent=False),
            nn.Buffer(-mean * gain, persistent=False),
        )

    def layer(self, name: str) -> FloatLayer | Int8Layer:
        layer = self.layers[name]
        assert isinstance(layer, FloatLayer | Int8Layer)
        return layer

    def snapshot(self, names: Iterable[str]) -> dict[str, Layer]:
        """The present values of float layers."""
        layers = {name: self.layer(name) for name in names}
        return {name: it.snapshot() for name, it in layers.items() if isinstance(it, FloatLayer)}

    def normalise(self, pixels: Tensor) -> Tensor:
        """(..., H, W, 3) RGB in 0-255 becomes the backbone's (N, 3, H, W) input."""
        if self.spec.preprocessing.channel_order == "bgr":
            pixels = pixels.flip(-1)
        if self.pixel_gain.is_cuda:
            pixels = pixels.pin_memory()
        height, width = pixels.shape[-3:-1]
        # Whole rows at a time: broadcasting over three channels does not vectorise.
        rows = pixels.to(self.pixel_gain.device, non_blocking=True).reshape(-1, width * 3).float()
        rows = torch.addcmul(self.pixel_offset.repeat(width), rows, self.pixel_gain.repeat(width))
        return rows.view(-1, height, width, 3).permute(0, 3, 1, 2)

    def backbone(self, maps: Tensor, names: Sequence[str] = CONVS) -> Tensor:
        for name in names:
            maps = self.layer(name)(maps)
            if name in POOLED_CONVS:
                maps = halve(maps, self.spec.preprocessing.ceil_pooling)
        return maps

    def rpn(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Objectness logits (A,) and deltas (A,4) of one image, in y, x, anchor order."""
        hidden = self.layer("rpn_conv")(maps)
        logits, deltas = self.layer("rpn_score")(hidden), self.layer("rpn_delta")(hidden)
        return logits.permute(0, 2, 3, 1).flatten().float(), deltas.permute(0, 2, 3, 1).reshape(
            -1, 4
        ).float()

    def embed(self, pooled: Tensor, names: Sequence[str] = FCS, dropout: float = 0.0) -> Tensor:
        """(R, 7, 7, C) regions through fc6 and fc7."""
        hidden = pooled.flatten(1)
        for name in names:
            hidden = self.layer(name)(hidden)
            if dropout:
                hidden = _drop(hidden, dropout)
        return hidden

    def predict(self, fc7: Tensor) -> tuple[Tensor, Tensor]:
        """Class logits (R,K) and deltas (R,K,4), with training's scaling undone."""
        deltas = self.layer("bbox_pred")(fc7).float().unflatten(1, (-1, 4))
        scales = deltas.new_tensor(self.spec.coding.delta_scales)
        return self.layer("cls_score")(fc7).float(), deltas * scales


def halve(maps: Tensor, ceil: bool) -> Tensor:
    """2x2 max-pooling. torch's own kernel is slow on uint8."""
    if maps.dtype != torch.uint8:
        return functional.max_pool2d(maps, 2, ceil_mode=ceil)
    height, width = maps.shape[2:]
    if ceil and (height % 2 or width % 2):
        maps = functional.pad(maps, (0, width % 2, 0, height % 2))
    maps = torch.maximum(maps[:, :, :-1:2], maps[:, :, 1::2])
    return torch.maximum(maps[..., :-1:2], maps[..., 1::2])


def _drop(values: Tensor, share: float) -> Tensor:
    """Dropout from one random byte a value: torch's own costs more than the layer on a CPU."""
    words = torch.empty(-(-values.numel() // 8), dtype=torch.int64, device=values.device)
    noise = words.random_(-(2**63), None).view(torch.uint8)[: values.numel()].view_as(values)
    cut = round(256 * share)
    return values * ((noise >= cut).to(values.dtype) * (256 / (256 - cut)))


def _image_grid(weights: Weights) -> Grid:
    rules = weights.spec.preprocessing
    extremes = (max(m, 255 - m) / s for m, s in zip(rules.mean, rules.std, strict=True))
    return Grid.covering(max(extremes), signed=True)


def _build(weights: Weights, name: str, precision: str) -> FloatLayer | Int8Layer:
    layer = weights.layers[name]
    if name in OUTPUT_LAYERS:
        return FloatLayer(layer, relu=False)
    if precision != "int8":
        return FloatLayer(layer, relu=True, dtype=FLOAT_TYPES[precision])
    if name in _INPUT_OF:
        source = Grid.covering(weights.ranges[_INPUT_OF[name]][-1], signed=False)
    else:
        source = _image_grid(weights)
    float_output = name in ("rpn_conv", "fc7")
    return Int8Layer(layer, source, weights.ranges[name], float_output, int8_weight_limit())
