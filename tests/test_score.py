"""`roicli score` and `Detector.score`."""

import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import photo, write

import roicli
from roicli.results.class_names import class_numbers

BOXES = [
    [10, 20, 60, 80],
    [10, 20, 60, 80],
    [-5, 3.125, 130, 50],
    [200, 200, 210, 210],
    [70, 5, 110, 85],
]
LABELS = ["CAT", "dog", "=zebra", "cat", ""]


@pytest.fixture
def score(cli, tiny):
    photo("a.png")
    rows = [
        f"a.png,{17 + row},{label},{','.join(map(str, box))}"
        for row, (label, box) in enumerate(zip(LABELS, BOXES, strict=True))
    ]
    write("boxes.csv", "\n".join(["image,id,label,x1,y1,x2,y2", *rows]))
    return lambda *more: cli("score", "a.png", "-p", "boxes.csv", "--weights", tiny, *more)


def test_each_box_gets_one_row_with_the_scores_of_raw(score, detect):
    ran = score()
    rows = ran.record["detections"]
    regions = detect("a.png", "-p", "boxes.csv", "--raw").record["regions"]
    assert ran.code == 0
    assert [row["box"] for row in rows] == BOXES
    assert [row["index"] for row in rows] == [0, 1, 2, 3, 4]
    assert [row["source"]["id"] for row in rows] == [17, 18, 19, 20, 21]
    for index in (0, 1, 2, 4):
        expected = dict(zip(("cat", "dog"), regions[index]["scores"][1:], strict=True))
        assert rows[index]["top"] == expected
        assert (
            rows[index]["label"]
            == next(iter(rows[index]["top"]))
            == max(expected, key=expected.get)
        )
        assert rows[index]["score"] == max(expected.values())
    assert [row.get("source_label_score", "absent") for row in rows] == [
        regions[0]["scores"][1],
        regions[1]["scores"][2],
        None,
        None,
        "absent",
    ]
    assert (rows[3]["label"], rows[3]["score"], rows[3]["top"]) == (None, None, {})
    (advice,) = [line for line in ran.err.splitlines() if "--prompt" in line]
    assert "1 box (=zebra)" in advice


def test_the_formats_hold_the_same_rows(score):
    record = score("--top", 1).record
    assert json.loads(score("--top", 1, "--format", "json").out) == [record]
    rows = list(csv.DictReader(io.StringIO(score("--top", 1, "--format", "csv").out)))
    assert [row["source_label"] for row in rows] == ["CAT", "dog", "'=zebra", "cat", ""]
    assert [json.loads(row["top"]) for row in rows] == [d["top"] for d in record["detections"]]
    assert float(rows[1]["source_label_score"]) == record["detections"][1]["source_label_score"]
    lines = score("--format", "table").out.splitlines()[2:]
    is_cat = record["detections"][0]["label"] == "cat"
    assert [line[0] == "!" for line in lines] == [not is_cat, is_cat, False, False, False]


def test_python_gives_the_commands_record(score, tiny):
    scored = roicli.Detector(tiny).score("a.png", BOXES)
    expected = [
        {key: value for key, value in row.items() if not key.startswith("source")}
        for row in score().record["detections"]
    ]
    assert roicli.detection_record(scored)["detections"] == expected
    assert scored.detections.to_dict()["x1"] == [box[0] for box in BOXES]
    assert len(roicli.Detector(tiny).score("a.png", []).detections) == 0


def test_a_drawing_marks_disagreement_in_red(cli, tiny):
    Image.new("RGB", (120, 90)).save("a.png")
    best = roicli.Detector(tiny).score("a.png", BOXES[:1]).detections.labels[0]
    for label in ("cat", "dog"):
        write("a.proposals.csv", f"label,x1,y1,x2,y2\n{label},10,20,60,80")
        assert "--prompt" not in cli("score", "a.png", "--weights", tiny, "--draw", "drawn").err
        red, green, _ = np.array(Image.open("drawn/a.png"))[70, 10]
        assert (red > green) == (label != best)


def test_boxes_are_needed(cli, tiny):
    photo("a.png")
    assert cli("score", "a.png", "--weights", tiny).code == 2
    piped = cli("score", "-", "--weights", tiny, stdin=b"a.png\n")
    assert piped.code == 1 and "no boxes" in piped.record["error"]


def test_only_a_score_run_is_resumed(score, cli, tiny):
    score("-o", "out.jsonl")
    before = Path("out.jsonl").read_bytes()
    assert "1 done before" in score("-o", "out.jsonl", "--resume").err
    assert cli("propose", "a.png", "--weights", tiny, "-o", "out.jsonl", "--resume").code == 2
    assert Path("out.jsonl").read_bytes() == before


def test_labels_are_known_in_any_spelling():
    classes = ("__background__", "sofa", "tvmonitor", "Dog", "dog", "7", "fire hydrant")
    labels = ["Couch", "TV", "Dog", "dog", 7, " Fire_Hydrant", "__background__", "zebra", None]
    assert class_numbers(labels, classes) == [1, 2, 3, 4, 5, 6, 0, 0, 0]


def test_detect_tells_a_person_what_the_model_knows(detect, monkeypatch):
    photo("a.png")
    assert "--prompt" not in detect("a.png").err
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert all(
        part in detect("a.png").err for part in ("tiny.safetensors", "2 classes", "--prompt")
    )
