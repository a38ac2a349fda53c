"""VGG16 (Simonyan and Zisserman 2015), the backbone of the R-CNN papers."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar

from torch import Tensor, nn

from roicli.errors import UsageError
from roicli.model.backbones.base import Backbone, Width
from roicli.model.hub import HubFile, read_pretrained
from roicli.model.shapes import ShapeCheck
from roicli.model.spec import POOLED_SIZE, Preprocessing, Spec
from roicli.model.weights import Factor, Layer

BLOCKS = (
    ("conv1_1", "conv1_2"),
    ("conv2_1", "conv2_2"),
    ("conv3_1", "conv3_2", "conv3_3"),
    ("conv4_1", "conv4_2", "conv4_3"),
    ("conv5_1", "conv5_2", "conv5_3"),
)
CONVS = tuple(name for block in BLOCKS for name in block)
FEATURE_INDICES = dict(zip(CONVS, (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), strict=True))
# timm's name first, then torchvision's.
_KEYS = {name: (f"features.{index}",) for name, index in FEATURE_INDICES.items()} | {
    "fc6": ("pre_logits.fc1", "classifier.0"),
    "fc7": ("pre_logits.fc2", "classifier.3"),
}


class VGG16(Backbone):
    """Thirteen 3x3 convolutions in five blocks. The map is halved between blocks."""

    title = "VGG16"
    stride = 16
    preprocessing = Preprocessing()
    hub_file = HubFile("timm/vgg16.tv_in1k", "model.safetensors", megabytes=550)
    layer_names = tunable = CONVS
    # A frozen backbone misses what its own photos did not have, such as faint blood platelets.
    tuned_from: ClassVar[Mapping[str, str]] = {"cpu": "conv4_1", "cuda": "conv3_1"}
    # conv1_1 is already cheap, and conv5 holds the most of what ImageNet taught for the least time.
    factorisable = CONVS[1:10]
    # Found by narrowing one layer at a time, and weighing the map's error against the time saved.
    slim: ClassVar[Mapping[str, Width]] = {
        "conv1_1": Width(32), "conv1_2": Width(48, 16),
        "conv2_1": Width(96, 32), "conv2_2": Width(112, 48),
        "conv3_1": Width(192, 64), "conv3_2": Width(224, 64), "conv3_3": Width(256, 80),
        "conv4_1": Width(448, 128), "conv4_2": Width(512, 160), "conv4_3": Width(512, 160),
        "conv5_1": Width(512, 320), "conv5_2": Width(512, 320), "conv5_3": Width(512, 320),
    }  # fmt: skip
    strides: ClassVar[Mapping[str, int]] = {
        name: 2**index for index, block in enumerate(BLOCKS) for name in block
    }

    @classmethod
    def parts(cls, spec: Spec, layers: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
        for number, block in enumerate(BLOCKS, start=1):
            for name in block:
                yield name, layers[name]
                yield name.replace("conv", "relu"), nn.ReLU(inplace=True)
            if number < len(BLOCKS):  # RoI pooling takes the place of pool5
                yield f"pool{number}", nn.MaxPool2d(2, ceil_mode=spec.preprocessing.ceil_pooling)

    @classmethod
    def channels(cls, check: ShapeCheck) -> int:
        channels = 3
        for name in CONVS:
            channels = check.convolution(name, channels)
        return channels

    @classmethod
    def pretrained(cls, names: Iterable[str], path: Path | None) -> dict[str, Layer]:
        """ImageNet's layers, among them fc6 and fc7."""
        tensors = read_pretrained(cls.hub_file, path)
        layers: dict[str, Layer] = {}
        for name in names:
            stored = (
                key for key in _KEYS[name] if {f"{key}.weight", f"{key}.bias"} <= set(tensors)
            )
            if (key := next(stored, None)) is None:
                raise UsageError(f"{path}: no {_KEYS[name][-1]}.weight and .bias; expected a VGG16")
            weight = tensors[f"{key}.weight"].float().clone()
            if name not in CONVS:
                weight = channels_last_columns(weight) if name == "fc6" else weight.flatten(1)
            layers[name] = (Factor(weight, tensors[f"{key}.bias"].float().clone()),)
        return layers


def channels_last_columns(fc6: Tensor) -> Tensor:
    """Reorder fc6's inputs from channel, height, width to height, width, channel."""
    return fc6.reshape(len(fc6), -1, POOLED_SIZE**2).transpose(1, 2).flatten(1)
