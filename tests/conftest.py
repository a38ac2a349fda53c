import io
import json
import os
import sys
from dataclasses import dataclass

import pytest
import tiny_dinov2
import torch
from tiny import photo, tiny_weights

from roicli.cli.main import run
from roicli.model.storage import save_weights

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[
            pytest.mark.cuda,
            pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
        ],
    ),
]


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def records(self):
        return [
            json.loads(line, parse_constant=pytest.fail) for line in self.out.split("\n") if line
        ]

    @property
    def record(self):
        (record,) = self.records
        return record


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """Each test runs offline in its own directory, with its own caches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROICLI_CACHE", str(tmp_path / ".maps"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_weights(tiny_weights(), path)
    return path


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """The `weights` and `backbone` of a narrow model on DINOv2."""
    folder = tmp_path_factory.mktemp("dinov2")
    backbone = tiny_dinov2.save_backbone(folder / "model.safetensors")
    return {"weights": tiny_dinov2.save_detector(folder / "tiny", backbone), "backbone": backbone}


@pytest.fixture
def cli(capfd, monkeypatch):
    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        code = run([str(argument) for argument in arguments])
        return Ran(code, *capfd.readouterr())

    return call


@pytest.fixture
def detect(cli, tiny):
    """`roicli detect` with the tiny network, whose scores are all modest."""
    return lambda *arguments, **more: cli(
        "detect", "--weights", tiny, "--threshold", 0.2, *arguments, **more
    )


@pytest.fixture
def photos(tmp_path):
    names = ["d/a/x.jpg", "d/a/x.png", "d/b/x.jpg", "d/c.JPG"]
    for seed, name in enumerate(names):
        photo(name, seed=seed)
    return names
