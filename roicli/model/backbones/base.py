"""What every backbone has to say about itself."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple

from torch import nn

from roicli.model.hub import HubFile
from roicli.model.shapes import ShapeCheck
from roicli.model.spec import Preprocessing, Spec
from roicli.model.weights import Layer


class Width(NamedTuple):
    """A convolution's output channels and, if it is split in two, the channels in between."""

    channels: int
    rank: int | None = None


class Backbone(nn.Sequential, ABC):
    """A pretrained network that turns (N,3,H,W) images into (N,C,H/stride,W/stride) maps."""

    title: ClassVar[str]
    stride: ClassVar[int]
    preprocessing: ClassVar[Preprocessing]
    hub_file: ClassVar[HubFile]
    layer_names: ClassVar[tuple[str, ...]]  # its layers in a weights file, from the input on
    tunable: ClassVar[tuple[str, ...]] = ()  # training may start at any of these
    tuned_from: ClassVar[Mapping[str, str]] = {}  # and by default does here, by kind of device
    factorisable: ClassVar[tuple[str, ...]] = ()  # `compress` splits each of these in two
    slim: ClassVar[Mapping[str, Width]] = {}  # and, asked for more speed, narrows towards these
    strides: ClassVar[Mapping[str, int]] = {}  # the pixels between each convolution's positions

    def __init__(self, spec: Spec, layers: Mapping[str, nn.Module]) -> None:
        super().__init__(OrderedDict(self.parts(spec, layers)))

    @classmethod
    @abstractmethod
    def parts(cls, spec: Spec, layers: Mapping[str, nn.Module]) -> Iterable[tuple[str, nn.Module]]:
        """Its modules by name, in the order in which they run."""

    @classmethod
    @abstractmethod
    def channels(cls, check: ShapeCheck) -> int:
        """C, after checking that its layers fit together."""

    @classmethod
    @abstractmethod
    def pretrained(cls, names: Iterable[str], path: Path | None) -> dict[str, Layer]:
        """These layers as they were published, from `path` or else from the hub."""

    @classmethod
    def tuned_layers(cls, first_tuned: str | None) -> tuple[str, ...]:
        """The layers in the second half of `split`."""
        return cls.layer_names[cls.layer_names.index(first_tuned) :] if first_tuned else ()

    @classmethod
    def frozen_layers(cls, first_tuned: str | None) -> list[str]:
        """The layers in the first half of `split`."""
        return [name for name in cls.layer_names if name not in cls.tuned_layers(first_tuned)]

    def split(self, first_tuned: str | None) -> tuple[nn.Sequential, nn.Sequential]:
        """The parts before a layer, and those from it on. With None, the second half is empty."""
        parts = list(self.named_children())
        cut = [name for name, _ in parts].index(first_tuned) if first_tuned else len(parts)
        return nn.Sequential(OrderedDict(parts[:cut])), nn.Sequential(OrderedDict(parts[cut:]))
