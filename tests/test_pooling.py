import subprocess
import sys

import numpy as np
import pytest
import slow
import torch
import torchvision

import roicli
from roicli.choices import POOL_MODES
from roicli.model.pooling import RoIPooling
from roicli.ops.boxes import as_rois as of_one_image
from roicli.ops.pooling import bin_cells
from roicli.speed.pooling import QuickPooling

LOOPS = {
    "pool": slow.roi_pool,
    "avg": slow.average,
    "crop": slow.crop,
    "keras-max": slow.keras_max,
    "keras-resize": slow.keras_resize,
}


def random_case(seed, count=12):
    """Signed maps of odd sizes, with boxes that are tiny, large and partly outside."""
    generator = torch.Generator().manual_seed(seed)
    height, width = torch.randint(2, 40, (2,), generator=generator).tolist()
    corners = (torch.rand(count, 2, 2, generator=generator) * 1.3 - 0.15) * torch.tensor(
        [width, height]
    )
    cells = corners.sort(1).values.flatten(1)
    cells[0, 2:] = cells[0, :2] + 0.2
    return torch.randn(2, 3, height, width, generator=generator), cells


def quickly(maps, mode, cells):
    return QuickPooling(RoIPooling(mode, 1))(maps, of_one_image([cells]))


def as_rois(cells):
    return torch.cat([torch.arange(len(cells))[:, None] % 2, cells * 16], 1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mode", LOOPS)
def test_modes_match_their_definitions(mode, seed, device):
    features, cells = random_case(seed)
    size = (7, 7, 3, 2)[seed]
    pooled = roicli.pool(features.to(device), as_rois(cells), mode, size).cpu()
    for row, box in enumerate(cells.numpy()):
        np.testing.assert_allclose(
            pooled[row], LOOPS[mode](features[row % 2].numpy(), box, size), atol=1e-4
        )


@pytest.mark.parametrize("seed", range(12))
def test_stand_ins_give_torchvisions_values(seed):
    features, cells = random_case(seed, 60)
    cells[1:20] = (cells[1:20] * 2).round() / 2  # on the ties of the rounding
    maps, ops = features[:1], torchvision.ops
    quantised = (maps * 40 + 128).clamp(0, 255).to(torch.uint8)

    def ours(source, mode):
        return quickly(source, mode, cells)

    assert torch.equal(ours(maps, "pool"), ops.roi_pool(maps, [cells], 7))
    assert torch.equal(ours(quantised, "pool").float(), ops.roi_pool(quantised.float(), [cells], 7))
    close = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(
        ours(maps, "align"), ops.roi_align(maps, [cells], 7, 1, 2, True), **close
    )
    torch.testing.assert_close(
        ours(maps, "align-unaligned"), ops.roi_align(maps, [cells], 7), **close
    )


def test_align_is_torchvisions(device):
    features, cells = random_case(0)
    expected = torchvision.ops.roi_align(features, as_rois(cells), 7, 1 / 16, 2, True)
    torch.testing.assert_close(
        roicli.pool(features.to(device), as_rois(cells), "align").cpu(), expected, atol=1e-4, rtol=0
    )


def test_keras_max_worked_example():
    features = torch.arange(64.0).view(1, 1, 8, 8)
    assert roicli.pool(features, torch.tensor([[0, 0, 3, 7, 8]]), "keras-max", 2, 1).tolist() == [
        [[[34, 38], [58, 62]]]
    ]
    assert bin_cells("keras-max", 0, 7, 8, 2) == [range(3), range(3, 7)]
    assert bin_cells("keras-max", 3, 8, 8, 2) == [range(3, 5), range(5, 8)]


@pytest.mark.parametrize("mode", POOL_MODES)
def test_gradients_are_numerically_right_and_reach_features_only(mode, device):
    generator = torch.Generator().manual_seed(1)
    features = torch.randn(2, 2, 5, 6, generator=generator).double().to(device).requires_grad_()
    rois = torch.tensor([[0, 3.0, 5, 70, 60], [1, -20, 20, 120, 50]], requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: roicli.pool(x, rois, mode, 2), features, nondet_tol=1e-9
    )
    roicli.pool(features, rois, mode).sum().backward()
    assert rois.grad is None


def test_training_stand_in_has_torchvisions_gradient_in_bf16():
    values = torch.randperm(240, generator=torch.Generator().manual_seed(0)) - 120.0  # no ties
    maps = values.view(2, 10, 12).bfloat16().requires_grad_()
    exact = maps.detach().float().requires_grad_()
    cells = torch.tensor([[0, 0, 11, 9.0], [2.2, 1, 8, 4]])
    quickly(maps[None], "pool", cells).sum().backward()
    torchvision.ops.roi_pool(exact[None], [cells], 7).sum().backward()
    assert torch.equal(maps.grad.float(), exact.grad)


@pytest.mark.parametrize("mode", POOL_MODES)
def test_no_rois_still_backpropagates(mode):
    features = torch.ones(1, 3, 4, 4, requires_grad=True)
    pooled = roicli.pool(features, torch.zeros(0, 5), mode)
    pooled.sum().backward()
    assert pooled.shape == (0, 3, 7, 7)
    assert not features.grad.any()


@pytest.mark.parametrize(
    ("roi", "message"),
    [
        ([0, 0, float("nan"), 9, 9], "not finite"),
        ([0, 9, 0, 1, 9], "x2 < x1"),
        ([1, 0, 0, 9, 9], "none of the 1 images"),
    ],
)
def test_bad_rois_never_reach_a_kernel(roi, message):
    with pytest.raises(ValueError, match=f"roi 1 .*{message}"):
        roicli.pool(torch.ones(1, 1, 4, 4), torch.tensor([[0, 0, 0, 5, 5], roi]))


@pytest.mark.slow
def test_kernels_load_without_torchvision_and_it_can_still_be_imported():
    script = """
import sys, torch, roicli
rois, features = torch.tensor([[0, 0, 0, 30, 30.0]]), torch.ones(1, 1, 4, 4)
assert roicli.pool(features, rois).sum() == 49 and "torchvision" not in sys.modules
roicli.pool(features.requires_grad_(), rois).sum().backward()
assert features.grad.sum() == 49
"""
    subprocess.run([sys.executable, "-c", script], check=True)
