"""A transformer's blocks for a CPU: attention by plain products, and int8 linear layers."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from roicli.model.transformer import HEAD_WIDTH, TransformerBlock
from roicli.model.weights import Factor
from roicli.speed.hardware import int8_weight_limit
from roicli.speed.int8 import SIGNED_ZERO, Int8Product, Quantised, float_linear, truncated

_INT8_LAYERS = ("qkv", "proj", "fc1", "fc2")
_LEAST_GELU = -0.17
_SAFE_OCTAVES = 110  # float32 and bf16 reach 2**127, and a row's sum needs some of that
_MOST_LOGITS = 1 << 22  # at a time, so that memory grows with the tokens and not their square


class QuickAttention(nn.Module):
    """`Attention` in a third of the time of torch's fused CPU kernel."""

    def forward(self, qkv: Tensor) -> Tensor:
        gains = torch.ones(qkv.shape[2], dtype=torch.float32)
        gains[: len(gains) // 3] = _query_gain(qkv.dtype)
        return torch.stack([_attend(image) for image in (qkv * gains).to(qkv.dtype)])


def _octave(dtype: torch.dtype) -> int:
    """The rise of a logit that doubles its weight. In bf16 it is that of the number's own bits."""
    return 128 if dtype == torch.bfloat16 else 1


def _query_gain(dtype: torch.dtype) -> float:
    return _octave(dtype) / math.sqrt(HEAD_WIDTH) / math.log(2)


def _attend(qkv: Tensor) -> Tensor:
    """One image's (T,3C) gives (T,C). The queries already carry `_query_gain`."""
    queries, keys, values = qkv.view(len(qkv), 3, -1, HEAD_WIDTH).permute(1, 2, 0, 3).contiguous()
    keys -= keys.mean(1, keepdim=True)  # softmax does not notice, and each row's mean is now 0
    # No logit exceeds |query| |key|. Where that is small, no row's maximum has to be found.
    reach = queries.norm(dim=2).amax(1) * keys.norm(dim=2).amax(1) / _octave(qkv.dtype)
    rows = max(_MOST_LOGITS // len(qkv), 1)
    mixed = torch.empty_like(qkv[:, : qkv.shape[1] // 3]).view(len(qkv), -1, HEAD_WIDTH)
    for head, is_small in enumerate((reach < _SAFE_OCTAVES).tolist()):
        for start in range(0, len(qkv), rows):
            logits = _product(queries[head, start : start + rows], keys[head].T)
            weights = _exponentials(logits) if is_small else _softmax(logits)
            means = _product(weights, values[head])
            mixed[start : start + rows, head] = means.div_(weights.sum(1, keepdim=True))
    return mixed.flatten(1)


def _exponentials(logits: Tensor) -> Tensor:
    if logits.dtype != torch.bfloat16:
        return logits.exp2_()
    # The integer 128 * (x + 127), read as a bf16, is 2**x within 3% (Schraudolph 1999), which is
    # as fine as bf16 logits are. It takes a third of exp2's time.
    return logits.to(torch.int16).add_(127 * 128).view(torch.bfloat16)


def _softmax(logits: Tensor) -> Tensor:
    return logits.mul_(math.log(2) / _octave(logits.dtype)).softmax(1)


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype != torch.float32:
        return left @ right
    return float_linear(left, right.contiguous().T)


class Int8Block(nn.Module):
    """A float32 `block` on int8 products, with attention in `dtype`. Tokens come out in float32.

    `ranges` holds the largest magnitude of each input channel of each layer. The first `prefix`
    tokens may be far larger than that, so they stay in floats, as all do in a `float_mlp`.
    """

    def __init__(
        self,
        block: TransformerBlock,
        ranges: Mapping[str, Sequence[float]],
        dtype: torch.dtype,
        prefix: int = 0,
        float_mlp: bool = False,
    ) -> None:
        super().__init__()
        self._dtype, self._prefix, self._float_mlp = dtype, prefix, float_mlp
        seen = {name: torch.tensor(ranges[f"{block.name}_{name}"]) for name in _INT8_LAYERS}
        steps = {name: _channel_steps(seen[name]) for name in ("qkv", "proj", "fc1")}
        self._norms = [_in_steps(block.norm1, steps["qkv"]), _in_steps(block.norm2, steps["fc1"])]
        # Queries come out with the softmax's scale, and values in the steps of proj's input.
        ones = torch.ones_like(steps["proj"])
        self._gains = torch.cat([ones * _query_gain(dtype), ones, 1 / steps["proj"]])
        self._qkv = _int8(block.qkv, steps["qkv"], SIGNED_ZERO, self._gains)
        self._proj = _int8(block.proj, steps["proj"], SIGNED_ZERO)
        if not float_mlp:
            step = (float(seen["fc2"].max()) - _LEAST_GELU) / 254
            self._hidden = step, math.ceil(-_LEAST_GELU / step)
            self._fc1 = _int8(block.fc1, steps["fc1"], SIGNED_ZERO, activation="gelu")
            self._fc2 = _int8(block.fc2, *self._hidden)
        self.exact = block
        for layer in (block.qkv, block.fc1, block.fc2):
            layer.to(dtype)

    def forward(self, tokens: Tensor) -> Tensor:
        done = [self._of_image(image) for image in tokens.float()]
        return done[0][None] if len(done) == 1 else torch.stack(done)

    def _of_image(self, tokens: Tensor) -> Tensor:
        exact, prefix = self.exact, self._prefix
        qkv = self._qkv.to_float(self._normed(tokens, 0), self._dtype)
        if prefix:
            qkv[:prefix] = exact.qkv(exact.norm1(tokens[:prefix]).to(self._dtype)) * self._gains
        mixed = _signed(_attend(qkv).float().add_(SIGNED_ZERO + 0.5))
        tokens = self._proj.to_float(mixed).add_(tokens)
        if self._float_mlp:
            return tokens.add_(self._exact_mlp(tokens))
        hidden = self._fc1.to_int8(self._normed(tokens, 1), *self._hidden)
        change = self._fc2.to_float(Quantised(hidden, 1.0, self._hidden[1]))
        if prefix:
            change[:prefix] = self._exact_mlp(tokens[:prefix])
        return tokens.add_(change)

    def _normed(self, tokens: Tensor, which: int) -> Quantised:
        return _signed(functional.layer_norm(tokens, tokens.shape[1:], *self._norms[which]))

    def _exact_mlp(self, tokens: Tensor) -> Tensor:
        exact = self.exact
        change: Tensor = exact.fc2(exact.gelu(exact.fc1(exact.norm2(tokens).to(self._dtype))))
        return change


def _signed(values: Tensor) -> Quantised:
    return Quantised(truncated(values), 1.0, SIGNED_ZERO)


def _channel_steps(ranges: Tensor) -> Tensor:
    """A channel with outliers shares its excess with the weights (Xiao et al. 2023)."""
    shape = ranges.clamp(min=1e-3).sqrt()
    return shape * shape.max() / 127


def _in_steps(norm: nn.Module, steps: Tensor) -> tuple[Tensor, Tensor, float]:
    """A LayerNorm's arguments, changed so that its outputs only have to be truncated to uint8."""
    assert isinstance(norm, nn.LayerNorm)
    return norm.weight / steps, norm.bias / steps + SIGNED_ZERO + 0.5, norm.eps


def _int8(
    layer: nn.Module,
    input_steps: Tensor | float,
    zero: int,
    gains: Tensor | None = None,
    activation: str = "none",
) -> Int8Product:
    assert isinstance(layer, nn.Linear)
    factor = Factor(layer.weight * input_steps, layer.bias).quantised(int8_weight_limit())
    if gains is not None:
        assert factor.scale is not None
        factor = Factor(factor.weight, layer.bias * gains, factor.scale * gains)
    return Int8Product(factor, zero, activation)


@contextmanager
def recording_ranges(
    blocks: Iterable[TransformerBlock], prefix: int = 0
) -> Iterator[dict[str, list[float]]]:
    """`Int8Block`'s ranges, from whatever the blocks are run on inside. Filled at the end."""
    largest: dict[str, Tensor] = {}

    def record(name: str, _module: nn.Module, inputs: tuple[Tensor]) -> None:
        seen = inputs[0][:, prefix:].abs().amax((0, 1)).float()
        largest[name] = torch.maximum(largest.get(name, seen), seen)

    hooks = [
        block.get_submodule(name).register_forward_pre_hook(partial(record, f"{block.name}_{name}"))
        for block in blocks
        for name in _INT8_LAYERS
    ]
    ranges: dict[str, list[float]] = {}
    try:
        yield ranges
    finally:
        for hook in hooks:
            hook.remove()
    for name, seen in largest.items():
        channels = seen.max()[None] if name.endswith("fc2") else seen  # fc2 has one step for all
        ranges[name] = [float(f"{value:.3g}") for value in channels.tolist()]
