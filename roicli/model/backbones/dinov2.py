"""DINOv2 small with registers (Oquab et al. 2024; Darcet et al. 2024), frozen, under a neck."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from roicli.errors import UsageError
from roicli.model.backbones.base import Backbone
from roicli.model.hub import HubFile, read_pretrained
from roicli.model.shapes import ShapeCheck
from roicli.model.spec import Preprocessing, Spec
from roicli.model.transformer import BLOCK_LAYERS, TransformerBlock, as_patches, positions_at
from roicli.model.weights import Factor, Layer

_PATCH = 14
PREFIX_TOKENS = 5  # a class token and four registers, which stand for no patch
BLOCKS = tuple(f"block{number}" for number in range(1, 13))
PUBLISHED_LAYERS = (
    "patches", "positions", "prefix",
    *(f"{block}_{part}" for block in BLOCKS for part in BLOCK_LAYERS),
)  # fmt: skip
# Block 8 still knows where edges are, and block 12 knows best what things are. Their norms are
# ours: they give each channel zero mean and unit variance over everyday photos.
TAP_NORMS = {"block8": "block8_out", "block12": "block12_out"}
NECK_LAYERS = (
    "neck_in",
    *(f"neck{number}_{part}" for number in (1, 2) for part in ("norm", "conv", "mix")),
    "neck_norm", "neck_out",
)  # fmt: skip
_PUBLISHED_KEYS = {"qkv": "attn.qkv", "proj": "attn.proj", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}
_LAYER_SCALES = {"proj": "ls1.gamma", "fc2": "ls2.gamma"}


class Dinov2(Backbone):
    """Its map holds the neck's channels, which training shapes, and then block 12's own."""

    title = "DINOv2 small"
    stride = _PATCH
    preprocessing = Preprocessing(short_side=448, long_side_cap=756, side_multiple=_PATCH)
    hub_file = HubFile(
        "timm/vit_small_patch14_reg4_dinov2.lvd142m",
        "model.safetensors",
        megabytes=88,
        revision="c04b5193082a8d5b0c4856c7937384a48136c5de",
    )
    layer_names = (*PUBLISHED_LAYERS, *TAP_NORMS.values(), *NECK_LAYERS)

    @classmethod
    def parts(cls, spec: Spec, layers: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
        yield "transformer", Transformer(layers)
        yield "neck", Neck(layers)

    @classmethod
    def tuned_layers(cls, first_tuned: str | None) -> tuple[str, ...]:
        return NECK_LAYERS

    def split(self, first_tuned: str | None) -> tuple[nn.Sequential, nn.Sequential]:
        frozen, tuned = (nn.Sequential(OrderedDict([part])) for part in self.named_children())
        return frozen, tuned

    @classmethod
    def channels(cls, check: ShapeCheck) -> int:
        tokens = check.linear("patches", 3 * _PATCH**2)
        for name in TAP_NORMS.values():
            check.norm(name, tokens)
        width = check.linear("neck_in", len(TAP_NORMS) * tokens)
        for number in (1, 2):
            check.norm(f"neck{number}_norm", width)
            check.linear(f"neck{number}_mix", check.convolution(f"neck{number}_conv", width), width)
        return check.linear("neck_out", check.norm("neck_norm", width)) + tokens

    @classmethod
    def pretrained(cls, names: Iterable[str], path: Path | None) -> dict[str, Layer]:
        tensors = read_pretrained(cls.hub_file, path)
        try:
            return {name: (_published(tensors, name),) for name in names}
        except KeyError as error:
            raise UsageError(f"{path}: no {error}; expected {cls.hub_file.repository}") from error


class Transformer(nn.Module):
    """(N,3,H,W) images become the outputs of the tapped blocks, side by side in one map."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.patches = layers["patches"]
        self.positions = layers["positions"].get_parameter("weight")
        self.prefix = layers["prefix"].get_parameter("weight")
        self.blocks = nn.ModuleDict({name: TransformerBlock(layers, name) for name in BLOCKS})
        self.norms = nn.ModuleDict({block: layers[norm] for block, norm in TAP_NORMS.items()})

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(as_patches(images, _PATCH))  # (N,h,w,C)
        count, height, width, _ = patches.shape
        tokens = patches.flatten(1, 2) + positions_at(self.positions, height, width)
        tokens, taps = torch.cat([self.prefix.expand(count, -1, -1), tokens], 1), []
        for name, block in self.blocks.items():
            tokens = block(tokens)
            if name in self.norms:
                taps.append(self.norms[name](tokens[:, PREFIX_TOKENS:]).to(images.dtype))
        return torch.cat(taps, 2).view(count, height, width, -1).permute(0, 3, 1, 2)


class Neck(nn.Module):
    """Learns where objects and their edges are, by two residual convolutions on the taps."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.inward, self.norm, self.outward = (layers[f"neck_{x}"] for x in ("in", "norm", "out"))
        self.blocks = nn.Sequential(*(_Residual(layers, f"neck{number}") for number in (1, 2)))

    def forward(self, taps: Tensor) -> Tensor:
        cells = taps.permute(0, 2, 3, 1)
        learnt = self.outward(self.norm(self.blocks(self.inward(cells))))
        last_tap = cells.chunk(len(TAP_NORMS), 3)[-1]
        return torch.cat([learnt, last_tap.to(learnt.dtype)], 3).permute(0, 3, 1, 2)


class _Residual(nn.Module):
    def __init__(self, layers: Mapping[str, nn.Module], name: str) -> None:
        super().__init__()
        self.norm, self.conv, self.mix = (layers[f"{name}_{x}"] for x in ("norm", "conv", "mix"))

    def forward(self, cells: Tensor) -> Tensor:
        around = self.conv(self.norm(cells).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        change: Tensor = self.mix(around.relu())
        return cells + change


def _published(tensors: Mapping[str, Tensor], name: str) -> Factor:
    """One of our layers from timm's tensors."""

    def own(key: str) -> Tensor:
        return tensors[key].float().clone()

    if name == "patches":
        return Factor(own("patch_embed.proj.weight").flatten(1), own("patch_embed.proj.bias"))
    if name == "positions":
        return Factor(own("pos_embed")[0])
    if name == "prefix":
        return Factor(torch.cat([own("cls_token")[0], own("reg_token")[0]]))
    if name in TAP_NORMS.values():
        return Factor(own("norm.weight"), own("norm.bias"))
    block, _, part = name.partition("_")
    stem = f"blocks.{BLOCKS.index(block)}"
    weight, bias = (
        own(f"{stem}.{_PUBLISHED_KEYS.get(part, part)}.{x}") for x in ("weight", "bias")
    )
    if part in _LAYER_SCALES:  # a gain for each output, folded into the layer
        gain = own(f"{stem}.{_LAYER_SCALES[part]}")
        return Factor(weight.mul_(gain[:, None]), bias.mul_(gain))
    return Factor(weight, bias)
