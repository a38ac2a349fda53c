import json
from pathlib import Path

import numpy as np
import pytest
import slow
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tiny import photo, voc_xml, write

from roicli.evaluating.metrics import Predictions, class_curves
from roicli.reading.examples import Example


def test_a_hand_worked_case(cli):
    (
        photo("d/a.jpg"),
        write(
            "d/a.xml",
            voc_xml(
                [
                    ("dog", 1, 1, 20, 20),
                    ("dog", 41, 1, 60, 20),
                    ("dog", 1, 41, 20, 60, True),
                    ("dog", 81, 1, 99, 20),
                ]
            ),
        ),
    )
    rows = [
        "0.9,0,0,20,20",  # a hit
        "0.8,0,40,20,60",  # on the difficult one: not counted
        "0.7,1,0,20,20",  # the first one again: a miss
        "0.6,40,0,50,20",  # IoU exactly 0.5: a miss
        "0.4,40,0,60,20",  # a hit, at precision 2/4
    ]
    write(
        "found.csv",
        "image,label,score,x1,y1,x2,y2\n" + "".join(f"a.jpg,dog,{row}\n" for row in rows),
    )
    report = cli("eval", "d", "--detections", "found.csv", "--format", "json").record
    assert report["per_class"] == {"dog": pytest.approx((1 + 0.5) / 3)}
    assert report["map50_voc07"] == pytest.approx((4 * 1 + 3 * 0.5) / 11)
    assert (report["precision"], report["recall"]) == pytest.approx((1 / 3, 1 / 3))
    assert "50.0" in cli("eval", "d", "--detections", "found.csv", "--plot", "pr.png").out
    assert Path("pr.png").read_bytes().startswith(b"\x89PNG")

    write("found.csv", Path("found.csv").read_text().replace("dog", "Dog"))
    assert "'Dog' where the labels say 'dog'" in cli("eval", "d", "--detections", "found.csv").err


@pytest.mark.parametrize("seed", range(8))
def test_matching_follows_a_loop(seed):
    rng = np.random.default_rng(seed)
    truths = rng.uniform(0, 30, (6, 4)) + np.array([0, 0, 50, 50])
    example = Example(
        Path(), 99, 99, truths, rng.integers(1, 3, 6), rng.random(6) < 0.3, np.zeros(6, bool)
    )
    found = Predictions(
        rng.uniform(0, 30, (30, 4)) + np.array([0, 0, 50, 50]),
        rng.integers(1, 3, 30),
        rng.random(30),
    )
    for label, curve in enumerate(class_curves([example], [found], 2), start=1):
        claimed, expected = set(), []
        for row in (row for row in np.argsort(-found.scores) if found.labels[row] == label):
            overlap, truth = max(
                (
                    (slow.iou(found.boxes[row], truths[t]), t)
                    for t in range(6)
                    if example.labels[t] == label
                ),
                default=(0, 0),
            )
            if overlap <= 0.5 or not example.difficult[truth]:
                expected.append(overlap > 0.5 and truth not in claimed)
            claimed |= {truth} if overlap > 0.5 else set()
        assert curve.hits.tolist() == expected


def test_eval_its_files_and_pycocotools_agree(cli, detect, tiny):
    """The labels are some of the network's own boxes, moved a little."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for number in range(1, 5):
        images.append({"id": number, "file_name": photo(f"d/{number}.jpg", seed=number).name})
        for found in detect(f"d/{number}.jpg").record["detections"][::2]:
            x, y, x2, y2 = found["box"]
            box = [x, y, *((x2 - x, y2 - y) * rng.uniform(0.7, 1, 2))]
            category = ["cat", "dog"].index(found["label"]) + 1
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": category,
                    "bbox": box,
                    "area": box[2] * box[3],
                    "iscrowd": 0,
                }
            )
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    write(
        "d/truth.json",
        json.dumps(
            {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        ),
    )

    report = cli("eval", "d", "--weights", tiny, "--format", "json").record
    assert 0.1 < report["map"] < report["map50"] < 1
    for name in ("jsonl", "csv", "yolo", "coco"):
        detect("d", "--threshold", 0.01, "--format", name, "-o", f"found.{name}")
        stored = cli("eval", "d", "--detections", f"found.{name}", "--format", "json").record
        assert (stored["map"], stored["map50_voc07"]) == pytest.approx(
            (report["map"], report["map50_voc07"])
        )
    truth = COCO("d/truth.json")
    scorer = COCOeval(truth, truth.loadRes("found.coco"), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert report["map"] == pytest.approx(scorer.stats[0])


def test_proposal_recall_and_foreign_classes(cli, tiny):
    photo("d/a.jpg"), write("d/a.xml", voc_xml([("dog", 1, 1, 20, 20), ("cat", 41, 1, 60, 20)]))
    ran = cli("eval", "d", "--weights", tiny, "-p", write("p.csv", "0,0,20,12"), "--format", "json")
    assert ran.record["proposal_recall"] == {"0.5": 0.5, "0.7": 0}
    write("d/a.xml", voc_xml([("cell", 1, 1, 20, 20)]))
    assert "know no cell" in cli("eval", "d", "--weights", tiny).err
