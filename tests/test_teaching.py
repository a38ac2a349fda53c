"""`train --teacher`: what the teacher answers, what is learnt from that, and from which photos."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import colour_passing, photo, shapes_dataset, tiny_weights

import roicli
from roicli.model.head import Scores
from roicli.model.storage import load_weights, save_weights
from roicli.reading.datasets.load import load_dataset
from roicli.training import gradients
from roicli.training.adapt import adapt
from roicli.training.recipe import Recipe
from roicli.training.taught_losses import taught_losses
from roicli.training.teacher import Lesson, Teacher
from roicli.training.trainer import Trainer
from roicli.training.views import WIDE, Window, make_view

CPU = torch.device("cpu")


def first_example():
    shapes_dataset("data", train=1)
    return load_dataset(Path("data"), "train", ()).examples[0]


def test_a_flipped_window_by_hand():
    window, box = Window((100, 10), (-0.5, 2)), torch.tensor([[20.0, 5, 60, 15]])
    assert window.to_photo(box).tolist() == [[70, 20, 90, 40]]
    assert window.to_view(window.to_photo(box)).tolist() == box.tolist()


@pytest.mark.parametrize("seed", range(4))
def test_a_lesson_is_the_teachers_answer_for_the_same_part_of_the_photo(seed):
    example, weights = first_example(), tiny_weights()
    view = make_view(example, weights.spec, WIDE, seed)
    boxes = np.array([[30.0, 20, 90, 70], [50, 40, 70, 60]])
    regions = view.window.to_view(torch.from_numpy(boxes)).float()
    lesson = Teacher(weights, ["Dog"], "fp32", CPU, None).lesson(view, regions, (3, 4))

    scene = roicli.Detector(weights, precision="fp32", device="cpu").encode(example.path)
    answer = scene.detect(boxes, "xyxy").regions
    dog = answer.scores[:, 2]  # the cats count as background
    np.testing.assert_allclose(lesson.logits.softmax(1), np.c_[1 - dog, dog], atol=1e-4)
    moved = view.window.to_view(torch.from_numpy(answer.boxes[:, 2])).numpy()
    np.testing.assert_allclose(lesson.boxes, moved.clip(0, view.hw[::-1] * 2), atol=0.05)
    np.testing.assert_allclose(lesson.vectors, scene.features(boxes, "xyxy").features, atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_the_teachers_map_lies_where_the_view_does(seed):
    weights = colour_passing()
    large = replace(weights.spec.preprocessing, short_side=768, long_side_cap=None)
    weights = replace(weights, spec=replace(weights.spec, preprocessing=large))
    view = make_view(first_example(), tiny_weights().spec, WIDE, seed)
    lesson = Teacher(weights, ["dog"], "fp32", CPU, None).lesson(view, view.boxes, view.hw)
    red, _, blue = view.pixels.int().unbind(2)
    ours, theirs = red - blue > 70, lesson.maps[0, 0] > 1.2
    assert (ours & theirs).sum() > 0.8 * (ours | theirs).sum()


def test_the_taught_losses_by_hand():
    regions, deltas = torch.tensor([[0.0, 0, 10, 10]] * 2), torch.zeros(2, 2, 4)
    theirs = torch.tensor([[0, math.log(9)]] * 2)  # 1:9, and 1:3 at the temperature of 2
    lesson = Lesson(theirs, regions + torch.tensor([2.0, 0, 2, 0]), None, None)
    found = taught_losses(
        Scores(torch.zeros(2, 2), deltas),
        lesson,
        regions,
        torch.tensor([1, 0]),
        torch.full((4,), 0.1),
    )
    scores = 0.5 * 4 * (0.25 * math.log(0.25 / 0.5) + 0.75 * math.log(0.75 / 0.5))
    box = 0.5 * 0.9 * (2 - 1 / 18)  # only the region without a label follows the teacher's box
    assert found.tolist() == pytest.approx([scores, scores + box])


def test_lanes_give_the_gradients_that_one_thread_does(monkeypatch):
    shapes_dataset("data", train=4)
    dataset = load_dataset(Path("data"), "train", ())
    start, found = adapt(tiny_weights(), dataset, 0), []
    teacher = Teacher(start, dataset.classes, "fp32", CPU, None)
    for cores in (1, 4):
        monkeypatch.setattr(gradients, "allowed_cores", lambda cores=cores: cores)
        recipe = Recipe(1, batch_size=4, tune_from="conv5_1", precision="fp32", hard_examples=True)
        trainer = Trainer(start, dataset, recipe, CPU, teacher=teacher)
        losses = trainer.backpropagate(0, trainer.views(0))
        found.append([losses, *(parameter.grad for parameter in trainer.model.parameters())])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-3)


def test_a_view_without_objects_or_proposals_still_teaches_its_map():
    shapes_dataset("data", train=1)
    dataset = load_dataset(Path("data"), "train", ())
    start, recipe = adapt(tiny_weights(), dataset, 0), Recipe(1, tune_from="conv5_1")
    teacher = Teacher(start, dataset.classes, "auto", CPU, None)
    trainer, none = Trainer(start, dataset, recipe, CPU, teacher=teacher), torch.zeros(0, 4)
    view = replace(trainer.views(0)[0], boxes=none, labels=none[:, 0].long(), proposals=none)
    losses = dict(zip(trainer.loss_names, trainer.backpropagate(0, [view]), strict=True))
    assert losses["teacher"] == 0 and losses["features"] > 0


@pytest.mark.slow
def test_a_student_learns_shapes_from_photos_without_labels(cli, device):
    truths = shapes_dataset("data")
    save_weights(colour_passing(hidden=64), Path("start"))
    usual = f"--weights start --size 288 --rate 3 --tune-from none --batch-size 2 --device {device}"
    usual = (*usual.split(), "--epochs", 20)
    assert cli("train", "data", "-o", "teacher", *usual).code == 0
    Path("photos").mkdir()
    for index in range(12):
        shutil.copy(f"data/JPEGImages/{index:03d}.png", "photos")
    ran = cli("train", "photos", "-o", "w", "--teacher", "teacher", *usual, "--rate", 12)
    assert ran.code == 0 and "in 12 unlabelled photos" in ran.err

    student = roicli.Detector("w")
    for name, objects in list(truths.items())[12:]:
        boxes = [*(box for _, *box in objects), [30, 84, 90, 96]]  # the last is empty
        scores = student(f"data/JPEGImages/{name}.png", boxes, "xyxy").regions.scores
        for row, (colour, *_) in enumerate(objects):
            own = scores[:, student.classes.index(colour)]
            assert own[row] > 2 * np.delete(own, row).max()
    assert set(load_weights("w").layers) == set(load_weights("teacher").layers)


@pytest.mark.slow
def test_dinov2_teaches_and_no_photo_is_taken_twice_or_from_validation(cli, tiny, dinov2, device):
    shapes_dataset("data", train=3, val=2)
    photo("data/JPEGImages/new.png")
    usual = ("--backbone", dinov2["backbone"], "--epochs", 1, "--device", device)
    assert cli("train", "data", "-o", "teacher", "--weights", dinov2["weights"], *usual).code == 0
    more = ("--teacher", "teacher", "--unlabelled", "data/JPEGImages", "--val-split", "val")
    ran = cli("train", "data", "-o", "w", "--weights", tiny, *more, *usual)
    assert ran.code == 0 and "in 1 unlabelled photo\n" in ran.err and "4 images" in ran.err
    assert load_weights("w").spec.history[-1]["teacher"] == "teacher"


def test_mistakes_are_named(cli, tiny, dinov2):
    shapes_dataset("data", train=1, val=0)
    dataset = load_dataset(Path("data"), "train", ())
    save_weights(adapt(tiny_weights(), dataset, 0), Path("teacher"))

    def refusal(*more, data="data", output="w"):
        ran = cli("train", data, "-o", output, "--weights", tiny, *more)
        assert ran.code == 2 and not Path("w").exists()
        return ran.err

    assert "does not know the class 'blue'" in refusal("--teacher", tiny)
    assert "need a --teacher" in refusal("--unlabelled", "data")
    assert "expected a directory with photos" in refusal(
        "--teacher", "teacher", "--unlabelled", "no"
    )
    assert "teacher" in refusal("--teacher", "teacher", output="teacher")
    assert "no dataset here" in refusal(data="data/JPEGImages")
    student = ("--weights", dinov2["weights"], "--backbone", dinov2["backbone"])
    assert "--teacher is not for weights on DINOv2" in refusal("--teacher", "teacher", *student)
