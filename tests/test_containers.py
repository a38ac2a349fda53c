"""Checkpoint files as old tools wrote them."""

import os
import pickle
import struct
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from tiny import write

from roicli import UsageError
from roicli.converting.containers import open_container
from roicli.environment import temporary_environment


class Python2Pickler(pickle._Pickler):
    """Writes integers of 33 to 64 bits as text, and bytes as `str`."""

    def save_long(self, number):
        if 2**31 <= abs(number) < 2**63:
            self.write(b"I%d\n" % number)
        else:
            super().save_long(number)

    def save_bytes(self, data):
        self.write(pickle.SHORT_BINSTRING + bytes([len(data)]) + data)

    dispatch: ClassVar = pickle._Pickler.dispatch | {int: save_long, bytes: save_bytes}


def save_as_python_2(content):
    module = SimpleNamespace(__name__="pickle", Pickler=Python2Pickler, dump=pickle.dump)
    torch.save(content, "old.pth", pickle_module=module, _use_new_zipfile_serialization=False)
    return Path("old.pth")


def test_a_python_2_checkpoint_with_its_optimizer():
    weight, ids = torch.arange(6.0).view(2, 3), [140234567890123, 2**31, -(2**40)]
    optimizer = {"state": {key: {"momentum_buffer": weight * 2} for key in ids}, "params": ids}
    path = save_as_python_2(
        {"model": {"fc.weight": weight}, "optimizer": optimizer, "best_map": np.float64(0.7)}
    )
    before = path.read_bytes()
    assert b"I140234567890123\n" in before
    container = open_container(path)
    assert torch.equal(container.tensors["fc.weight"], weight) and path.read_bytes() == before
    assert (container.notes["optimizer"]["params"], container.notes["best_map"]) == (ids, 0.7)
    for length in range(2, len(before), 37):
        with pytest.raises(UsageError, match="damaged"):
            open_container(write("cut.pth", before[:length]))


def test_code_in_a_python_2_checkpoint_does_not_run():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    with pytest.raises(UsageError, match="holds code"):
        open_container(save_as_python_2({"id": 2**40, "model": Trap()}))
    assert not Path("ran").exists()


def test_a_caffemodel_worked_by_hand():
    blob = b"\x3a\x04\x0a\x02\x01\x02" + b"\x2a\x08" + struct.pack("<2f", 1.5, -2)  # shape, data
    layer = b"\x0a\x02fc" + b"\x12\x01?" + b"\x3a\x10" + blob  # name, type, blob
    net = b"\x0a\x03net" + b"\xa2\x06\x19" + layer
    tensors = open_container(write("x.caffemodel", net)).tensors
    assert {name: values.tolist() for name, values in tensors.items()} == {"fc.weight": [[1.5, -2]]}
    for length in range(len(net)):
        with pytest.raises(UsageError, match="not a whole"):
            open_container(write("x.caffemodel", net[:length]))


def test_the_environment_is_put_back(monkeypatch):
    monkeypatch.setenv("KEPT", "theirs")
    before = dict(os.environ)
    with pytest.raises(KeyError), temporary_environment(KEPT="ours", ADDED="ours"):
        assert (os.environ["KEPT"], os.environ["ADDED"]) == ("ours", "ours")
        os.environ["SET_BY_A_LIBRARY"] = "1"
        raise KeyError
    assert os.environ == before
