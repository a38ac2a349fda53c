"""That training learns the right thing: its losses, its gradients and what it keeps."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tiny import picture, shapes_dataset, tiny_weights
from torch import nn

import roicli
from roicli.choices import POOL_MODES
from roicli.model.backbones import BACKBONES
from roicli.model.backbones.base import Backbone
from roicli.model.head import Scores
from roicli.model.spec import Preprocessing, Spec
from roicli.model.storage import load_weights, save_weights
from roicli.model.weights import Factor, Weights, digest
from roicli.reading.datasets.load import load_dataset
from roicli.training import fit, losses
from roicli.training.adapt import adapt
from roicli.training.recipe import Recipe
from roicli.training.targets import Targets
from roicli.training.trainer import Trainer

CPU = torch.device("cpu")
LN3 = math.log(3)


def test_the_rpns_losses_by_hand():
    # Anchors 2 and 0 are objects, at probabilities 3/4 and 1/2. Anchor 3 is background, at 3/4.
    objectness = torch.tensor([0, 99, LN3, LN3])
    deltas = torch.tensor([[0.1, 0, 0, 0], [9, 9, 9, 9], [0, 1, 0, 0.5], [9, 9, 9, 9]])
    wanted = torch.tensor([[0, -1, 0, 0.5], [0, 0, 0, 0]])
    targets = Targets(torch.tensor([2, 0, 3]), torch.tensor([1, 1, 0]), wanted)
    score = -(math.log(3 / 4) + math.log(1 / 2) + math.log(1 / 4)) / 3
    box = ((2 - 1 / 18) + 4.5 * 0.1**2) / 3  # smooth L1 is |x| - 1/18, or 4.5 x² within 1/9
    assert losses.rpn_losses(objectness, deltas, targets).tolist() == pytest.approx([score, box])


def test_the_heads_losses_by_hand():
    # A region of class 2 at probability 3/5, and background at 1/3. Only one row of deltas counts.
    logits, deltas = torch.tensor([[0, 0, LN3], [5, 5, 5]]), torch.full((2, 3, 4), 9.0)
    deltas[0, 2] = torch.tensor([0.3, 0, 0.01, 0])
    targets = Targets(torch.arange(2), torch.tensor([2, 0]), torch.tensor([[0.1, 0, 0, 0]]))
    found = losses.head_losses(Scores(logits, deltas), targets, torch.tensor([0.1, 0.1, 0.2, 0.2]))
    box = (2 - 1 / 18) + 4.5 * 0.05**2  # the errors, over their scales, are 2 and 0.05
    assert found.tolist() == pytest.approx([-math.log(3 / 5 / 3) / 2, 0.5 * box / 2])


@pytest.mark.parametrize("pool", POOL_MODES)
def test_pooling_alone_passes_gradient_to_the_backbone(monkeypatch, pool, device):
    monkeypatch.setattr(losses, "rpn_losses", lambda logits, *_: logits.new_zeros(2))
    shapes_dataset("data", train=1, val=0)
    dataset = load_dataset(Path("data"), "train", ())
    start = adapt(tiny_weights(), dataset, 0)
    pooling = replace(start.spec.pooling, mode=pool, trained_modes=(pool,))
    start = replace(start, spec=replace(start.spec, pooling=pooling))
    recipe = Recipe(1, batch_size=1, tune_from="conv4_1", precision="fp32")
    trainer = Trainer(start, dataset, recipe, torch.device(device))
    trainer.backpropagate(0, trainer.views(0))
    assert trainer.model.rpn.conv.weight.grad is None
    assert trainer.model.backbone.conv4_1.weight.grad.abs().sum() > 0


@pytest.mark.slow
def test_the_best_epoch_is_kept_and_not_the_last(tiny, monkeypatch):
    scores, learnt = iter([0.2, 0.6, 0.4]), []

    def validate(trainer, *_):
        learnt.append(digest(trainer.weights().quantised().layers["fc6"]))
        return next(scores)

    monkeypatch.setattr(fit, "_validate", validate)
    shapes_dataset("data", train=2, val=1)
    kept = load_weights(roicli.train("data", "w", weights=tiny, epochs=3, val_split="val"))
    assert [digest(kept.layers["fc6"]) == each for each in learnt] == [False, True, False]
    assert [kept.spec.history[-1][key] for key in ("kept_epoch", "val_map50")] == [2, 0.6]


class Toy(Backbone):
    """Two convolutions, with a stride and names unlike VGG16's."""

    title = "Toy"
    stride = 4
    preprocessing = Preprocessing(short_side=96, long_side_cap=160)
    layer_names = tunable = ("early", "late")

    @classmethod
    def parts(cls, spec, layers):
        for name in cls.layer_names:
            yield name, layers[name]
            yield f"{name}_relu", nn.ReLU()
            yield f"{name}_pool", nn.MaxPool2d(2)

    @classmethod
    def channels(cls, check):
        return check.convolution("late", check.convolution("early", 3))

    @classmethod
    def pretrained(cls, names, path):
        """They pass the colours on."""
        kernels = {"early": torch.empty(8, 3, 3, 3), "late": torch.empty(8, 8, 3, 3)}
        return {name: (Factor(nn.init.dirac_(kernels[name]), torch.zeros(8)),) for name in names}


@pytest.mark.slow
def test_one_class_and_one_table_entry_add_a_backbone(monkeypatch):
    monkeypatch.setitem(BACKBONES, "toy", Toy)
    shapes_dataset("data", train=8, val=4)
    head = {name: tiny_weights(hidden=64).layers[name] for name in ("fc6", "fc7")}
    spec = Spec(backbone="toy", preprocessing=Toy.preprocessing)
    save_weights(Weights(spec, Toy.pretrained(Toy.layer_names, None) | head), Path("start"))
    roicli.train("data", "w", weights="start", head="full", tune_from="late", epochs=25, rate=3)
    before, after = load_weights("start").quantised(), load_weights("w")
    moved = [digest(before.layers[name]) != digest(after.layers[name]) for name in Toy.layer_names]
    assert moved == [False, True]
    assert roicli.Detector("w").encode(picture(128, 96)).encoded.maps.shape == (1, 8, 24, 32)
    for precision in ("auto", "fp32"):
        assert roicli.evaluate("data", weights="w", precision=precision)["map50"] > 0.7


@pytest.mark.slow
def test_a_backbone_that_int8_cannot_run_trains_and_runs_in_floats(monkeypatch):
    class Smooth(Toy):
        @classmethod
        def parts(cls, spec, layers):
            for name, part in super().parts(spec, layers):
                yield name, nn.SiLU() if isinstance(part, nn.ReLU) else part

    monkeypatch.setitem(BACKBONES, "smooth", Smooth)
    shapes_dataset("data", train=2)
    head = {name: tiny_weights().layers[name] for name in ("fc6", "fc7")}
    spec = Spec(backbone="smooth", preprocessing=Toy.preprocessing)
    save_weights(Weights(spec, Toy.pretrained(Toy.layer_names, None) | head), Path("start"))
    roicli.train("data", "w", weights="start", head="full", tune_from="late", epochs=1)
    assert roicli.Detector("w", device="cpu").precision in ("bf16", "fp32")
    assert not load_weights("w").ranges


def test_a_fresh_output_layer_starts_at_the_scale_of_the_one_that_it_replaces():
    shapes_dataset("data", train=1, val=0)
    dataset, start = load_dataset(Path("data"), "train", ()), tiny_weights(hidden=256)
    (old,) = start.layers["cls_score"]
    for size, expected in ((0.9, 0.3), (0.003, 0.005)):
        scaled = replace(old, weight=old.weight / old.weight.std() * size)
        (fresh,) = adapt(start.with_layers({"cls_score": (scaled,)}), dataset, 0).layers[
            "cls_score"
        ]
        assert fresh.weight.std() == pytest.approx(expected, rel=0.1)
