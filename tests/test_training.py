import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import slow
import torch
from PIL import Image
from safetensors.torch import save_file
from tiny import (
    colour_passing,
    picture,
    random_layers,
    shapes_dataset,
    tiny_weights,
    voc_xml,
    write,
)

from roicli import Detector
from roicli.choices import POOL_MODES
from roicli.model.backbones.vgg16 import FEATURE_INDICES
from roicli.model.spec import Preprocessing, Spec
from roicli.model.storage import load_weights, save_weights
from roicli.model.weights import digest
from roicli.reading.datasets.load import load_dataset
from roicli.speed import compress
from roicli.training import losses, targets
from roicli.training.adapt import adapt
from roicli.training.recipe import Recipe
from roicli.training.trainer import Trainer
from roicli.training.views import MILD, WIDE, make_view

NO_BOXES = torch.zeros(0, 4)


@pytest.fixture
def train(cli, tiny):
    shapes_dataset("data")
    return lambda *arguments: cli(
        "train",
        "data",
        "--weights",
        tiny,
        "--epochs",
        1,
        "--tune-from",
        "none",
        "--device",
        "cpu",
        *arguments,
    )


def values(path):
    return digest(*load_weights(Path(path)).layers.values())


@pytest.mark.slow
def test_training_learns_to_find_shapes(cli, train, device):
    """The backbone only passes colours on, so all that is found has been learnt."""
    save_weights(colour_passing(hidden=64), Path("start"))
    ran = train(
        "-o",
        "w",
        "--weights",
        "start",
        "--size",
        288,
        "--epochs",
        20,
        "--rate",
        3,
        "--val-split",
        "val",
        "--device",
        device,
        "--tune-from",
        "none",
    )
    assert ran.code == 0 and "epoch 20/20" in ran.err and "val mAP" in ran.err
    assert sorted(path.name for path in Path().glob("w*")) == ["w"]
    assert cli("eval", "data", "--weights", "w", "--format", "json").record["map50"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        "--tune-from none",
        "--tune-from conv4_1 --hard-examples",
        "--tune-from conv4_1 --teacher teacher --batch-size 2",
    ],
)
def test_a_killed_run_ends_where_the_unbroken_one_does(train, monkeypatch, recipe):
    options = ("--epochs", 3, *recipe.split(), "--pool", "all", "--val-split", "val")
    if "--teacher" in recipe:
        train("-o", "teacher")
    train("-o", "whole", *options)
    backpropagate = Trainer.backpropagate

    def dying(trainer, step, views):
        if step == 8:
            raise KeyboardInterrupt
        return backpropagate(trainer, step, views)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "backpropagate", dying)
        assert train("-o", "broken", *options).code == 130
    assert "--resume" in train("-o", "broken", *options).err
    assert "seed was 0" in train("-o", "broken", *options, "--resume", "--seed", 1).err
    resumed = train("-o", "broken", *options, "--resume")
    assert "epoch 1/3" not in resumed.err and "epoch 2/3" in resumed.err
    assert values("broken") == values("whole")
    assert "already finished" in train("-o", "broken", *options, "--resume").err
    train("-o", "other", *options, "--seed", 1)
    assert values("other") != values("whole")


@pytest.mark.slow
def test_an_edited_image_never_meets_a_stale_map(cli, train):
    train("-o", "first")
    Image.open("data/JPEGImages/000.png").rotate(180).save("data/JPEGImages/000.png")
    train("-o", "cached"), train("-o", "fresh", "--no-cache")
    assert values("cached") == values("fresh") != values("first")
    assert f" {len(list(Path('.maps').iterdir()))} feature maps" in cli("cache").out
    write(".maps/mine.map", "")
    assert " 0 feature maps" in cli("cache", "--clear").out and Path(".maps/mine.map").exists()


@pytest.mark.slow
@pytest.mark.parametrize("pool", POOL_MODES)
def test_every_mode_trains_the_backbone_on_awkward_labels(train, tiny, pool, device):
    write("data/Annotations/000.xml", voc_xml([], 128, 96))
    write(
        "data/Annotations/001.xml", voc_xml([("red", 0, 0, 128, 96), ("blue", 0, 5, 3, 8)], 128, 96)
    )
    assert train("-o", "w", "--pool", pool, "--tune-from", "conv3_1", "--device", device).code == 0
    before, after = load_weights(tiny).quantised(), load_weights(Path("w"))
    assert after.spec.pooling.trained_modes == (pool,)
    assert digest(after.layers["conv2_2"]) == digest(before.layers["conv2_2"])
    assert digest(after.layers["conv3_1"]) != digest(before.layers["conv3_1"])


def test_training_on_own_proposals(train):
    boxes = {f"{index:03d}": [[0, 0, 60, 60], [50, 20, 120, 90]] for index in range(12)}
    train("-o", "rpn")
    assert train("-o", "own", "-p", write("p.json", json.dumps(boxes))).code == 0
    assert values("own") != values("rpn")
    del boxes["003"]
    assert (
        "003.png: p.json has no entry"
        in train("-o", "w", "-p", write("p.json", json.dumps(boxes))).err
    )


def test_mining_weighs_regions_by_the_heads_scores_and_adds_their_moved_boxes(monkeypatch, device):
    shapes_dataset("data", train=1)
    dataset = load_dataset(Path("data"), "train", ())
    start = adapt(tiny_weights(), dataset, 0)
    start = start.with_layers(
        {name: tiny_weights().layers[name] for name in ("cls_score", "bbox_pred")}
    )
    seen = []

    def spy(regions, *labels_and_hardness):
        seen.append((regions, labels_and_hardness[-2]))
        return targets.region_targets(regions, *labels_and_hardness)

    monkeypatch.setattr(losses, "region_targets", spy)
    recipe = Recipe(1, batch_size=1, precision="fp32", hard_examples=True)
    trainer = Trainer(start, dataset, recipe, torch.device(device))
    boxes = torch.tensor([[0.0, 0, 60, 60], [50, 20, 120, 90], [10, 40, 40, 80]])
    view = replace(trainer.views(0)[0], proposals=boxes)
    trainer.backpropagate(0, [view])

    ((regions, hardness),) = seen
    detector = Detector(start, precision="fp32", device="cpu")
    expected = detector.detect(view.pixels.numpy(), regions[-6:-3], "xyxy").regions
    scores, classes = expected.scores[:, 1:].max(1), expected.scores[:, 1:].argmax(1) + 1
    assert sorted(regions[-6:-3].tolist()) == sorted(boxes.tolist())
    np.testing.assert_allclose(hardness[-6:-3], scores + 0.02, atol=5e-3)
    moved = expected.boxes[range(3), classes][np.argsort(-scores)]
    np.testing.assert_allclose(regions[-3:], moved, atol=0.2)


def test_known_classes_and_new_anchors_start_from_the_old_ones():
    shapes_dataset("data", train=4)
    dataset = replace(load_dataset(Path("data"), "train", ()), classes=("dog", "owl"))
    old = tiny_weights()
    before, after = (
        Detector(weights, precision="fp32", device="cpu").encode(picture())
        for weights in (old, adapt(old, dataset, 0))
    )
    was, now = (scene.detect([[5, 5, 80, 70]]).regions for scene in (before, after))
    for old_values, values in ((was.logits[0], now.logits[0]), (was.deltas[0], now.deltas[0])):
        background, _, dog = old_values
        np.testing.assert_allclose(values[:2], [background, dog], atol=1e-5)

    def first_cells_boxes(scene):
        rpn = scene.encoded.model.rpn
        _, (logits,), (deltas,) = rpn(scene.encoded.maps)
        return np.array(
            [
                [logits[row], *slow.decode(anchor, deltas[row].tolist())]
                for row, anchor in enumerate(rpn.settings.anchors)
            ]
        )

    distances = np.abs(first_cells_boxes(after)[:, None] - first_cells_boxes(before)).max(2)
    assert distances.shape == (15, 3) and distances.min(1).max() < 1e-3


@pytest.mark.slow
def test_two_stages_of_training_are_averaged_and_strangers_are_not(cli, train):
    train("-o", "first")
    train("-o", "second", "--weights", "first", "--rate", 20)
    train("-o", "stranger", "--seed", 1)
    train("-o", "aligned", "--weights", "first", "--pool", "align")

    def average(other):
        return cli("average", other, "first", "--calibrate", "data", "-o", "mean")

    assert "neither was trained from the other" in average("stranger").err
    assert "settings differ" in average("aligned").err
    assert average("second").code == 0
    for name in ("fc6", "cls_score"):
        one, two, mean = (
            load_weights(Path(file)).layers[name][0].float_weight()
            for file in ("first", "second", "mean")
        )
        assert (mean - (one + two) / 2).abs().max() < (one - two).abs().max() / 10


def test_a_diverging_loss_stops_and_names_its_images(train):
    ran = train("-o", "w", "--rate", 1e30)
    assert ran.code == 1 and "not finite at step 2 (data/JPEGImages/" in ran.err
    assert not Path("w").exists()


def test_the_classic_whole_model_trains_from_imagenet_and_compresses(cli, monkeypatch):
    shapes_dataset("data", train=4)
    layers = random_layers()
    keys = {name: f"features.{i}" for name, i in FEATURE_INDICES.items()} | {
        "fc6": "classifier.0",
        "fc7": "classifier.3",
    }
    save_file(
        {
            f"{key}.{part}": layers[name][i]
            for name, key in keys.items()
            for i, part in enumerate(("weight", "bias"))
        },
        "vgg",
    )
    local = ("--backbone", "vgg")
    assert (
        cli(
            "train",
            "data",
            "-o",
            "whole",
            "--weights",
            "imagenet",
            "--head",
            "full",
            "--size",
            96,
            "--epochs",
            1,
            "--tune-from",
            "none",
            *local,
        ).code
        == 0
    )
    whole = load_weights(Path("whole"), Path("vgg"))
    assert len(whole.borrowed) == 13 and {len(layer) for layer in whole.layers.values()} == {1}
    assert (
        cli(
            "detect",
            "data/JPEGImages/000.png",
            "--weights",
            "whole",
            "--precision",
            "fp32",
            "--pool",
            "align",
            *local,
        ).code
        == 0
    )

    for name, value in {
        "_FITTING_SIDE": 48,
        "_IMITATED_SIDE": 48,
        "_HEAD_SIDE": 64,
        "_HEAD_PHOTOS": 8,
        "_HEAD_REGIONS": 400,
    }.items():
        monkeypatch.setattr(compress, name, value)
    ran = cli(
        "compress",
        "data",
        "--split",
        "train",
        "--weights",
        "whole",
        "-o",
        "small",
        "--steps",
        3,
        "--rank",
        "8,4",
        *local,
    )
    small = load_weights(Path("small"))  # and needs no backbone any more
    assert ran.code == 0 and "million weights became" in ran.err
    assert [tuple(f.weight.shape) for f in small.layers["conv3_1"] + small.layers["fc7"]] == [
        (4, 8, 3, 1),
        (8, 4, 1, 3),
        (4, 32),
        (32, 4),
    ]


@pytest.mark.parametrize("augment", [None, MILD, WIDE])
def test_boxes_follow_their_objects_through_flips_and_crops(augment):
    shapes_dataset("data", train=1)
    (example,) = load_dataset(Path("data"), "train", ()).examples
    for seed in range(20):
        view = make_view(example, Spec(preprocessing=Preprocessing(short_side=192)), augment, seed)
        for (left, top, right, bottom), label in zip(
            view.boxes.round().long().tolist(), view.labels.tolist(), strict=True
        ):
            red, _, blue = view.pixels.int().unbind(2)
            coloured = (red - blue if label == 2 else blue - red) > 70
            assert coloured[top:bottom, left:right].float().mean() > 0.9
            assert coloured[top:bottom, left:right].sum() > 0.9 * coloured.sum()


@pytest.mark.parametrize("seed", range(4))
def test_targets_follow_the_papers_rules(seed):
    torch.manual_seed(seed)
    boxes = torch.rand(600, 4) * 60 + torch.tensor([0, 0, 65, 65])
    truths, labels = boxes[:3] + 1, torch.tensor([1, 2, 3])
    overlaps = np.array(
        [[slow.iou(box, truth) for truth in truths.tolist()] for box in boxes.tolist()]
    )
    for chosen, (high, low), classes in (
        (targets.anchor_targets(boxes, truths, NO_BOXES, None), (0.7, 0.3), [1, 1, 1]),
        (
            targets.region_targets(boxes, truths, labels, NO_BOXES, torch.ones(600), None),
            (0.5, 0.5),
            [1, 2, 3],
        ),
    ):
        assert 0 < len(chosen.deltas) < len(chosen.rows)
        for place, (row, label) in enumerate(
            zip(chosen.rows.tolist(), chosen.labels.tolist(), strict=True)
        ):
            nearest = overlaps[row].argmax()
            if label:
                assert overlaps[row].max() >= high and label == classes[nearest]
                assert slow.decode(
                    boxes[row].tolist(), chosen.deltas[place].tolist()
                ) == pytest.approx(truths[nearest].tolist(), abs=1e-3)
            else:
                assert overlaps[row].max() < low


GRADIENTS = """
import os, sys, torch
from dataclasses import replace
from pathlib import Path
from roicli.model.storage import load_weights
from roicli.reading.datasets.load import load_dataset
from roicli.training.processes import joined
from roicli.training.adapt import adapt
from roicli.training.recipe import Recipe
from roicli.training.trainer import Trainer
dataset = load_dataset(Path("data"), "train", ())
with joined(torch.device("cpu")) as device:
    recipe = Recipe(1, batch_size=4, tune_from="conv5_1", precision="fp32")
    start = adapt(load_weights(Path(sys.argv[1])), dataset, seed=int(os.environ.get("RANK", 0)))
    trainer = Trainer(start, dataset, recipe, device)  # the first process's start has to win
    trainer.backpropagate(0, trainer.views(0))
    gradients = [parameter.grad for parameter in trainer.model.parameters()]
    torch.save(gradients, f"gradients{os.environ.get('RANK', '')}")
# A thread of gloo's that outlives the group aborts the process now and then as it exits.
threads = [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]
assert not [name for name in threads if "gloo" in name], threads
"""


def torchrun(*arguments):
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    ran = subprocess.run(
        [sys.executable, *launcher.split(), *arguments], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran


@pytest.mark.slow
def test_two_processes_give_one_processs_gradients(train, tiny, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(tiny)])
    exec(GRADIENTS, {})
    torchrun(write("gradients.py", GRADIENTS), tiny)
    torch.testing.assert_close(
        torch.load("gradients1"), torch.load("gradients"), atol=1e-5, rtol=1e-3
    )


@pytest.mark.slow
def test_torchrun_trains_and_only_the_first_process_writes(train, tiny):
    arguments = (
        "train",
        "data",
        "-o",
        "w",
        "--weights",
        tiny,
        "--epochs",
        "2",
        "--val-split",
        "val",
        "--device",
        "cpu",
    )
    ran = torchrun("-m", "roicli", *arguments)
    assert ran.stderr.count("wrote w") == ran.stderr.count("epoch 2/2") == 1
    assert load_weights(Path("w")).spec.classes[1:] == ("blue", "red")
