"""A narrow random DINOv2 in timm's layout, and a detector on it."""

from dataclasses import replace

import torch
from safetensors.torch import save_file

from roicli.model.resizing import at_size
from roicli.model.storage import save_weights
from roicli.reading.examples import Dataset
from roicli.training.adapt import adapt
from roicli.training.fresh_head import on_published_dinov2

WIDTH, GRID = 64, 5


def save_backbone(path, seed=0):
    generator = torch.Generator().manual_seed(seed)
    layers = {"patch_embed.proj": (WIDTH, 3, 14, 14), "norm": (WIDTH,)}
    tensors = {"cls_token": (1, 1, WIDTH), "reg_token": (1, 4, WIDTH)}
    tensors = {key: torch.randn(shape, generator=generator) for key, shape in tensors.items()}
    tensors["pos_embed"] = torch.randn(1, GRID**2, WIDTH, generator=generator) / 4
    for block in (f"blocks.{number}" for number in range(12)):
        layers |= {
            f"{block}.norm1": (WIDTH,),
            f"{block}.attn.qkv": (3 * WIDTH, WIDTH),
            f"{block}.attn.proj": (WIDTH, WIDTH),
            f"{block}.norm2": (WIDTH,),
            f"{block}.mlp.fc1": (4 * WIDTH, WIDTH),
            f"{block}.mlp.fc2": (WIDTH, 4 * WIDTH),
        }
        for scale in ("ls1", "ls2"):
            tensors[f"{block}.{scale}.gamma"] = torch.rand(WIDTH, generator=generator) / 3
    for key, shape in layers.items():
        noise = torch.randn(shape, generator=generator)
        tensors[f"{key}.weight"] = (
            noise / noise[0].numel() ** 0.5 if noise.ndim > 1 else 1 + noise / 9
        )
        tensors[f"{key}.bias"] = torch.randn(shape[0], generator=generator) / 9
    save_file(tensors, path)
    return path


def save_detector(path, backbone):
    """Untrained, with outputs scaled up so that scores, deltas and fits differ between boxes."""
    weights = adapt(on_published_dinov2(backbone, 0), Dataset(("cat", "dog"), []), 0)
    gains = {"cls_score": 30, "cls_mean": 30, "bbox_pred": 20, "fit_score": 20, "rpn_score": 10}
    for name, gain in gains.items():
        (factor,) = weights.layers[name]
        factor.weight.mul_(gain), factor.bias.fill_(name == "fit_score")
    spec = weights.spec
    spec = replace(
        spec, preprocessing=at_size(spec.preprocessing, 98), rpn=replace(spec.rpn, after_nms=20)
    )
    save_weights(replace(weights, spec=spec), path)
    return path
