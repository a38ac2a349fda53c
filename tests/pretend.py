"""A pretend GPU: tensors that live on the CPU, but are tagged and held to CUDA's rules.

It fails where CUDA would (mixed devices, `.numpy()`), fails where CUDA would race (a stream reads
what another has not finished), and lists each time that the host would wait. It cannot tell how
real kernels round, or how long anything takes.
"""

import re
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
TO_PYTHON = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
SIZED_BY_VALUES = {
    "nms", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount",
    "repeat_interleave",
}  # fmt: skip
FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}
INDEXING = {"__getitem__", "__setitem__"}
IN_PLACE = re.compile(r".*[^_]_|__(setitem|iadd|isub|imul|itruediv|iand|ior)__")
NO_WORK = {
    "__get__", "__set__", "__len__", "__hash__", "_has_compatible_shallow_copy_type", "size", "dim",
    "numel", "element_size", "is_floating_point", "is_complex", "is_contiguous", "_parse_to",
}  # fmt: skip
CONVOLUTIONS_AND_PRODUCTS = {"conv2d", "linear", "backward"}


class Stream:
    """`after[other]` is how many of that stream's operations come before this one's next."""

    def __init__(self, gpu):
        self.gpu, self.after = gpu, Counter()

    def record_event(self):
        return Counter(self.after)

    def wait_event(self, event):
        self.after |= event

    def synchronize(self, why="synchronize"):
        with self.gpu.lock:
            if self.after - self.gpu.finished:
                self.gpu.waits.append(why)
            self.gpu.finished |= self.after


class PretendGpu:
    """`waits` names each wait of the host, and `batches` has the size of each backbone's input."""

    def __init__(self):
        self.waits, self.batches, self.conv_precisions = [], [], set()
        self.capabilities, self.built_for = [(8, 6)], ["sm_75", "sm_80", "sm_90"]
        self.lock, self.finished = threading.RLock(), Counter()
        self._default, self._own = Stream(self), threading.local()

    @property
    def stream(self):
        return getattr(self._own, "stream", self._default)

    @contextmanager
    def plugged_in(self, patch):
        """`patch` is pytest's `monkeypatch`."""
        stand_ins = {
            "is_available": lambda: True,
            "init": lambda: None,
            "device_count": lambda: len(self.capabilities),
            "current_device": lambda: 0,
            "device": lambda _: nullcontext(),
            "get_arch_list": lambda: self.built_for,
            "get_device_name": lambda _: "Pretend GPU",
            "get_device_capability": lambda gpu: self.capabilities[
                gpu if isinstance(gpu, int) else gpu.index
            ],
            "is_current_stream_capturing": lambda: False,
            "Stream": lambda _: Stream(self),
            "current_stream": lambda _=None: self.stream,
            "set_stream": lambda stream: setattr(self._own, "stream", stream),
        }
        for name, stand_in in stand_ins.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
        patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        autocast, is_enabled, run = torch.autocast, torch.is_autocast_enabled, threading.Thread.run
        patch.setattr(torch, "autocast", lambda _, *rest, **named: autocast("cpu", *rest, **named))
        patch.setattr(torch, "is_autocast_enabled", lambda _="cpu": is_enabled("cpu"))

        def run_inside(thread):  # a mode holds only in the thread that entered it
            with Rules(self):
                run(thread)

        patch.setattr(threading.Thread, "run", run_inside)
        with Rules(self):
            yield self

    def work(self, name, read, written=()):
        """One operation on this thread's stream."""
        with self.lock:
            stream = self.stream
            for writer, count in filter(None, map(tag, read)):
                ordered = count <= max(stream.after[writer], self.finished[writer])
                assert ordered, f"{name} reads what another stream may not have written yet"
            stream.after[stream] += 1
            for tensor in written:
                tensor.untyped_storage().last_write = stream, stream.after[stream]

    def wait(self, name, read=()):
        self.work(name, read)
        self.stream.synchronize(name)


def tag(tensor):
    """None on the CPU. It is kept with the memory, so views and `.data` share it."""
    return None if tensor.is_mkldnn else getattr(tensor.untyped_storage(), "last_write", None)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def is_gpu(device):
    return device is not None and torch.device(device).type == "cuda"


class Rules(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), named=None):
        name, named = function.__name__.removesuffix(".default"), dict(named or {})
        tagged = [tensor for tensor in tensors_in(args, named) if tag(tensor)]
        if name in NO_WORK:
            return self.described(function, args, named, tagged)
        if name in ("to", "cpu", "cuda"):
            return self.moved(name, args[0], args[1:], named)
        if name == "pin_memory":
            assert not tagged, "only the CPU's memory can be pinned"
            return args[0]
        device = named.get("device")
        if not tagged and not is_gpu(device):
            return function(*args, **named)

        self.check(name, args, named, tagged)
        result = function(*args, **named | ({} if device is None else {"device": "cpu"}))
        written = [tensor for tensor in tensors_in(result) if not tag(tensor)]
        if IN_PLACE.fullmatch(name):
            written = [tensor for tensor in tensors_in(args[0]) if tag(tensor)]
        self.gpu.work(name, tagged, written if device is None or is_gpu(device) else ())
        if self.makes_host_wait(name, args, named):
            self.gpu.wait(name)
        return result

    def described(self, function, args, named, tagged):
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        answers = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
        if tagged and function.__name__ == "__get__" and attribute in answers:
            return answers[attribute]
        result = function(*args, **named)
        if tagged and attribute == "grad" and result is not None:  # autograd runs past the mode
            self.gpu.work("grad", (), [result])
        return result

    def moved(self, name, tensor, args, named):
        copy = named.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(
            *(args if name == "to" else [name]), **named
        )
        was_on_gpu = bool(tag(tensor))
        if args and isinstance(args[0], torch.Tensor):
            on_gpu = bool(tag(args[0]))
        else:
            on_gpu = was_on_gpu if device is None else is_gpu(device)
        crosses = on_gpu != was_on_gpu
        result = tensor.to(
            dtype or tensor.dtype,
            copy=copy or crosses,
            memory_format=layout or torch.preserve_format,
        )
        if result is not tensor and (on_gpu or was_on_gpu):
            self.gpu.work(name, [tensor], [result] if on_gpu else ())
        if crosses and not (on_gpu and non_blocking):
            self.gpu.wait("upload" if on_gpu else "download")
        return result

    def check(self, name, args, named, tagged):
        assert name not in ("numpy", "__array__"), "a GPU's tensor was given to NumPy"
        assert not name.startswith(("qconv", "qlinear")), "int8 kernels are the CPU's"
        assert not any(isinstance(leaf, torch.Generator) for leaf in named.values()), (
            f"{name} on a GPU with the CPU's generator"
        )
        operands = tensors_in(args, named)
        if name in INDEXING:  # the CPU's indices are sent over, and so are values to be set
            assert tag(args[0]), "a CPU's tensor met a GPU's index or value"
        elif name != "copy_" and name not in FROM_PYTHON:
            strangers = [tensor for tensor in operands if not tag(tensor) and tensor.ndim]
            assert not (tagged and strangers), f"{name} mixes devices"
        if name in CONVOLUTIONS_AND_PRODUCTS:
            self.gpu.conv_precisions.add(torch.backends.cudnn.conv.fp32_precision)
        if name == "conv2d" and args[0].shape[1] == 3:
            self.gpu.batches.append(len(args[0]))

    def makes_host_wait(self, name, args, named):
        if name in INDEXING:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            return any(
                not isinstance(part, int | slice | type(None) | type(...))
                and not (torch.is_tensor(part) and tag(part) and part.ndim and is_number(part))
                for part in parts
            ) or any(value.ndim and not tag(value) for value in tensors_in(args[2:]))
        if name == "copy_":
            return bool(tag(args[0])) != bool(tag(args[1])) and not named.get("non_blocking")
        if name in FROM_PYTHON:
            return not any(map(tag, tensors_in(args[name == "new_tensor" :])))
        return name in TO_PYTHON | SIZED_BY_VALUES or (name == "where" and len(args) == 1)


def is_number(index):
    return index.dtype not in (torch.bool, torch.uint8)
