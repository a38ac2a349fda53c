import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import slow
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tiny import photo, voc_xml, write

import roicli
from roicli.evaluating.evaluate import mean_ap50
from roicli.evaluating.metrics import Predictions, class_curves
from roicli.reading.datasets.load import load_dataset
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


def coco_file(objects, names, first_id=1):
    """`objects` are (image, category, box), with `iscrowd` as a fourth. No image exists."""
    images = range(1, max(image for image, *_ in objects) + 1)
    content = {
        "info": {},
        "images": [
            {"id": n, "file_name": f"p{n}.jpg", "width": 999, "height": 999} for n in images
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names, first_id)],
        "annotations": [
            {"id": n, "image_id": image, "category_id": category, "bbox": box}
            | {"area": box[2] * box[3], "iscrowd": int(any(crowd))}
            for n, (image, category, box, *crowd) in enumerate(objects, 1)
        ],
    }
    return write("truth.json", json.dumps(content))


def results_file(rows):
    """`rows` are (image, category, box), best first."""
    entries = [
        {"image_id": image, "category_id": category, "bbox": box, "score": 1 - rank / 1e6}
        for rank, (image, category, box, *_) in enumerate(rows)
    ]
    return write("found.json", json.dumps(entries))


def grid(count):
    return [[n % 30 * 30, n // 30 * 30, 20, 20] for n in range(count)]


def test_only_misses_inside_a_crowd_of_their_class_are_excused():
    crowd, single = (1, 1, [100, 100, 200, 200], True), (1, 1, [110, 110, 180, 180])
    truth = coco_file([crowd, single, (1, 2, [0, 0, 20, 20])], "ab")
    rows = [
        (1, 1, [120, 120, 20, 20]),  # inside: not counted
        (1, 1, [80, 120, 30, 20]),  # a third inside: a miss
        (1, 1, [100, 100, 200, 200]),  # the crowd's own box, but also on the single object: a hit
        (1, 2, [120, 120, 20, 20]),  # in another class's crowd: a miss
        (1, 2, [0, 0, 20, 20]),
    ]
    report = roicli.evaluate(truth, detections=results_file(rows))
    assert (report["per_class"], report["precision"]) == ({"a": 0.5, "b": 0.5}, 0.5)


@pytest.mark.parametrize("seed", range(4))
def test_coco_ap_is_that_of_pycocotools(seed):
    rng = np.random.default_rng(seed)

    def rows(count, classes):
        boxes = (rng.uniform(0, 25, (count, 4)) + np.array([0, 0, 40, 40])).tolist()
        places = zip(rng.integers(1, 4, count), rng.choice(classes, count), boxes, strict=True)
        return [(int(image), int(label), box, rng.random() < 0.1) for image, label, box in places]

    # c is never found and d never there; some images have over COCO's 100 detections of a class.
    truth = COCO(coco_file(rows(40, [1, 2, 3]), "abcd"))
    found = results_file(rows(900, [1, 2, 4]))
    scorer = COCOeval(truth, truth.loadRes(str(found)), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert roicli.evaluate("truth.json", detections=found)["map"] == pytest.approx(scorer.stats[0])


def test_over_100_objects_do_not_cap_ap(cli):
    objects = [(1, 1, box) for box in grid(150)]
    arguments = (coco_file(objects, "a"), "--detections", results_file(objects), "--format", "json")
    ran = cli("eval", *arguments)
    assert ran.record["map"] == pytest.approx(1) and "150 objects" in ran.err


def test_more_objects_than_proposals_are_mentioned(cli, tiny):
    photo("d/a.jpg"), write("d/a.xml", voc_xml([("dog", x, 1, x + 9, 20) for x in range(1, 22)]))
    assert "raise --max-proposals" in cli("eval", "d", "--weights", tiny).err


@pytest.mark.parametrize(
    ("first_id", "classes", "images", "message"),
    [(1, -1, 0, "one too low"), (0, 1, 0, "one too high"), (1, 0, -1, "image ids look shifted")],
)
def test_shifted_ids_stop_the_run(first_id, classes, images, message):
    objects = [(n // 2 + 1, n % 3 + first_id, box) for n, box in enumerate(grid(12))]
    truth = coco_file(objects, "abcd", first_id)
    found = results_file([(image + images, label + classes, box) for image, label, box in objects])
    with pytest.raises(roicli.UsageError, match=message):
        roicli.evaluate(truth, detections=found)
    if classes:
        class_map = dict(enumerate("abc", first_id + classes))
        assert roicli.evaluate(truth, detections=found, class_map=class_map)["map50"] == 1


def test_positions_in_place_of_ids_stop_the_run():
    objects = [(1, label, box) for label, box in zip((1, 1, 1, 5, 6), grid(5), strict=True)]
    truth = json.loads(coco_file(objects, "abcdef").read_text())
    del truth["categories"][1:4]
    write("truth.json", json.dumps(truth))
    found = results_file([(1, {1: 1, 5: 2, 6: 3}[label], box) for _, label, box in objects])
    with pytest.raises(roicli.UsageError, match="from 1"):
        roicli.evaluate("truth.json", detections=found)


def test_a_detector_that_confuses_two_classes_is_only_scored():
    objects = [(1, 1 + (n > 8), box) for n, box in enumerate(grid(10))]
    found = results_file([(1, 2, box) for _, _, box in objects])
    report = roicli.evaluate(coco_file(objects, "ab"), detections=found)
    assert report["per_class"] == {"a": 0, "b": pytest.approx(0.1)}


VOC_SPELLING = ["aeroplane", "diningtable", "motorbike", "pottedplant", "sofa", "tvmonitor"]
COCO_SPELLING = ["airplane", "dining table", "motorcycle", "potted plant", "couch", "tv"]


@pytest.mark.parametrize(
    ("labelled", "predicted", "class_map", "expected"),
    [
        (COCO_SPELLING, VOC_SPELLING, {}, dict.fromkeys(COCO_SPELLING, 1)),
        (VOC_SPELLING, COCO_SPELLING, {}, dict.fromkeys(VOC_SPELLING, 1)),
        (["sofa", "couch"], ["sofa", "sofa"], {}, {"sofa": 1, "couch": 0}),
        (["couch"], ["sofa"], {"bench": "couch"}, {"couch": 1}),
        (["couch"], ["bench"], {"bench": "sofa"}, {"couch": 1}),
        (["couch", "settee"], ["sofa", "sofa"], {"settee": "couch"}, {"couch": 1}),
        (["walker"], ["person"], {"person": "walker"}, {"walker": 1}),
        (["walker"], ["person"], {"walker": "person"}, {"person": 1}),
        (["van", "car"], ["car", "bus"], {"van": "car", "bus": "car", "cab": "car"}, {"car": 1}),
    ],
)
def test_classes_with_other_names(labelled, predicted, class_map, expected):
    boxes = grid(len(labelled))
    truth = coco_file([(1, n, box) for n, box in enumerate(boxes, 1)], labelled)
    rows = (
        f"p1.jpg,{name},{1 - x / 999},{x},{y},{x + 20},{y + 20}\n"
        for name, (x, y, *_) in zip(predicted, boxes, strict=True)
    )
    found = write("found.csv", "image,label,score,x1,y1,x2,y2\n" + "".join(rows))
    assert roicli.evaluate(truth, detections=found, class_map=class_map)["per_class"] == expected


@pytest.fixture
def own_boxes(detect):
    """A dataset whose first object is the tiny network's best box, called "pet"."""
    best = detect(photo("d/a.jpg")).record["detections"][0]
    x1, y1, x2, y2 = map(round, best["box"])
    write("d/a.xml", voc_xml([("pet", x1 + 1, y1 + 1, x2, y2), ("owl", 1, 1, 20, 20)]))
    return best["label"]


def test_classes_that_the_weights_lack_are_marked_and_have_their_own_mean(cli, tiny, own_boxes):
    command = ("eval", "d", "--weights", tiny, "--class-map", f"{own_boxes}=pet")
    report = cli(*command, "--format", "json").record
    assert (report["unknown_classes"], report["map50"], report["map50_known"]) == (["owl"], 0.5, 1)
    assert report == roicli.evaluate("d", weights=str(tiny), class_map={own_boxes: "pet"})
    shown = cli(*command).out
    assert "owl (not in the weights)" in shown and "mean of known classes" in shown


@pytest.mark.parametrize("pairs", ["cow=pet", "cat=pat", "owl=pet", "cat=pet,pet=cat", "cat"])
def test_a_wrong_class_map_is_refused(cli, tiny, own_boxes, pairs):
    ran = cli("eval", "d", "--weights", tiny, "--class-map", pairs)
    assert ran.code == 2 and "--class-map" in ran.err


def test_trainings_score_is_that_of_evaluate_which_prints_nothing(tiny, own_boxes, capfd):
    write("d/a.xml", Path("d/a.xml").read_text().replace("pet", own_boxes))
    results = [roicli.Detector(tiny, threshold=0.01).detect("d/a.jpg")]
    score = mean_ap50(load_dataset(Path("d"), None, ()), results)
    assert score == roicli.evaluate("d", weights=tiny)["map50"] == 0.5
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pr.png", "pr.svg", "pr.pdf"])
def test_a_plot_replaces_only_our_own(name):
    objects = [(1, 1, [0, 0, 20, 20])]
    arguments = {"data": coco_file(objects, "a"), "detections": results_file(objects), "plot": name}
    for _ in range(2):
        roicli.evaluate(**arguments)
    write(name, "mine")
    with pytest.raises(roicli.UsageError, match="will not be replaced"):
        roicli.evaluate(**arguments)


@pytest.mark.slow
def test_memory_follows_the_boxes_and_not_images_times_classes():
    objects = [(n + 1, n + 1, [0, 0, 20, 20]) for n in range(500)]
    truth, found = coco_file(objects, [f"c{n}" for n in range(500)]), results_file(objects)
    import faster_coco_eval  # noqa: F401

    tracemalloc.start()
    try:
        assert roicli.evaluate(truth, detections=found)["map"] == pytest.approx(1)
        assert tracemalloc.get_traced_memory()[1] < 10e6  # a table of all pairs takes over 30
    finally:
        tracemalloc.stop()
