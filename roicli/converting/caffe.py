"""The blobs of a .caffemodel, read by protobuf from the few fields of caffe.proto that matter."""

from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

_OLD_DIMENSIONS = ("num", "channels", "height", "width")
# Each field's name, number and type; a type in brackets is repeated. `data` is really packed
# floats, which have the same form as bytes and would cost a Python object each.
_MESSAGES = {
    "Net": [("old_layers", 2, "[OldLayer]"), ("layers", 100, "[Layer]")],
    "Layer": [("name", 1, "bytes"), ("blobs", 7, "[Blob]")],
    "OldLayer": [("name", 4, "bytes"), ("blobs", 6, "[Blob]")],
    "Blob": [
        *((name, number, "int32") for number, name in enumerate(_OLD_DIMENSIONS, start=1)),
        ("data", 5, "[bytes]"),
        ("shape", 7, "Shape"),
    ],
    "Shape": [("dim", 1, "[int64]")],
}


def read_blobs(path: Path) -> dict[str, list[NDArray[np.float32]]]:
    """Each layer that has blobs, by name. Raises ValueError on damage."""
    layers = _read_only_blobs(path)
    # Copied only now that the parsed file is freed, which keeps memory at twice the file's size.
    return {name: [blob.copy() for blob in layers.pop(name)] for name in list(layers)}


def _read_only_blobs(path: Path) -> dict[str, list[NDArray[np.float32]]]:
    try:
        net = _net_class().FromString(path.read_bytes())
    except DecodeError as error:
        raise ValueError(error) from error
    return {
        layer.name.decode(): [_values(blob) for blob in layer.blobs]
        for layer in (*net.old_layers, *net.layers)
        if layer.blobs
    }


def _values(blob: Any) -> NDArray[np.float32]:
    shape = list(blob.shape.dim) or [getattr(blob, name) or 1 for name in _OLD_DIMENSIONS]
    return np.frombuffer(b"".join(blob.data), "<f4").reshape(shape)


def _net_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, declared in fields:
            kind = declared.strip("[]")
            label = "LABEL_OPTIONAL" if kind == declared else "LABEL_REPEATED"
            typed = (
                {"type": "TYPE_MESSAGE", "type_name": kind}
                if kind in _MESSAGES
                else {"type": f"TYPE_{kind.upper()}"}
            )
            message.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()  # a private one, in case Caffe itself is loaded
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))
