"""Training from a few photos: the classifier alone, and the stored background regions."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import picture, shapes_dataset, tiny_weights, write

import roicli
from roicli import Detector
from roicli.model.storage import load_weights, save_weights
from roicli.model.weights import Factor
from roicli.reading.datasets.load import load_dataset
from roicli.speed.compress import truncate_head
from roicli.training import background, classifier, few_photos
from roicli.training.adapt import adapt
from roicli.training.background import background_unlike, likely_objects, region_rows
from roicli.training.recipe import Recipe
from roicli.training.trainer import Trainer

BOXES = np.array([[5.0, 5, 60, 70], [40, 20, 120, 90]])


@pytest.fixture
def start(dinov2, monkeypatch):
    monkeypatch.setattr(few_photos, "_LEAST_FOUND", 0)  # the tiny model's boxes are random
    shapes_dataset("data", train=3)
    save_weights(load_weights(**dinov2).with_history(step="train"), Path("start"))
    return {"weights": "start", "backbone": dinov2["backbone"]}


def test_a_few_photos_fit_only_the_classifier(cli, start):
    options = [f"--{name}={value}" for name, value in start.items()]
    ran = cli("train", "data", "-o", "w", "--val-split", "val", *options)
    assert ran.code == 0 and "3 images, 2 classes, only the classifier" in ran.err
    assert "val mAP" in ran.err
    assert (
        "already finished"
        in cli("train", "data", "-o", "w", "--val-split", "val", "--resume", *options).err
    )
    before, after = (Detector(name, backbone=start["backbone"]) for name in ("start", "w"))
    for example in load_dataset(Path("data"), "val", ()).examples:
        was, now = (model.score(example.path, example.boxes) for model in (before, after))
        assert now.detections.class_ids.tolist() == example.labels.tolist()
        np.testing.assert_array_equal(now.regions.deltas, was.regions.deltas)


def test_the_fitted_classifier_is_what_the_model_then_computes(start, monkeypatch):
    weight, bias = (
        torch.randn(3, 150, generator=torch.Generator().manual_seed(0)),
        torch.arange(3.0),
    )
    monkeypatch.setattr(classifier, "_FC7_GAIN", 1)
    monkeypatch.setattr(classifier, "_FIT_GAIN", 1)
    monkeypatch.setattr(classifier, "fit_logistic", lambda *_: (weight, bias))
    roicli.train("data", "w", **start)
    weights = load_weights("w", start["backbone"])
    scene = Detector(weights, precision="fp32", device="cpu").encode(picture())
    expected = region_rows(weights, scene, BOXES) @ weight.T + bias
    np.testing.assert_allclose(scene.score(BOXES).regions.logits, expected, atol=1e-3)


def test_the_whole_head_is_trained_where_its_boxes_miss_the_objects(start, monkeypatch):
    dataset, weights = load_dataset(Path("data"), "train", ()), load_weights(**start)
    (example,) = dataset.examples[:1]
    proposed = likely_objects(Detector(weights).encode(example.path))[:3].numpy()
    monkeypatch.setattr(few_photos, "_LEAST_FOUND", 0.75)
    for specks, suits in ((1, True), (2, False)):
        boxes = np.vstack([proposed, [[0, 0, 0.1, 0.1]] * specks])
        own = replace(example, boxes=boxes, crowd=np.zeros(len(boxes), bool))
        look = few_photos.FirstLook(weights, replace(dataset, examples=[own]), "auto", "auto")
        assert few_photos.suits_classifier(look) == suits


def test_one_detector_encodes_each_photo_once(start, monkeypatch):
    calls, encode = [], Detector.encode
    monkeypatch.setattr(Detector, "encode", lambda *call: calls.append(call) or encode(*call))
    roicli.train("data", "w", **start)
    assert len(calls) == 3 and len({detector for detector, _ in calls}) == 1


def test_the_classifier_leaves_out_an_unlabelled_object_of_its_classes(start, monkeypatch):
    seen = []
    monkeypatch.setattr(classifier, "region_rows", lambda *a: seen.append(a[2]) or region_rows(*a))
    red, tree = [0, 84, 30, 96], [90, 84, 128, 96]
    boxes = [{"image": "000.png", "box": red, "label": "red"}]
    boxes += [{"image": "000.png", "box": tree, "label": "tree"}]
    roicli.train("data", "w", epochs=0, other_objects=write("o.json", json.dumps(boxes)), **start)
    learnt = np.vstack(seen).tolist()
    assert tree in learnt and red not in learnt


def test_vgg16_has_no_classifier_to_fit_alone(cli, tiny):
    shapes_dataset("data", train=3)
    ran = cli("train", "data", "-o", "w", "--weights", tiny, "--epochs", 0)
    assert ran.code == 2 and "--weights dinov2" in ran.err


def test_stored_regions_that_resemble_a_class_are_no_background(dinov2):
    stored = torch.zeros(3, 65)
    stored[:, :3] = torch.tensor([[9.0, 1, 0], [0, 0, 5], [1, 9, 0]])
    weights = load_weights(**dinov2).with_layers({"background": (Factor(stored),)})
    assert torch.equal(
        background_unlike(weights, torch.eye(2, 65), torch.tensor([1, 2])), stored[[1]]
    )


def test_remembered_photos_raise_fewer_false_alarms(cli, start):
    Path("scenes").mkdir()
    for seed in range(6):
        picture(seed=seed).save(f"scenes/{seed}.png")
    options = [f"--{name}={value}" for name, value in start.items()]
    assert cli("background", "scenes", "-o", "remembering", *options).code == 0
    alarms = []
    for name in ("start", "remembering"):
        roicli.train("data", "w", **start | {"weights": name})
        detector = Detector("w", backbone=start["backbone"])
        alarms.append(1 - detector.detect(picture(seed=9)).regions.scores[:, 0].mean())
    assert alarms[1] < alarms[0] / 2


def test_a_classic_head_learns_stored_regions_as_background_and_then_forgets_them(cli, monkeypatch):
    shapes_dataset("data", train=2)
    save_weights(truncate_head(tiny_weights(), [8, 8]), Path("low-rank"))
    assert cli("background", "data", "--weights", "low-rank", "-o", "start").code == 0
    dataset, stored = load_dataset(Path("data"), "train", ()), load_weights("start")
    start = adapt(stored, dataset, 0)
    scene = Detector(start, precision="fp32", device="cpu").encode(picture())
    row = region_rows(start, scene, BOXES[:1])
    losses = []
    for weights in (start.without_background(), start.with_layers({"background": (Factor(row),)})):
        trainer = Trainer(weights, dataset, Recipe(1, precision="fp32"), torch.device("cpu"))
        losses.append(trainer.backpropagate(0, trainer.views(0)))
    added = -np.log(scene.score(BOXES[:1]).regions.scores[0, 0])
    np.testing.assert_allclose(losses[1] - losses[0], [0, 0, added, 0], atol=1e-4)

    monkeypatch.setattr(background, "_LIKENESS", {"classic": 2})
    for least_found, tuned in ((0, None), (2, "conv4_1")):
        monkeypatch.setattr(few_photos, "_LEAST_FOUND", least_found)
        trained = load_weights(roicli.train("data", "w", weights="start", epochs=1, device="cpu"))
        assert trained.spec.history[-1]["tune_from"] == tuned and "background" not in trained.layers
        first_factors = (own.quantised().layers["fc6"][0].weight for own in (stored, trained))
        assert torch.equal(*first_factors) == (tuned is None)
        assert (trained.spec.rpn.anchors == stored.spec.rpn.anchors) == (tuned is None)
