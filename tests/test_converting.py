import os
from pathlib import Path

import classic
import cv2
import numpy as np
import pytest
import torch
from tiny import photo, picture, write

from roicli import Detector
from roicli.converting.families import FAMILIES
from roicli.model.resizing import resize
from roicli.model.storage import load_weights

BOXES = np.array([[11.0, 7, 190, 120], [100, 60, 333, 211], [0, 0, 333, 211], [200, 150, 231, 170]])
IMAGE = picture(333, 211)
# ROICLI_FULL_SIZE=1 runs the comparison at 512 channels and 4096 units: minutes, and gigabytes.
WIDTHS = (512, 4096) if os.environ.get("ROICLI_FULL_SIZE") else (8, 32)


def convert(cli, family, *arguments, widths=(8, 32)):
    layers = classic.make_layers(family, *widths)
    choice = ["--from", family] if family in classic.NOT_TOLD_BY_KEYS else []
    ran = cli(
        "convert", classic.FAMILIES[family][0](family, layers), "-o", "w", *choice, *arguments
    )
    assert ran.code == 0 and f"read as {family}\n" in ran.err
    return layers, ran


@pytest.mark.slow
@pytest.mark.parametrize("family", classic.FAMILIES)
def test_a_converted_model_gives_the_originals_numbers(cli, family):
    layers, _ = convert(cli, family, widths=WIDTHS)
    proposals, logits, boxes = classic.FAMILIES[family][1](family, layers, np.asarray(IMAGE), BOXES)
    scene = Detector("w", precision="fp32", max_proposals=classic.PROPOSALS).encode(IMAGE)
    regions = scene.detect(BOXES).regions
    assert logits.std(0).min() > 0.003 * np.abs(logits).max()  # the boxes do make a difference
    np.testing.assert_allclose(regions.logits, logits, atol=1e-3 * np.abs(logits).max())
    np.testing.assert_allclose(regions.boxes, boxes, atol=0.05)
    if family == "fast-rcnn":
        assert "no RPN" in cli("detect", photo("x.jpg"), "--weights", "w").err
    else:
        np.testing.assert_allclose(
            scene.propose().boxes, proposals.clip(0, IMAGE.size * 2), atol=0.05
        )


@pytest.mark.parametrize("hw", [(208, 328), (600, 946)])
def test_cubic_resizing_is_within_the_level_by_which_opencvs_builds_differ(hw):
    expected = cv2.resize(np.asarray(IMAGE), hw[::-1], interpolation=cv2.INTER_CUBIC)
    assert np.abs(resize(IMAGE, hw, "opencv-cubic").numpy() - expected).max() <= 1


def test_every_family_is_compared_with_a_forward_pass():
    assert set(FAMILIES) == set(classic.FAMILIES)


def test_class_names(cli):
    convert(cli, "keras-frcnn")
    assert load_weights(Path("w")).spec.classes == ("__background__", "fox", "owl", "elk")
    Path("config.pickle").unlink()
    assert "--class-names" in cli("convert", "model.hdf5", "-o", "w").err
    named = ("convert", "model.hdf5", "-o", "w", "--class-names", "a,b,c")
    assert "--anchor-ratios" in cli(*named).err
    assert cli(*named, "--anchor-ratios", "1:1,0.5:2,4").code == 0
    assert load_weights("w").spec.rpn.anchors[:3] == (
        (-64, -64, 64, 64),
        (-32, -128, 32, 128),
        (-32, -128, 32, 128),
    )
    checkpoint = classic.save_torch("ruotianluo", classic.make_layers("ruotianluo", classes=21))
    assert "PASCAL VOC" in cli("convert", checkpoint, "-o", "w").err
    assert (
        "20 classes"
        in cli("convert", checkpoint, "-o", "w", "--class-names", write("names.txt", "a\nb\n")).err
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("rpn_net.bias"), "rpn_net.bias is missing"),
        (lambda state: state.update(extra=torch.zeros(1)), "unexpected tensors: extra"),
        (
            lambda state: state.update({"vgg.features.5.weight": torch.zeros(8, 7, 3, 3)}),
            "vgg.features.5 has shape",
        ),
        (
            lambda state: state.update({"vgg.classifier.0.weight": torch.zeros(32, 50)}),
            "vgg.classifier.0 has shape",
        ),
        (lambda state: state["cls_score_net.bias"].fill_(torch.nan), "not finite"),
        (lambda state: state.update(hook=os.getcwd), "holds code"),
    ],
)
def test_a_wrong_tensor_stops_the_conversion(cli, damage, message):
    state = classic.torch_state("ruotianluo", classic.make_layers("ruotianluo"))
    damage(state)
    torch.save(state, "model.pth")
    ran = cli("convert", "model.pth", "-o", "w")
    assert ran.code == 2 and message in ran.err and not Path("w").exists()


def test_twin_families_need_a_choice_and_the_checkpoint_is_safe(cli):
    checkpoint = classic.save_torch("bubbliiiing", classic.make_layers("bubbliiiing"))
    assert "choose with --from" in cli("convert", checkpoint, "-o", "w").err
    assert (
        "read by this run"
        in cli("convert", checkpoint, "-o", checkpoint, "--from", "bubbliiiing").err
    )


@pytest.mark.parametrize("family", ["py-faster-rcnn", "keras-frcnn", "jwyang"])
def test_a_cut_checkpoint_is_a_message(cli, family):
    path = Path(classic.FAMILIES[family][0](family, classic.make_layers(family)))
    assert cli("convert", write(path, path.read_bytes()[:20_001]), "-o", "w").code == 2


def test_rank_and_calibration(cli):
    _, ran = convert(cli, "py-faster-rcnn", "--rank", "16,8")
    weights = load_weights(Path("w"))
    assert [len(weights.layers[name][0].weight) for name in ("fc6", "fc7")] == [16, 8]
    assert "million weights became" in ran.err and set(weights.ranges) >= {
        "conv1_1",
        "rpn_conv",
        "fc7",
    }
