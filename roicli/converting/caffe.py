"""The blobs of a .caffemodel, straight from protobuf's wire format."""

from collections.abc import Iterator

import numpy as np

from roicli.results.types import Array

# caffe.proto: NetParameter's field for its layers, and their fields for name and blobs.
_LAYER_FIELDS = {100: (1, 7), 2: (4, 6)}
_BLOB_DATA, _BLOB_SHAPE, _LEGACY_DIMENSIONS = 5, 7, (1, 2, 3, 4)
_FIXED_BYTES = {1: 8, 5: 4}


def read_blobs(data: memoryview) -> dict[str, list[Array]]:
    """Each layer that has blobs, by name. Raises ValueError or IndexError on damage."""
    layers = {}
    for number, layer in _fields(data):
        if number in _LAYER_FIELDS and isinstance(layer, memoryview):
            name_field, blob_field = _LAYER_FIELDS[number]
            parts = [
                (field, value) for field, value in _fields(layer) if isinstance(value, memoryview)
            ]
            if blobs := [_blob(value) for field, value in parts if field == blob_field]:
                layers[
                    b"".join(value for field, value in parts if field == name_field).decode()
                ] = blobs
    return layers


def _blob(message: memoryview) -> Array:
    chunks, shape, legacy = [], [], {}
    for number, value in _fields(message):
        if isinstance(value, int):
            legacy[number] = value
        elif number == _BLOB_DATA:
            chunks.append(value)
        elif number == _BLOB_SHAPE:
            for _, dimensions in _fields(value):
                shape += [dimensions] if isinstance(dimensions, int) else list(_varints(dimensions))
    shape = shape or [legacy.get(number, 1) for number in _LEGACY_DIMENSIONS]
    return np.frombuffer(bytearray().join(chunks), "<f4").reshape(shape)


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, kind = key >> 3, key & 7
        if kind == 0:
            value, position = _varint(message, position)
            yield number, value
            continue
        length, position = (
            _varint(message, position) if kind == 2 else (_FIXED_BYTES.get(kind, -1), position)
        )
        if not 0 <= length <= len(message) - position:
            raise ValueError("a field runs past the end of the file")
        yield number, message[position : position + length]
        position += length


def _varints(packed: memoryview) -> Iterator[int]:
    position = 0
    while position < len(packed):
        value, position = _varint(packed, position)
        yield value


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[start + index] & 0x7F) << 7 * index
        if data[start + index] < 0x80:
            return value, start + index + 1
    raise ValueError("a number is longer than protobuf allows")
