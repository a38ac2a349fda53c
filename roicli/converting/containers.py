"""Opens a checkpoint of any kind as `NAME.weight` and `NAME.bias` tensors in torch's layout."""

import mmap
import os
import pickle
import pickletools
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from roicli.converting.caffe import read_blobs
from roicli.environment import temporary_environment
from roicli.errors import UsageError
from roicli.extras import require

_TF_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_TF_VARIABLE = re.compile(r"(.+)/(weights|biases)")
_TF_TRAINING_STATE = re.compile(r".*/(Momentum|Adam(_1)?)|Variable(_\d+)?|global_step|beta\d_power")
_PICKLES_UP_TO_THE_MODEL = (
    4  # torch's old format starts with a magic number, a version and a system
)


@dataclass(frozen=True)
class Container:
    """`notes` is whatever else the file says about the model."""

    kind: str
    tensors: dict[str, Tensor]
    notes: dict[str, Any] = field(default_factory=dict)


def checkpoint_files(path: Path) -> list[Path]:
    """A TensorFlow checkpoint is several files with one prefix."""
    prefix = _TF_SUFFIX.sub("", path.name)
    siblings = path.parent.iterdir() if path.parent.is_dir() else ()
    return [file for file in siblings if _TF_SUFFIX.sub("", file.name) == prefix and file.is_file()]


def open_container(path: Path) -> Container:
    prefix = _TF_SUFFIX.sub("", str(path))
    if os.path.isfile(f"{prefix}.index") or (
        path.suffix == ".ckpt" and path.is_file() and _is_tf_table(path)
    ):
        return _tensorflow(prefix)
    if not path.is_file():
        raise UsageError(f"{path}: no such checkpoint")
    with path.open("rb") as stream:
        start = stream.read(4)
    if start == b"\x89HDF":
        return _keras(path)
    return _torch(path) if start[:2] in (b"PK", b"\x80\x02") else _caffe(path)


def _is_tf_table(path: Path) -> bool:
    """The oldest TensorFlow format is a single file that ends in LevelDB's magic number."""
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - 8, 0))
        return stream.read() == bytes.fromhex("57fb808b247547db")


def _from_tensorflow_layout(array: NDArray[np.float32]) -> Tensor:
    tensor = torch.from_numpy(np.array(array, np.float32))
    return tensor.permute({4: (3, 2, 0, 1), 2: (1, 0)}.get(tensor.ndim, tuple(range(tensor.ndim))))


def _tensorflow(prefix: str) -> Container:
    with temporary_environment(TF_CPP_MIN_LOG_LEVEL=os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3")):
        tf = require("tensorflow", "tensorflow")
    tensors = {}
    try:
        reader = tf.train.load_checkpoint(os.path.abspath(prefix))
        for key in reader.get_variable_to_shape_map():
            if not _TF_TRAINING_STATE.fullmatch(key):
                match = _TF_VARIABLE.fullmatch(key)
                name = (
                    f"{match[1]}.{'weight' if match[2] == 'weights' else 'bias'}" if match else key
                )
                tensors[name] = _from_tensorflow_layout(reader.get_tensor(key))
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        raise UsageError(
            f"{prefix}: not a whole TensorFlow checkpoint; its .index and .data files must lie "
            "together"
        ) from error
    return Container("tensorflow", tensors)


def _keras(path: Path) -> Container:
    h5py = require("h5py", "keras")

    def text(value: Any) -> str:
        return value.decode() if isinstance(value, bytes) else str(value)

    def stored(group: Any, key: str) -> Any:
        """HDF5 can point into other files; a checkpoint has no reason to."""
        item = group[key]
        if (
            item.file != group.file
            or getattr(item, "external", None)
            or getattr(item, "is_virtual", False)
        ):
            raise ValueError(f"{key} lies in another file")
        return item

    tensors, unnamed = {}, 0
    try:
        with h5py.File(path, "r") as file:
            root = stored(file, "model_weights") if "model_weights" in file else file
            for name in map(text, root.attrs["layer_names"]):
                group = stored(root, name)
                arrays = [stored(group, text(key))[()] for key in group.attrs["weight_names"]]
                if arrays and name.lower().replace("_", "").startswith("timedistributed"):
                    unnamed += 1  # the wrappers are numbered by all that were ever built
                    name = f"fc{unnamed}"
                name = re.sub(r"^(dense_class|dense_regress)_\d+$", r"\1", name)
                for index, array in enumerate(arrays):
                    tensors[f"{name}.{('weight', 'bias')[index] if index < 2 else index}"] = (
                        _from_tensorflow_layout(array)
                    )
            backend = root.attrs.get("backend", file.attrs.get("backend"))
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise UsageError(f"{path}: not a whole Keras weights file: {error}") from error
    return Container("keras", tensors, {"backend": backend and text(backend)})


@contextmanager
def _without_text_integers(path: Path) -> Iterator[Any]:
    """The file as torch's safe loader can read it.

    Python 2 wrote integers over 32 bits, such as an optimizer's ids, as text with the INT opcode,
    which that loader lacks. In a private view, each becomes a binary integer of the same length.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as view:
        stream: Any = view
        is_changed = False
        for _ in range(0 if view[:2] == b"PK" else _PICKLES_UP_TO_THE_MODEL):
            for opcode, value, start in pickletools.genops(stream):
                if opcode.name == "INT" and value is not None and start is not None:
                    length = view.tell() - start - 2
                    number = int(value).to_bytes(length, "little", signed=True)
                    view[start : view.tell()] = pickle.LONG1 + bytes([length]) + number
                    is_changed = True
        view.seek(0)
        yield view if is_changed else path


def _torch(path: Path) -> Container:
    # Trainers store their best score as a NumPy scalar, which the safe loader must be told of.
    scalar = np.float64(0).__reduce__()[0]
    numbers: list[Any] = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    numbers += [type(np.dtype(code)) for code in "fdil"]
    try:
        with (
            torch.serialization.safe_globals(numbers),
            _without_text_integers(path) as source,
            warnings.catch_warnings(action="ignore"),  # torch says wrongly that it ignores encoding
        ):
            # Python 2 stored a scalar's bytes as text, which only Latin-1 keeps whole.
            stored = torch.load(source, map_location="cpu", weights_only=True, encoding="latin1")
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        KeyError,
        IndexError,
        ValueError,
        OSError,
        struct.error,
    ) as error:
        raise UsageError(
            f"{path}: damaged, or holds code as well as tensors; save the model's state_dict() "
            "alone"
        ) from error
    notes: dict[str, Any] = {}
    if isinstance(stored, dict) and isinstance(stored.get("model"), dict):
        notes = stored | (stored["config"] if isinstance(stored.get("config"), dict) else {})
        stored = stored["model"]
    if not isinstance(stored, dict) or not all(
        isinstance(value, Tensor) for value in stored.values()
    ):
        raise UsageError(f"{path}: expected a state dict, alone or under the key 'model'")
    return Container(
        "torch",
        {str(key).removeprefix("module."): value.detach().float() for key, value in stored.items()},
        notes,
    )


def _caffe(path: Path) -> Container:
    try:
        layers = read_blobs(path)
    except ValueError:
        layers = {}
    if not layers:
        raise UsageError(f"{path}: not a whole Caffe, PyTorch, Keras or TensorFlow checkpoint")
    tensors = {}
    for name, blobs in layers.items():
        for index, blob in enumerate(map(torch.from_numpy, blobs)):
            if index == 0:  # old files pad every shape to four dimensions
                tensors[f"{name}.weight"] = (
                    blob[0, 0] if blob.shape[:2] == (1, 1) and blob.ndim == 4 else blob
                )
            else:
                tensors[f"{name}.{'bias' if index == 1 else index}"] = blob.flatten()
    return Container("caffe", tensors)
