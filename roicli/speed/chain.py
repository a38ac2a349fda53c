"""A chain of convolutions, such as VGG16, in int8. Only the output layers stay in floats."""

from collections.abc import Callable

from torch import Tensor, nn

from roicli.model.backbones import backbone_of
from roicli.model.spec import FCS, OUTPUT_LAYERS
from roicli.model.weights import Factor, Weights, multiplied_out
from roicli.speed.hardware import int8_weight_limit
from roicli.speed.int8 import Int8FirstLayer, Int8Layer, Int8MaxPool, float_linear
from roicli.speed.overflow import GuardedBackbone

_BEFORE_OUTPUT_LAYERS = ("rpn_conv", "fc7")
# Between a head layer's factors, the largest values are no outliers: they shift every output.
_HEAD_HEADROOM = 1.5


class _OutputLayer(nn.Module):
    """A float layer over rows, or a 1x1 convolution over maps.

    torch's own convolution adds up in another order on one thread than on two, so a photo would
    get other proposals alone than among many.
    """

    def __init__(self, factor: Factor) -> None:
        super().__init__()
        self._weight = factor.weight.flatten(1)
        self._bias = None if factor.bias is None else factor.bias.float()

    def forward(self, values: Tensor) -> Tensor:
        return float_linear(values.movedim(1, -1), self._weight, self._bias).movedim(-1, 1)


def int8_layer(weights: Weights, name: str) -> nn.Module:
    if name in OUTPUT_LAYERS:
        return _OutputLayer(*multiplied_out(weights.layers[name]))
    *middles, last = weights.ranges[name]
    headroom = _HEAD_HEADROOM if name in FCS else 1
    ranges = [*(headroom * middle for middle in middles), last]
    stored = weights.layers[name], ranges, int8_weight_limit()
    if name == backbone_of(weights.spec).layer_names[0]:
        return Int8FirstLayer(*stored, weights.spec.preprocessing)
    return Int8Layer(*stored, float_output=name in _BEFORE_OUTPUT_LAYERS)


def int8_backbone(backbone: nn.Module, build_exact: Callable[[], nn.Module]) -> nn.Module:
    """Swaps the parts between its int8 layers. It and what `build_exact` builds take pixels."""
    for name, part in list(backbone.named_children()):
        if isinstance(part, nn.ReLU):  # the int8 layer before it has done that
            setattr(backbone, name, nn.Identity())
        elif isinstance(part, nn.MaxPool2d):
            setattr(backbone, name, Int8MaxPool(part.ceil_mode))
    return GuardedBackbone(backbone, build_exact)
