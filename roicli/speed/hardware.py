"""Which device and precision suit this machine. Nothing is timed or probed."""

import os
import re
import warnings

import torch

from roicli.errors import UsageError
from roicli.model.weights import Weights
from roicli.reporting import warn
from roicli.speed.threads import allowed_cores
from roicli.text import counted

# int8 is chosen only for weights whose class scores it was measured to move by less than this.
MAX_INT8_ERROR = 0.15
# The stored ranges leave out rare values, and print or a drawing exceeds them several times over.
_FP16_HEADROOM = 16
FLOAT_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ISA_CAPS_WITHOUT_VNNI = ("SSE41", "AVX", "AVX2", "AVX512_CORE")
_ISA_CAPS_WITHOUT_BF16 = (*_ISA_CAPS_WITHOUT_VNNI, "AVX2_VNNI", "AVX512_CORE_VNNI")


def choose_device(name: str = "auto") -> torch.device:
    """A GPU comes with its number, because each thread has its own idea of plain "cuda"."""
    if name == "auto":
        return _first_usable_device()
    kind, _, index = name.lower().partition(":")
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name.lower()):
        raise UsageError(f"`device={name!r}`: expected auto, cpu, cuda or cuda:N")
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available() or int(index or 0) >= torch.cuda.device_count():
        usable = torch.cuda.device_count() * torch.cuda.is_available()
        raise UsageError(f"`device={name!r}`: this PyTorch sees {counted(usable, 'GPU')}")
    _start_cuda()
    number = int(index or torch.cuda.current_device())
    if not _has_kernels(number):
        raise UsageError(f"`device={name!r}`: {_no_kernels(number)}")
    return torch.device("cuda", number)


def _first_usable_device() -> torch.device:
    if torch.cuda.is_available():
        _start_cuda()
        current = torch.cuda.current_device()
        numbers = (current, *range(torch.cuda.device_count()))
        number = next(filter(_has_kernels, numbers), None)
        chosen = torch.device("cpu") if number is None else torch.device("cuda", number)
        if number != current:
            warn(f"running on {chosen}, since {_no_kernels(current)}")
        return chosen
    return torch.device("cpu")


def _start_cuda() -> None:
    with warnings.catch_warnings(action="ignore"):  # torch has a paragraph on each GPU too old
        torch.cuda.init()


def _has_kernels(gpu: int) -> bool:
    """Code for sm_86 runs on 8.6 up to 8.9, and code for compute_86 on 8.6 or anything later."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    own = torch.cuda.get_device_capability(gpu)
    return not built or any(  # ROCm has other names, and does not say what else its code runs on
        (int(major), int(minor)) <= own and (kind == "compute" or int(major) == own[0])
        for kind, major, minor in built
    )


def _no_kernels(gpu: int) -> str:
    major, minor = torch.cuda.get_device_capability(gpu)
    return (
        f"this PyTorch has no kernels for the {torch.cuda.get_device_name(gpu)}; install a build "
        f"for compute capability {major}.{minor}"
    )


def choose_precision(name: str, device: torch.device, weights: Weights) -> str:
    if name == "auto":
        if device.type == "cuda" and _fits_fp16(weights):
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


def _fits_fp16(weights: Weights) -> bool:
    limit = torch.finfo(torch.float16).max / _FP16_HEADROOM
    ranges = [magnitude for layer in weights.ranges.values() for magnitude in layer]
    return bool(ranges) and all(magnitude <= limit for magnitude in ranges)


def fastest_training_float(device: torch.device) -> str:
    """bf16 where it is done in hardware: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    return "bf16" if _has("avx512_bf16") and _isa_cap() not in _ISA_CAPS_WITHOUT_BF16 else "fp32"


def float_precision(precision: str) -> str:
    """What an int8 model's float parts run in."""
    return fastest_training_float(torch.device("cpu")) if precision == "int8" else precision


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
