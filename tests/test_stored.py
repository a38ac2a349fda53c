"""Files as earlier versions wrote them, which have to open for ever. Never make them again."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_dinov2
import torch
from safetensors.torch import load_file, save_file
from tiny import shapes_dataset

from roicli import Detector
from roicli.model.storage import load_weights, pack, read_tensors
from roicli.reading.datasets.load import load_dataset
from roicli.training.checkpoint import Checkpoint
from roicli.training.recipe import Recipe
from roicli.training.trainer import Trainer

STORED = Path(__file__).parent / "stored"
IMAGE = (np.arange(96 * 128 * 3) * 7 % 251).astype(np.uint8).reshape(96, 128, 3)


def exact_dinov2():
    """A backbone with the same bits on any machine, which random floats do not promise."""
    tensors = load_file(tiny_dinov2.save_backbone("random.safetensors"))
    for number, (key, tensor) in enumerate(sorted(tensors.items())):
        steps = (torch.arange(tensor.numel()) + 97 * number) ** 2 % 1009 - 504
        tensors[key] = steps.view(tensor.shape) / 4096 + ("norm" in key and key.endswith("weight"))
    save_file(tensors, "exact.safetensors")
    return "exact.safetensors"


@pytest.mark.parametrize("name", ["weights-1", "weights-2", "weights-2-dinov2"])
def test_weights_open_whole_and_give_what_they_always_gave(name):
    path = STORED / f"{name}.safetensors"
    weights = load_weights(path, exact_dinov2() if "dinov2" in name else None)
    tensors, header = read_tensors(path, "weights")
    torch.testing.assert_close(pack(weights)[0], tensors, rtol=0, atol=0)
    for layer, entry in header["layers"].items():
        assert weights.ranges.get(layer) == entry["ranges"]

    expected = json.loads(path.with_suffix(".json").read_text())
    result = Detector(weights, precision="fp32", device="cpu").detect(IMAGE, expected.pop("boxes"))
    assert list(result.classes) == expected.pop("classes")
    for column, values in expected.items():
        np.testing.assert_allclose(getattr(result.regions, column), values, atol=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_opens_whole_and_trains_on(version):
    shapes_dataset("data", train=4)
    checkpoint = Checkpoint.load(STORED / f"checkpoint-{version}.safetensors", None)
    dataset = load_dataset(Path("data"), "train", ())
    trainer = Trainer(
        checkpoint.start, dataset, Recipe(2, tune_from="conv5_3"), torch.device("cpu")
    )
    trainer.restore(checkpoint.state)
    torch.testing.assert_close(trainer.state(), checkpoint.state)
    assert [step for step, _ in trainer.run(checkpoint.step)] == [3, 4]
