"""The DINOv2 backbone, its quick blocks and the head that knows how well a box fits."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import slow
import tiny_dinov2
import torch
import torchvision
from safetensors.torch import load_file
from tiny import photo, picture, shapes_dataset, voc_xml, write

import roicli
from roicli import Detector
from roicli.model.fit_head import FitPooling
from roicli.model.head import Scores
from roicli.model.optimiser import orthogonalised
from roicli.model.storage import load_weights, read_tensors
from roicli.model.transformer import Attention
from roicli.model.weights import digest
from roicli.ops.logistic import fit_logistic
from roicli.reading.datasets.load import load_dataset
from roicli.speed import transformer
from roicli.speed.calibrate import SAMPLES, with_ranges
from roicli.speed.hardware import has_int8
from roicli.training import fit_losses
from roicli.training.other_objects import UNSURE, with_other_objects
from roicli.training.trainer import Trainer
from roicli.training.views import View, Window

BOXES = [[5, 5, 60, 70], [40, 20, 120, 90], [70, 60, 90, 80]]


@pytest.mark.slow
def test_the_transformer_is_timms(dinov2):
    from timm.models.vision_transformer import VisionTransformer

    theirs = VisionTransformer(
        img_size=14 * tiny_dinov2.GRID, patch_size=14, embed_dim=tiny_dinov2.WIDTH, num_heads=1,
        init_values=1, reg_tokens=4, no_embed_class=True, num_classes=0, dynamic_img_size=True,
    )  # fmt: skip
    theirs.load_state_dict(load_file(dinov2["backbone"]))
    images = torch.randn(2, 3, 42, 112, generator=torch.Generator().manual_seed(0))
    taps = theirs.forward_intermediates(images, [7, 11], norm=True, intermediates_only=True)
    ours = roicli.load_model(**dinov2).backbone.transformer(images)
    torch.testing.assert_close(ours, torch.cat(taps, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("sharpness", [1, 12])  # the second leaves no room for plain exponentials
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.04)])
def test_quick_attention_is_attention(dtype, error, sharpness, monkeypatch):
    monkeypatch.setattr(transformer, "_MOST_LOGITS", 1000)
    qkv = torch.randn(2, 50, 3 * 128, generator=torch.Generator().manual_seed(0))
    qkv[..., :128] *= sharpness
    qkv[..., 128:256] += 1
    qkv = qkv.to(dtype)
    wanted, got = Attention()(qkv.float()), transformer.QuickAttention()(qkv)
    assert (wanted - got).norm() < error * sharpness**0.5 * wanted.norm()


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_quick_precisions_stay_near_fp32(dinov2, precision):
    if precision == "int8" and not has_int8(torch.device("cpu")):
        pytest.skip("no x86 int8 kernels")
    weights = with_ranges(load_weights(**dinov2), [SAMPLES / "cat.jpg"])
    exact, quick = (
        Detector(weights, precision=own, device="cpu").encode(picture())
        for own in ("fp32", precision)
    )
    for layer in ("mean", "pool5", "fc7"):
        wanted, got = (scene.features(BOXES, layer=layer).features for scene in (exact, quick))
        assert 0 < np.linalg.norm(wanted - got) < 0.05 * np.linalg.norm(wanted)


def test_a_region_is_a_grid_on_the_finer_map_and_a_mean_under_a_bell():
    maps = torch.randn(2, 4 * 3 + 5, 6, 9, generator=torch.Generator().manual_seed(0))
    region = FitPooling("align", 14, semantic=5)(maps, torch.tensor([[1.0, 28, 14, 98, 42]]))
    fine = torch.empty(3, 12, 18)
    for channel, down, right in np.ndindex(3, 2, 2):
        fine[channel, down::2, right::2] = maps[1, (2 * down + right) * 3 + channel]
    grown = torch.tensor([[0, 14, 8.4, 112, 47.6]])
    expected = torchvision.ops.roi_align(fine[None], grown, 7, 1 / 7, 2, True)
    torch.testing.assert_close(region.grid, expected, atol=1e-4, rtol=0)
    bell = torch.tensor(
        [
            [math.exp(-((y - 1.5) ** 2) / 0.52 - (x - 4) ** 2 / 2.2) for x in range(9)]
            for y in range(6)
        ]
    )
    torch.testing.assert_close(region.mean[0], (maps[1, -5:] * bell).sum((1, 2)) / bell.sum())
    assert region.place[0].tolist() == pytest.approx([math.log(0.7), math.log(0.28), 0, -1 / 3])


def test_a_batch_gives_each_image_its_own_answer(dinov2):
    model = roicli.load_model(**dinov2)
    images = torch.randn(2, 3, 56, 84, generator=torch.Generator().manual_seed(0))
    both, _ = model(images, torch.tensor([[1, 5, 5, 60, 50], [0, 5, 5, 60, 50]]))
    alone = [model(images[[i]], torch.tensor([[0, 5, 5, 60, 50]]))[0] for i in (1, 0)]
    torch.testing.assert_close(both, torch.cat(alone), atol=1e-4, rtol=0)


def test_a_detections_score_is_two_looks_times_the_fit(dinov2):
    scene = Detector(**dinov2, precision="fp32", threshold=0.001, nms=1).encode(picture())
    result = scene.detect(BOXES[:1])
    first, second = result.regions, scene.detect(result.regions.boxes[:, 1]).regions
    expected = (first.scores[0, 1:] + second.scores[0, 1:]) / 2 * second.fit[0]
    np.testing.assert_allclose(result.detections.scores, np.sort(expected)[::-1], atol=1e-5)


def test_every_command_takes_it(cli, dinov2):
    model = [f"--{name}={path}" for name, path in dinov2.items()]
    image, boxes = photo("x.jpg"), write("b.csv", "5,5,60,70\n200,200,300,300")
    regions = cli("detect", image, "-p", boxes, "--raw", *model).record["regions"]
    assert 0 < regions[0]["fit"] < 1 and "skipped" in regions[1]
    assert cli("detect", image, "-p", write("none.json", "[]"), *model).record["detections"] == []
    assert (
        cli("detect", photo("thin.jpg", 300, 2), photo("big.jpg", 300, 200), "--tile", *model).code
        == 0
    )
    assert len(cli("propose", image, *model).record["boxes"]) == 20
    assert cli("features", image, "-p", boxes, "-o", "f", *model).code == 0
    assert np.load("f/x.npz")["features"].shape == (2, tiny_dinov2.WIDTH)
    assert (
        "on a 18x14 map" in cli("explain", image, "--box", "5,5,60,70", "-o", "e.png", *model).out
    )
    assert "DINOv2" in cli("info", dinov2["weights"], model[1]).out
    assert "cannot be compressed" in cli("compress", ".", "-o", "c", *model).err


def test_the_backbone_is_not_stored_and_is_checked(cli, dinov2):
    assert not any("qkv" in key for key in read_tensors(dinov2["weights"], "weights")[0])
    command = ("detect", photo("x.jpg"), "--weights", dinov2["weights"], "--backbone")
    assert "another DINOv2" in cli(*command, tiny_dinov2.save_backbone(Path("other"), 1)).err
    assert "expected timm/" in cli(*command, dinov2["weights"]).err
    assert cli(*command, dinov2["backbone"].parent).code == 0


def view_of(boxes, labels, ignored=()):
    boxes, ignored = (torch.tensor(rows).float().view(-1, 4) for rows in (boxes, ignored))
    pixels, labels = torch.zeros(200, 200, 3), torch.tensor(labels).long()
    return View(None, 0, pixels, boxes, labels, ignored, None, boxes[:0], Window())


def test_regions_take_a_labelled_object_first_and_nothing_from_a_crowd():
    truths = [[0, 0, 10, 10], [0, 0, 10, 14], [50, 50, 60, 60], [80, 80, 90, 90]]
    view = view_of(truths, [2, 0, 0, UNSURE], ignored=[[100, 100, 150, 150]])
    regions = torch.tensor([*truths[1:], [0, 0, 10, 4.5], [100, 100, 150, 140]])
    targets = fit_losses.region_targets(regions, view)
    assert targets.labels.tolist() == [2, 0, UNSURE, 0, UNSURE]
    assert targets.boxes[:4].tolist() == [truths[0], truths[2], truths[3], truths[0]]
    assert targets.fit.tolist() == pytest.approx([1, 1, 1, 0.45, 0])


def test_the_heads_losses_by_hand():
    regions, goals = torch.tensor([[[0.0, 0, 10, 10]] * 2, [[5.0, 5, 15, 15]] * 2])
    targets = fit_losses.FitTargets(
        regions, torch.tensor([1, UNSURE]), goals, torch.tensor([0.5, 0])
    )
    scores = Scores(torch.tensor([[1.0, 3], [9, 1]]).log(), torch.zeros(2, 2, 4), torch.zeros(2))
    generalised = 25 / 175 - 50 / 225
    assert (fit_losses.head_losses(scores, targets) * 128).tolist() == pytest.approx(
        [-math.log(0.75), 2 * (1 - generalised), 2 * math.log(2)]
    )


def test_an_anchors_objectness_learns_the_overlap_that_it_reaches():
    anchors = torch.tensor([[0.0, 0, 10, 10 + step] for step in range(12)])
    overlaps = [slow.iou(anchor, [0, 0, 10, 10.5]) for anchor in anchors.tolist()]
    wanted = overlaps[:9] + [0] * 3
    losses = fit_losses.rpn_losses(
        anchors, torch.zeros(12), torch.zeros(12, 4), view_of([[0, 0, 10, 10.5]], [1])
    )
    expected = [sum(math.log(2) * (0.5 - x) ** 2 for x in wanted), sum(1 - x for x in overlaps[:9])]
    assert (losses * 9 * 7).tolist() == pytest.approx(expected, rel=1e-5)


def test_muons_step_keeps_the_directions_and_evens_their_sizes():
    matrix = torch.randn(8, 30, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix := matrix * torch.arange(1, 9)[:, None], False)
    sizes = left.T @ orthogonalised(matrix) @ right.T
    torch.testing.assert_close(sizes, torch.eye(8), atol=0.35, rtol=0)


def test_other_objects_add_only_what_the_labels_lack():
    photo("data/a.png"), write("data/a.xml", voc_xml([("sofa", 1, 1, 40, 40)]))
    rows = [
        ([0, 0, 41, 40], 0.9, "bed"),
        ([60, 0, 90, 30], 0.5, "cup"),
        ([61, 0, 90, 30], 0.45, "vase"),
        ([0, 50, 30, 80], 0.3, "cup"),
        ([40, 50, 70, 80], 0.7, "couch"),
        ([80, 50, 110, 80], 0.9, "couch"),
    ]
    found = dict(zip(("boxes", "scores", "labels"), zip(*rows, strict=True), strict=True))
    path = write("found.jsonl", json.dumps({"image": "a.png"} | found))
    (example,) = with_other_objects(load_dataset(Path("data"), "all", ()), path).examples
    assert example.boxes.tolist() == [[0, 0, 40, 40], rows[5][0], rows[1][0]]
    assert example.labels.tolist() == [1, UNSURE, 0]


@pytest.mark.slow
def test_it_learns_shapes_from_the_published_backbone_and_resumes_exactly(dinov2, monkeypatch):
    shapes_dataset("data")
    write("data/Annotations/000.xml", voc_xml([], 128, 96))
    options = {"backbone": dinov2["backbone"], "device": "cpu"}
    recipe = options | {"weights": "dinov2-backbone", "size": 98, "epochs": 12, "batch_size": 2}
    roicli.train("data", "whole", **recipe)
    assert roicli.evaluate("data", weights="whole", **options)["map50"] > 0.8

    backpropagate = Trainer.backpropagate
    recipe |= {"epochs": 2}
    roicli.train("data", "whole", **recipe)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "backpropagate", lambda *a: backpropagate(*a) if a[1] < 8 else 1 / 0)
        roicli.train("data", "broken", **recipe)
    roicli.train("data", "broken", resume=True, **recipe)
    whole, broken = (load_weights(name, dinov2["backbone"]) for name in ("whole", "broken"))
    assert digest(*whole.layers.values()) == digest(*broken.layers.values())


def test_logistic_regression_reaches_the_minimum_that_autograd_sees():
    generator = torch.Generator().manual_seed(0)
    inputs, weights = torch.randn(60, 5, generator=generator), torch.rand(60, generator=generator)
    labels = (inputs[:, :3] + torch.randn(60, 3, generator=generator)).argmax(1)
    weight, bias = (x.requires_grad_() for x in fit_logistic(inputs, labels, 3, 0.1, weights))
    errors = torch.nn.functional.cross_entropy(inputs @ weight.T + bias, labels, reduction="none")
    (errors @ weights / weights.sum() + 0.05 * weight.square().sum()).backward()
    assert weight.abs().max() > 0.3 and max(weight.grad.abs().max(), bias.grad.abs().max()) < 1e-3
