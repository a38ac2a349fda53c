import numpy as np
import pytest
import slow
import torch

from roicli.model.proposals import select_proposals
from roicli.model.spec import BoxCoding, Rpn
from roicli.ops import boxes as ops
from roicli.results.selection import Selection, select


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
    deltas = ops.encode(a, b)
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
    found, scores = select_proposals(
        logits, deltas, (7, 9), (115, 150), Rpn(anchors, nms=0.2, min_size=0), BoxCoding(), count
    )
    np.testing.assert_allclose(found, np.array(moved)[kept], atol=1e-3)
    np.testing.assert_allclose(scores, logits[kept].sigmoid())


@pytest.mark.parametrize("seed", range(5))
def test_plain_selection_is_per_class_nms(seed):
    boxes = torch.stack([random_boxes(seed + 10 * k) for k in range(3)], 1)
    scores = torch.rand(40, 3, generator=torch.Generator().manual_seed(seed))
    found = select(scores, boxes, None, Selection(0.3, 0.4, None, (1, 2), refine=False))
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
    boxes = (
        torch.tensor([[0, 0, 10, 10], [2, 0, 12, 10], [50, 50, 60, 60]])
        .double()[:, None]
        .repeat(1, 2, 1)
    )
    scores = torch.tensor([[0.2, 0.8], [0.7, 0.3], [0.9, 0.1]])

    def rescore(boxes, classes):
        return torch.tensor([1.0, 0.3, 0.1]), boxes + 1

    found = select(scores, boxes, rescore, Selection(0.5, 0.3, None, (1,), refine=True))
    np.testing.assert_allclose(found.scores, [0.9])
    np.testing.assert_allclose(
        found.boxes, [[1.5, 1, 11.5, 11]], atol=1e-6
    )  # (0.9 * 1 + 0.3 * 3) / 1.2
