from types import SimpleNamespace

import numpy as np
import pytest
import slow
import torch

from roicli.inference.selection import Selection, select
from roicli.model.coder import BoxCoder
from roicli.model.head import Scores
from roicli.model.rpn import RegionProposalNetwork
from roicli.model.spec import RPN_LAYERS, RpnSettings
from roicli.ops import boxes as ops


def random_boxes(seed, count=40):
    corners = torch.rand(
        count, 2, 2, generator=torch.Generator().manual_seed(seed), dtype=torch.float64
    )
    return (corners * torch.tensor([200, 100])).sort(1).values.flatten(1) + torch.tensor(
        [0, 0, 1, 1]
    )


@pytest.mark.parametrize("seed", range(5))
def test_box_maths_matches_loops(seed):
    a, b = random_boxes(seed), random_boxes(seed + 100)
    np.testing.assert_allclose(
        ops.iou(a, b), [[slow.iou(x, y) for y in b.tolist()] for x in a.tolist()], atol=1e-12
    )
    deltas = ops.deltas_between(a, b)
    np.testing.assert_allclose(
        [slow.decode(*pair) for pair in zip(a.tolist(), deltas.tolist(), strict=True)], b, atol=1e-9
    )
    modest = deltas.clamp(-3, 3)
    np.testing.assert_allclose(
        ops.decode(a, modest),
        [slow.decode(*pair) for pair in zip(a.tolist(), modest.tolist(), strict=True)],
        atol=1e-9,
    )


@pytest.mark.parametrize("count", [3, 30, 500])
def test_proposals_match_a_loop(count):
    generator = torch.Generator().manual_seed(count)
    anchors = ((-30, -30, 46, 46), (-50, -10, 66, 26))
    logits, deltas = (
        torch.randn(7 * 9 * 2, generator=generator),
        torch.randn(7 * 9 * 2, 4, generator=generator) / 5,
    )
    placed = [
        np.add(anchor, (16 * x, 16 * y) * 2)
        for y in range(7)
        for x in range(9)
        for anchor in anchors
    ]
    moved = [
        slow.clip(slow.decode(*pair), 150, 115)
        for pair in zip(placed, deltas.tolist(), strict=True)
    ]
    kept = slow.nms(moved, logits.tolist(), 0.2, limit=count)
    settings = RpnSettings(anchors, nms=0.2, min_size=0)
    rpn = RegionProposalNetwork(dict.fromkeys(RPN_LAYERS), settings, 16)
    coder = BoxCoder((115, 150), (115, 150), (1, 1))
    found, scores = rpn.select(rpn.anchors(7, 9), logits, deltas, coder, count)
    np.testing.assert_allclose(found, np.array(moved)[kept], atol=1e-3)
    np.testing.assert_allclose(scores, logits[kept].sigmoid())


def test_small_proposals_neither_come_out_nor_suppress():
    anchors = torch.tensor([[0.0, 0, 9, 9], [0, 0, 10, 10], [30, 30, 32, 60], [50, 50, 70, 70]])
    rpn = RegionProposalNetwork(dict.fromkeys(RPN_LAYERS), RpnSettings((), min_size=10), 16)
    logits, coder = torch.tensor([4.0, 3, 2, 1]), BoxCoder((99, 99), (99, 99), (1, 1))
    found, _ = rpn.select(anchors, logits, torch.zeros(4, 4), coder, 9)
    assert found[ops.has_area(found)].tolist() == [[0, 0, 10, 10], [50, 50, 70, 70]]


def image_that_scores(score=None):
    return SimpleNamespace(coder=BoxCoder((999, 999), (999, 999), (1, 1)), score=score)


@pytest.mark.parametrize(("seed", "count"), [(0, 40), (1, 40), (2, 40), (3, 400)])
def test_plain_selection_is_per_class_nms(seed, count):
    generator = torch.Generator().manual_seed(seed)
    proposals = random_boxes(seed, count) + 200
    logits = torch.randn(count, 3, generator=generator)
    scores = logits.softmax(1)
    deltas = torch.randn(count, 3, 4, generator=generator) / 5
    boxes = ops.decode(proposals[:, None], deltas.double())
    rules = Selection(0.3, 0.4, None, (1, 2), refine=False)
    found, _ = select(image_that_scores(), proposals, Scores(logits, deltas), rules, room=0)
    expected = [
        (scores[row, k].item(), row, k)
        for k in (1, 2)
        for row in slow.nms(boxes[:, k].tolist(), scores[:, k].tolist(), 0.4)
        if scores[row, k] >= 0.3
    ]
    assert list(
        zip(*(column.tolist() for column in (found.scores, found.rows, found.classes)), strict=True)
    ) == sorted(expected, reverse=True)


def test_refining_averages_two_looks_and_lets_neighbours_vote():
    boxes = torch.tensor([[0, 0, 10, 10], [2, 0, 12, 10], [50, 50, 60, 60]]).double()
    scores = torch.tensor([[0.2, 0.8], [0.7, 0.3], [0.9, 0.1]])

    def score_again(_):
        by_a_pixel = torch.tensor([0.1, 0.1, 0, 0]).expand(3, 2, 4)
        return Scores(torch.tensor([[0, 1], [0.7, 0.3], [0.9, 0.1]]).log(), by_a_pixel)

    rules = Selection(0.5, 0.3, None, (1,), refine=True)
    found, _ = select(
        image_that_scores(score_again), boxes, Scores(scores.log(), torch.zeros(3, 2, 4)), rules, 0
    )
    np.testing.assert_allclose(found.scores, [0.9])
    np.testing.assert_allclose(
        found.boxes, [[1.5, 1, 11.5, 11]], atol=1e-6
    )  # (0.9 * 1 + 0.3 * 3) / 1.2


def test_share_inside():
    boxes = torch.tensor([[0.0, 0, 10, 10], [5, 0, 45, 5]])
    torch.testing.assert_close(
        ops.share_inside(boxes, boxes), torch.tensor([[1, 0.25], [0.125, 1]])
    )
