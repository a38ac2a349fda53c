"""Finding wrong labels: the judging on made-up evidence, and whole runs on a tiny network."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import photo, shapes_dataset, write

import roicli
from roicli import Detector
from roicli.ops.boxes import iou
from roicli.reading.examples import Dataset, Example, Origin
from roicli.reviewing.adapted import AdaptedHead
from roicli.reviewing.evidence import Evidence, Regions, look_at
from roicli.reviewing.images import in_folds
from roicli.reviewing.judging import _missing, _Verdict, judge
from roicli.reviewing.ridge import FoldedRidge, Lessons
from roicli.reviewing.weighing import chances

PLACES = torch.tensor([[10.0, 10, 60, 60], [100, 20, 160, 70], [20, 120, 70, 180]])
EMPTY, NUDGE = torch.tensor([140.0, 140, 190, 190]), torch.tensor([14.0, 0, 14, 0])


class World:
    """Images with an object of each class at PLACES, and a network that sees them with noise."""

    def __init__(self, images=30):
        self.random = torch.Generator().manual_seed(0)
        self.looks = torch.randn(4, 16, generator=self.random)
        self.labels = [[(box, k) for k, box in enumerate(PLACES, 1)] for _ in range(images)]
        self.flags, self.slack = {}, torch.zeros(4)  # by which the network misses every box

    def seen(self, boxes):
        overlap, nearest = iou(boxes, PLACES).max(1)
        on_object, noise = overlap > 0.3, torch.randn(len(boxes), 18, generator=self.random) / 4
        moved = torch.where(on_object[:, None], PLACES[nearest] + self.slack, boxes)
        vectors = self.looks[(nearest + 1) * on_object] + noise[:, 2:]
        fit, background = 4 * overlap - 2 + noise[:, 0], 2 - 4 * on_object + noise[:, 1]
        return Regions(boxes, moved, fit, background, overlap, *vectors.half().split([12, 4], 1))

    def dataset(self):
        examples, evidence = [], []
        for number, own in enumerate(self.labels):
            boxes, rows = torch.stack([box for box, _ in own]), list(range(len(own)))
            flags = np.array([self.flags.get((number, row), "") for row in rows])
            labels = np.array([k for _, k in own])
            examples.append(
                Example(
                    Path(str(number)), 200, 200, boxes.double().numpy(), labels,
                    flags != "", flags == "crowd", origin=Origin(None, "xyxy", rows, rows, None),
                )
            )  # fmt: skip
            copies = boxes + NUDGE, EMPTY.expand_as(boxes)
            evidence.append(
                Evidence(self.seen(torch.cat([boxes, *copies, PLACES, EMPTY[None]])), len(own))
            )
        return Dataset(("a", "b", "c", "rare"), examples), evidence

    @torch.inference_mode()  # as a caller may have it
    def review(self):
        return judge(*self.dataset(), threshold=0.3)


def spoilt_world():
    world = World()
    world.labels[0][0] = PLACES[0], 2
    world.labels[1][1] = PLACES[1] + NUDGE, 2
    world.labels[2].append((EMPTY, 3))
    world.labels[3].append((PLACES[2], 3))
    del world.labels[4][1]
    return world


@pytest.mark.slow
@pytest.mark.parametrize("slack", [0, 6])
def test_each_kind_of_mistake_is_found_and_nothing_else(slack):
    """With slack, the network draws every box tighter than this dataset does."""
    world = spoilt_world()
    world.slack = slack * torch.tensor([1.0, 1, -1, -1])
    review, true_box = world.review(), pytest.approx((100, 20, 160, 70), abs=2)
    found = {f.image: (f.kind, f.id, f.suggested_label, f.suggested_box) for f in review.findings}
    assert len(review.findings) == 5 and found == {
        "0": ("wrong-label", 0, "a", None),
        "1": ("loose", 1, None, true_box),
        "2": ("not-an-object", 3, None, None),
        "3": ("duplicate", found["3"][1], None, None),
        "4": ("missing", None, "b", true_box),
    }
    assert found["3"][1] in (2, 3)
    confidences = [finding.confidence for finding in review.findings]
    assert confidences == sorted(confidences, reverse=True)
    assert [box for _, box in review.trusted["b"]] == [(100, 20, 160, 70)] * 4


def test_difficult_boxes_crowds_and_rare_classes_are_left_alone():
    world = spoilt_world()
    world.labels[4].append((torch.tensor([80.0, 0, 200, 110]), 2))
    world.labels[5][0] = PLACES[0], 4
    world.flags = {(0, 0): "hard", (1, 1): "hard", (2, 3): "hard", (3, 3): "hard", (4, 2): "crowd"}
    review = world.review()
    assert (review.findings, review.too_few) == ([], ["rare"])


def test_of_three_boxes_on_one_object_one_stays_even_with_too_few_to_judge():
    world = World(images=1)
    world.labels[0] += [(PLACES[0], 1)] * 2
    review = world.review()
    assert [own.kind for own in review.findings] == ["duplicate"] * 2
    assert len({own.id for own in review.findings}) == 2 and review.too_few == ["a", "b", "c"]


def test_a_part_of_a_missing_object_is_not_missing_too():
    (image,) = in_folds(*World(images=1).dataset())
    boxes = torch.tensor([[0.0, 0, 90, 90], [0, 0, 40, 40], [50, 50, 90, 90], [80, 0, 120, 40]])
    likely, labels = torch.tensor([[0.9], [0.8], [0.7], [0.6]]), torch.tensor([1, 1, 2, 1])
    found = _missing(image, _Verdict(torch.arange(4), likely, labels, boxes), {}, threshold=0.1)
    assert [own.confidence for own in found] == [0.9, 0.7, 0.6]


def test_the_ridge_is_plain_kernel_ridge_regression_on_the_other_folds():
    images, random = in_folds(*World(images=12).dataset()), torch.Generator().manual_seed(0)
    tables = {own.example.path: torch.randn(5, 8, generator=random) / 2 for own in images}

    def lessons(image):
        return Lessons(*tables[image.example.path].split([6, 2], 1), torch.ones(5))

    others = torch.cat([tables[own.example.path] for own in images if own.fold != 3])
    (points, targets), asked = others.split([6, 2], 1), torch.randn(9, 6, generator=random) / 2

    def kernel(own):
        return (-(torch.cdist(own, points) ** 2) / 2).exp()

    expected = kernel(asked) @ torch.linalg.solve(kernel(points) + torch.eye(len(points)), targets)
    found = FoldedRidge(images, lessons, landmarks=100, penalty=1).predict(asked, fold=3)
    torch.testing.assert_close(found, expected, atol=0.005, rtol=0)


def test_the_adapted_head_never_learns_from_the_image_that_it_scores():
    images = in_folds(*World(images=12).dataset())
    before = [AdaptedHead(images, 5).score(own).scores for own in images[:2]]
    images[0] = replace(images[0], example=replace(images[0].example, labels=np.array([2, 3, 1])))
    own, other = (AdaptedHead(images, 5).score(own).scores for own in images[:2])
    assert (own - before[0]).abs().max() < 0.002 and (other - before[1]).abs().max() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.02, 0.05])
def test_chances_follow_bayes_rule(rate):
    """There is one cue, which is around 0 for a sound row and around 3 for a mistake."""
    real, made = torch.randn(2, 6, 1000, 1, generator=torch.Generator().manual_seed(0))
    real[:, : round(1000 * rate)] += 3
    images = [(own, other + 3, own[:0]) for own, other in zip(real, made, strict=True)]
    found = torch.cat(chances(images))
    expected = (3 * real.flatten() - 4.5 + np.log(rate / (1 - rate))).sigmoid()
    assert (found[:, 0] - expected).abs().mean() < 0.01
    assert not found[:, 1].any()  # of a kind that was never made, nothing is known


def test_a_crowded_image_is_covered_with_candidates_of_the_usual_size(dinov2):
    detector = Detector(dinov2["weights"], backbone=dinov2["backbone"], precision="fp32")
    scene = detector.encode(np.zeros((90, 120, 3), np.uint8))
    starts = torch.rand(60, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([96, 72])
    objects = torch.cat([starts, starts + torch.tensor([24, 18])], 1)
    regions = look_at(scene, objects[:8])
    assert (iou(objects[8:], regions.boxes[3 * 8 :]).amax(1) > 0.3).all()
    assert len(look_at(scene, objects[:1]).boxes) <= 3 + detector.max_proposals


@pytest.fixture
def review(cli, dinov2):
    shapes_dataset("set", train=16, val=4)
    model = "--weights", dinov2["weights"], "--backbone", dinov2["backbone"], "--precision", "fp32"
    return lambda *arguments: cli("review", "set", *model, *arguments)


@pytest.fixture
def encoded(monkeypatch):
    """Counts the backbone's passes over each image."""
    counts, encode = Counter(), Detector.encode

    def counting(self, image):
        counts[Path(image).name] += 1
        return encode(self, image)

    monkeypatch.setattr(Detector, "encode", counting)
    return counts


def edit(name, old, new):
    path = Path(f"set/Annotations/{name}.xml")
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.slow
def test_a_swapped_label_is_found_and_mended(review, dinov2):
    true = Path("set/Annotations/018.xml").read_bytes()
    edit("018", "red", "blue")
    findings = review().records
    assert findings == roicli.review("set", precision="fp32", **dinov2)
    first = next(own for own in findings if own["kind"] == "wrong-label")
    assert (first["image"], first["suggested_label"]) == ("set/JPEGImages/018.png", "red")
    roicli.review("set", apply=[first], output="out")
    assert Path("out/Annotations/018.xml").read_bytes() == true


@pytest.mark.slow
def test_only_an_image_whose_pixels_or_boxes_changed_is_looked_at_again(review, encoded, cli):
    first = review("--split", "val", "--threshold", 0)
    assert review("--split", "val", "--threshold", 0).out == first.out
    edit("016", "red", "blue")
    edit("017", "<xmin>", "<xmin>0.")
    write("set/JPEGImages/018.png", Path("set/JPEGImages/000.png").read_bytes())
    review("--split", "val")
    assert encoded == {"016.png": 1, "017.png": 2, "018.png": 2, "019.png": 1}
    review("--split", "val", "--size", 112)
    assert encoded["019.png"] == 2
    assert "10 reviewed images" in cli("cache").out
    cli("cache", "--clear")
    review("--split", "val", "--no-cache")
    assert not list(Path(".maps").iterdir())


@pytest.mark.slow
def test_a_broken_image_costs_only_its_own_findings(review):
    image = photo("set/JPEGImages/003.png", 128, 96, format="JPEG")
    image.write_bytes(image.read_bytes()[:1000])  # its header, with its size, is whole
    write("set/Annotations/004.xml", "<annotation/>")  # its objects are missing
    ran = review("--threshold", 0, "-o", "found.json")
    assert ran.code == 1 and "003.png" in ran.err and "1 failed" in ran.err
    images = {own["image"] for own in json.loads(Path("found.json").read_text())}
    assert images and str(image) not in images


@pytest.mark.slow
def test_only_our_own_report_is_replaced(review, encoded):
    write("report.html", "mine")
    assert "will not be replaced" in review("-o", "report.html").err
    assert "is read by this run" in review("-o", "set/Annotations/000.xml").err
    assert not encoded
    assert [review("--split", "val", "-o", "new.html").code for _ in range(2)] == [0, 0]
    assert Path("new.html").read_text().startswith("<!doctype html>")


def test_weights_without_a_fit_are_refused(cli, tiny):
    shapes_dataset("set", train=1, val=0)
    ran = cli("review", "set", "--weights", tiny)
    assert ran.code == 2 and "must be dinov2" in ran.err
