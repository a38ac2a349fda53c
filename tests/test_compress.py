"""Factorising, pruning and imitating, against exact answers and against simpler methods."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import photo, picture, random_layers, tiny_weights
from torch.nn import functional

import roicli
from roicli.errors import UsageError
from roicli.model.backbones.vgg16 import BLOCKS, CONVS, VGG16
from roicli.model.layers import as_module
from roicli.model.spec import Spec
from roicli.model.storage import load_weights, save_weights
from roicli.model.weights import Factor, Weights, multiplied_out
from roicli.speed import compress, factorise, prune
from roicli.speed.calibrate import calibrated
from roicli.speed.hardware import has_int8
from roicli.speed.widths import multiplications, present_widths, widths_for

CPU = torch.device("cpu")


@pytest.fixture
def crops(monkeypatch):
    """Photos, of which compression takes only a few small crops."""
    sides = {"_FITTING_SIDE": 64, "_IMITATED_SIDE": 64, "_HEAD_SIDE": 96}
    counts = {"_FITTING_CROPS": 32, "_CHECKED_CROPS": 8, "_HEAD_PHOTOS": 16, "_HEAD_REGIONS": 800}
    for name, value in (sides | counts).items():
        monkeypatch.setattr(compress, name, value)
    return [photo(f"photos/{seed}.png", seed=seed) for seed in range(6)]


def error(whole, smaller, layer):
    wanted, got = (
        roicli.Detector(each, precision="fp32", device="cpu", size=300)
        .features(picture(seed=9), [[5, 5, 60, 70], [40, 20, 120, 90]], layer=layer)
        .features
        for each in (whole, smaller)
    )
    return np.linalg.norm(wanted - got) / np.linalg.norm(wanted)


def test_a_separable_convolution_is_recovered():
    torch.manual_seed(0)
    whole = Factor(
        torch.einsum("orx,riy->oiyx", torch.randn(6, 2, 3), torch.randn(2, 5, 3)), torch.randn(6)
    )
    inputs, fresh = torch.randn(2, 4, 5, 60, 60)
    fitted = factorise.factorise_convolution(
        whole, inputs, functional.conv2d(inputs, whole.weight, whole.bias, padding=1), 2
    )
    expected = functional.conv2d(fresh, whole.weight, whole.bias, padding=1)
    assert (as_module(fitted)(fresh) - expected).norm() < 0.01 * expected.norm()


def test_matrices_are_factorised_optimally():
    torch.manual_seed(0)
    layer = (Factor(torch.randn(12, 20), torch.randn(12)),)
    left, singular, right = torch.linalg.svd(layer[0].weight, full_matrices=False)
    torch.testing.assert_close(
        multiplied_out(factorise.truncate_matrix(layer, 3))[0].weight,
        left[:, :3] * singular[:3] @ right[:3],
        atol=1e-3,
        rtol=0,
    )
    inputs = torch.randn(200, 3) @ torch.randn(3, 20) + 1  # they vary in three directions only
    fitted = as_module(factorise.factorise_matrix(layer, inputs, 3))
    torch.testing.assert_close(fitted(inputs), as_module(layer)(inputs), atol=1e-2, rtol=0)


def test_a_split_convolution_multiplies_out():
    torch.manual_seed(0)
    layer = Factor(torch.randn(3, 5, 3, 1), torch.randn(3)), Factor(torch.randn(4, 3, 1, 3))
    inputs = torch.randn(1, 5, 6, 9)
    whole, split = as_module(multiplied_out(layer))(inputs), as_module(layer)(inputs)
    torch.testing.assert_close(whole[..., 1:-1], split[..., 1:-1])


@pytest.mark.parametrize("seed", range(5))
def test_each_channel_chosen_is_the_one_that_then_explains_most(seed):
    torch.manual_seed(seed)
    maps = functional.conv2d(torch.randn(2, 6, 20, 20), torch.randn(6, 6, 1, 1)).relu()
    reader = Factor(torch.randn(4, 6, 3, 3) * torch.rand(6, 1, 1))
    rows = maps.movedim(1, -1).flatten(0, 2).double().numpy()
    taps = reader.weight.transpose(0, 1).flatten(1).double().numpy()

    def unexplained(kept):
        given = np.c_[rows[:, kept], np.ones(len(rows))]
        return np.square((rows - given @ np.linalg.lstsq(given, rows)[0]) @ taps).sum()

    kept = []
    for count in range(1, 6):
        kept.append(min(set(range(6)) - set(kept), key=lambda new: unexplained([*kept, new])))
        assert prune.best_channels(maps, reader, count).tolist() == sorted(kept)


def test_channels_that_repeat_others_or_are_dead_go_at_no_cost():
    torch.manual_seed(0)
    own = torch.rand(4, 3, 60, 60)
    maps = torch.cat([own[:, :1] * 0, own, own[:, :1] + own[:, 1:2], 2 * own[:, 2:] + 1], 1)
    reader = Factor(torch.randn(5, 6, 3, 3), torch.randn(5))
    fewer = maps[:, prune.best_channels(maps, reader, 3)]
    got = as_module((prune.reading_fewer(reader, fewer, maps),))(fewer)
    wanted = as_module((reader,))(maps)
    torch.testing.assert_close(got[..., 1:-1, 1:-1], wanted[..., 1:-1, 1:-1], atol=0.05, rtol=0)


def whole_vgg16():
    channels = [64 << min(number, 3) for number, block in enumerate(BLOCKS) for _ in block]
    shapes = zip(CONVS, channels, [3, *channels], strict=False)
    return Weights(
        Spec(), {name: (Factor(torch.empty(*io, 3, 3, device="meta")),) for name, *io in shapes}
    )


def test_the_widths_reach_the_speed_and_little_more():
    whole = whole_vgg16()
    before = multiplications(present_widths(whole), VGG16.strides)
    assert before * 224**2 == 15_346_630_656  # VGG16's convolutions, as every profiler counts them
    plans = {speed: widths_for(whole, speed) for speed in (2.5, 3, 4, 5, 6)}
    for speed, widths in plans.items():
        assert speed <= before / multiplications(widths, VGG16.strides) < 1.1 * speed
        assert widths["conv5_3"].channels == 512
        assert all(rank is None or rank % 192 for _, rank in widths.values())
    for wider, narrower in combinations(plans.values(), 2):
        assert all(wider[name].channels >= narrower[name].channels for name in CONVS)
    with pytest.raises(UsageError, match=r"the most is ([0-9.]+)") as refusal:
        widths_for(whole, 50)
    assert widths_for(whole, float(str(refusal.value).split()[-1]))


@pytest.mark.slow
def test_each_stage_of_the_fitting_helps(crops, monkeypatch):
    def plain_svd(whole, _inputs, _targets, rank):
        matrix = whole.weight.permute(1, 2, 0, 3).reshape(24, 24)
        left, singular, right = torch.linalg.svd(matrix)
        first = (left[:, :rank] * singular[:rank]).T.reshape(rank, 8, 3, 1)
        second = right[:rank].reshape(rank, 8, 1, 3).transpose(0, 1)
        return Factor(first), Factor(second, whole.bias)

    weights = tiny_weights()
    fitted = compress.narrowed(weights, widths_for(weights, None), crops)
    (_, before), (imitating, after) = (
        compress.imitating(fitted, weights, crops, steps, CPU) for steps in (0, 60)
    )
    with monkeypatch.context() as patch:
        patch.setattr(compress, "factorise_convolution", plain_svd)
        unfitted = compress.narrowed(weights, widths_for(weights, None), crops)
    errors = [error(weights, smaller, "pool5") for smaller in (unfitted, fitted, imitating)]
    assert errors[0] > 1.1 * errors[1] > 1.1 * errors[2] and after < before
    by_photos = compress.compress_head(weights, crops, (8, 4), CPU)[0]
    truncated = compress.truncate_head(weights, (8, 4))
    assert error(weights, by_photos, "fc7") < 0.9 * error(weights, truncated, "fc7")


@pytest.mark.slow
def test_a_pruned_model_runs_and_can_be_pruned_again(cli, crops, monkeypatch):
    monkeypatch.setattr(VGG16, "slim", dict.fromkeys(CONVS, compress.Width(16)) | {
        "conv5_3": compress.Width(64, 16)
    })  # fmt: skip
    monkeypatch.setattr(compress, "_FITTING_SIDE", 192)  # or the last maps are all border
    # Each of its 64 channels is a copy of one of four, so pruning has nothing to lose.
    copies = {
        name: (
            Factor(
                weight.repeat(16, n := 1 if name == CONVS[0] else 16, 1, 1) / n, bias.repeat(16)
            ),
        )
        for name, (weight, bias) in random_layers(channels=4).items()
        if name in CONVS
    }
    save_weights(whole := tiny_weights(channels=64).with_layers(copies), Path("0"))
    for before, after in ("01", "12"):
        speed = {"0": 5, "1": 1.5}[before]
        ran = cli(
            "compress", "photos", "--weights", before, "-o", after, "--speed", speed, "--steps", 60
        )
        old, new = (load_weights(name) for name in (before, after))
        costs = [multiplications(present_widths(each), VGG16.strides) for each in (old, new)]
        assert ran.code == 0 and costs[0] / costs[1] >= speed
        assert len(new.layers["rpn_conv"]) == 2 and len(new.layers["conv5_3"][-1].weight) == 64
        assert error(whole, new, "pool5") < 0.5 * error(whole, tiny_weights(channels=64), "pool5")
        assert cli("detect", crops[0], "--weights", after).code == 0


@pytest.mark.slow
@pytest.mark.skipif(not has_int8(CPU), reason="no int8 on this processor")
def test_the_int8_error_that_compress_stores_is_that_of_its_file(cli, crops):
    save_weights(tiny_weights(hidden=64), Path("whole"))
    ran = cli("compress", "photos", "--weights", "whole", "-o", "w", "--steps", 0, "--rank", 16)
    stored = load_weights("w")
    assert ran.code == 0 and stored.spec.int8_error == calibrated(stored, crops).spec.int8_error
