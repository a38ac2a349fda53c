"""Which device and precision suit this machine. Nothing is timed or probed."""

import os
import re

import torch

from roicli.errors import UsageError
from roicli.model.weights import Weights
from roicli.speed.threads import allowed_cores

# int8 is chosen only for weights whose class scores it was measured to move by less than this.
MAX_INT8_ERROR = 0.15
FLOAT_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ISA_CAPS_WITHOUT_VNNI = ("SSE41", "AVX", "AVX2", "AVX512_CORE")
_ISA_CAPS_WITHOUT_BF16 = (*_ISA_CAPS_WITHOUT_VNNI, "AVX2_VNNI", "AVX512_CORE_VNNI")


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.lower().partition(":")
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name.lower()):
        raise UsageError(f"`device={name!r}`: expected auto, cpu, cuda or cuda:N")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UsageError(f"`device={name!r}`: this PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device(name.lower())


def choose_precision(name: str, device: torch.device, weights: Weights) -> str:
    if name == "auto":
        if device.type == "cuda":
            return "fp16"
        error = weights.spec.int8_error
        if has_int8(device) and weights.ranges and error is not None and error <= MAX_INT8_ERROR:
            return "int8"
        return fastest_training_float(device)
    if name not in (*FLOAT_TYPES, "int8"):
        raise UsageError(f"`precision={name!r}`: expected auto, fp32, bf16, fp16 or int8")
    if name == "int8" and not has_int8(device):
        raise UsageError("`precision='int8'` needs `device='cpu'` on an x86 processor with AVX2")
    if name == "int8" and not weights.ranges:
        raise UsageError("`precision='int8'` needs calibrated weights: convert with `calibrate=`")
    return name


def fastest_training_float(device: torch.device) -> str:
    """bf16 where it is done in hardware: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if _has("avx512_bf16") and _isa_cap() not in _ISA_CAPS_WITHOUT_BF16 else "fp32"


def reader_threads(device: torch.device) -> int:
    """Threads for decoding images. On a few cores they would only stall the convolutions."""
    cores = allowed_cores()
    return min(cores, 8) if device.type == "cuda" else min(cores // 8, 4)


def has_int8(device: torch.device) -> bool:
    return device.type == "cpu" and _has("avx2") and torch.backends.mkldnn.is_available()


def int8_weight_limit() -> int:
    """Without VNNI, pairs of products are added in 16 bits: 2 * 255 * 63 fits, 127 saturates."""
    vnni = _has("avx512_vnni") or _has("avx_vnni")
    return 127 if vnni and _isa_cap() not in _ISA_CAPS_WITHOUT_VNNI else 63


def _has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def _isa_cap() -> str:
    return os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
