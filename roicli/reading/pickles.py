"""Reads pickles of plain data. No name in the file is imported, and none of its code runs."""

import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from roicli.errors import InputError


class _Object:
    """Stands for an instance of a harmless class, and holds only what the pickle says of it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def value(self) -> Any:
        return self.state


class _Dtype(_Object):
    def value(self) -> np.dtype[Any]:
        dtype = np.dtype(str(self.arguments[0]))
        if dtype.kind not in "biufU":
            raise pickle.UnpicklingError(f"it holds an array of {dtype}, not of numbers")
        return dtype.newbyteorder(self.state[1])


class _Array(_Object):
    def value(self) -> Any:
        _, shape, dtype, fortran, data = self.state
        return _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any) -> Any:
    data = data.encode("latin1") if isinstance(data, str) else data  # Python 2 stored bytes as str
    return np.frombuffer(data, dtype.value()).reshape(shape, order=order)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "_reconstruct": _Array,
    "ndarray": _Object,
    "dtype": _Dtype,
    "_frombuffer": _from_buffer,
    "scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C").item(),
    "encode": lambda text, _: text.encode("latin1"),
    "bytes": lambda: b"",
    "OrderedDict": lambda pairs=(): dict(pairs),
    "BoxMode": int,
    "InstanceData": _Object,
    "Config": _Object,
    "_reconstructor": lambda *_: _Object(),
    "object": _Object,
    "set": lambda items=(): list(items),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _STAND_INS:
            raise pickle.UnpicklingError(
                f"it asks to run {module}.{name}, and only plain data is read"
            )
        stand_in = _STAND_INS[name]
        # A fresh object each time, so that a pickle cannot set attributes on the shared one.
        if isinstance(stand_in, type):
            return type(name, (stand_in,), {})
        return lambda *arguments: stand_in(*arguments)


def read_plain_pickle(path: Path) -> Any:
    data = path.read_bytes()
    try:
        return _plain(_Unpickler(io.BytesIO(data), encoding="latin1").load(), {})
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path}: this pickle cannot be read: {error}") from error


def _plain(value: Any, done: dict[int, Any]) -> Any:
    if id(value) not in done:
        if isinstance(value, _Object):
            done[id(value)] = (
                _plain(value.value(), done) if isinstance(value.state, dict) else value.value()
            )
        elif isinstance(value, dict):
            done[id(value)] = {key: _plain(item, done) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            done[id(value)] = [_plain(item, done) for item in value]
        else:
            return value
    return done[id(value)]
