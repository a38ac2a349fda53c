import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny import photo, shapes_dataset, voc_xml, write

from roicli.errors import UsageError
from roicli.reading.datasets.load import TRAINING_SPLITS, load_dataset

NAMES = ["blue", "red"]


def load(data, split=None, warnings=None):
    return load_dataset(
        Path(data), split, TRAINING_SPLITS, ([] if warnings is None else warnings).append
    )


@pytest.fixture
def layouts():
    """The same labels in every layout."""
    labels = shapes_dataset("voc", train=3, val=2)
    for split, stems in (("train", list(labels)[:3]), ("val", list(labels)[3:])):
        for folder in (f"coco/{split}2017", f"yolo/images/{split}", f"export/{split}", "keras/img"):
            for stem in stems:
                write(f"{folder}/{stem}.png", Path(f"voc/JPEGImages/{stem}.png").read_bytes())
        objects = [
            (number, stem, *item)
            for number, stem in enumerate(stems, start=50)
            for item in labels[stem]
        ]
        coco = {
            "images": [
                {"id": number, "file_name": f"{stem}.png"}
                for number, stem in enumerate(stems, start=50)
            ],
            "categories": [{"id": 9, "name": "red"}, {"id": 4, "name": "blue"}],
            "annotations": [
                {
                    "image_id": number,
                    "category_id": {"red": 9, "blue": 4}[name],
                    "bbox": [x, y, x2 - x, y2 - y],
                }
                for number, _, name, x, y, x2, y2 in objects
            ],
        }
        write(f"coco/annotations/instances_{split}2017.json", json.dumps(coco))
        write(f"export/{split}/_annotations.coco.json", json.dumps(coco))
        write(
            f"keras/{split}.txt",
            "".join(
                f"img/{stem}.png,{x},{y},{x2},{y2},{name}\n"
                for _, stem, name, x, y, x2, y2 in objects
            ),
        )
        for stem in stems:
            rows = [
                (NAMES.index(n), (x + x2) / 256, (y + y2) / 192, (x2 - x) / 128, (y2 - y) / 96)
                for n, x, y, x2, y2 in labels[stem]
            ]
            write(
                f"yolo/labels/{split}/{stem}.txt",
                "\n".join(" ".join(map(str, row)) for row in rows),
            )
    write("yolo/data.yaml", "train: images/train\nval: images/val\nnames:\n  0: blue\n  1: red\n")
    return labels


@pytest.mark.parametrize(
    ("data", "split"),
    [
        *((data, "val") for data in ("voc", "coco", "export", "yolo", "yolo/data.yaml", "keras")),
        ("coco/annotations/instances_val2017.json", None),
        ("keras/train.txt", "keras/val.txt"),
        ("voc", "ids.txt"),
        ("yolo", "ids.txt"),
    ],
)
def test_every_layout_gives_the_same_targets(layouts, data, split):
    write("ids.txt", "003\r\n\r\n004.png\r\n")
    dataset = load(data, split)
    assert dataset.classes == ("blue", "red")
    assert [example.path.stem for example in dataset.examples] == ["003", "004"]
    for example in dataset.examples:
        objects = layouts[example.path.stem]
        np.testing.assert_allclose(example.boxes, [item[1:] for item in objects], atol=1e-9)
        assert [dataset.classes[label - 1] for label in example.labels] == [
            item[0] for item in objects
        ]


def test_numbered_detections_follow_the_datasets_own_ids(cli, layouts):
    truth = json.loads(Path("coco/annotations/instances_val2017.json").read_text())["annotations"]
    write("found.json", json.dumps([entry | {"score": 0.9} for entry in truth]))
    for path in Path("yolo/labels/val").iterdir():
        write(
            f"found/{path.name}", "".join(f"{line} 0.9\n" for line in path.read_text().splitlines())
        )
    assert cli("eval", "coco", "--detections", "found.json", "--format", "json").record[
        "map"
    ] == pytest.approx(1)
    assert (
        cli(
            "eval", "yolo", "--detections", "found", "--box-format", "yolo", "--format", "json"
        ).record["map50"]
        == 1
    )


def test_a_class_index_is_not_taken_for_a_name(cli):
    photo("d/images/a.jpg"), write("d/labels/a.txt", "0 .2 .2 .2 .2\n1 .7 .7 .2 .2")
    write("d/data.yaml", "val: images\nnames: ['1', '2']")
    write("found/a.txt", "0 .2 .2 .2 .2 .9\n1 .7 .7 .2 .2 .9"), write("found/classes.txt", "1\n2\n")
    assert cli("eval", "d", "--detections", "found", "--format", "json").record["map50"] == 1


def test_labels_as_they_come():
    photo("d/a.jpg"), photo("d/b.JPG")
    (
        write("d/a.xml", voc_xml([("dog", 0, 0, 500, 50), ("dog", 7, 7, 7, 7)])),
        write("d/b.xml", voc_xml([])),
    )
    warnings = []
    assert [example.boxes.tolist() for example in load("d", warnings=warnings).examples] == [
        [[0, 0, 120, 50]],
        [],
    ]
    assert warnings == ["d/a.xml: row 1 has no area inside the image and is dropped"]


def test_keras_hard_negatives_are_background():
    photo("a.jpg")
    dataset = load(write("list.txt", "a.jpg,1,1,50,50,dog\na.jpg,5,5,60,60,bg\n"))
    assert (dataset.classes, len(dataset.examples[0].boxes)) == (("dog",), 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda: write("voc/Annotations/001.xml", voc_xml([("Red", 1, 1, 9, 9)])),
            "'red' in .*000.xml is spelled 'Red' in .*001.xml",
        ),
        (lambda: Path("voc/JPEGImages/001.png").unlink(), "001.jpg: cannot be read"),
        (lambda: Path("voc/Annotations/001.xml").unlink(), "no 001.xml"),
        (
            lambda: Path("voc/ImageSets/Main/train.txt").unlink(),
            "no split called train or trainval; it has val",
        ),
        (lambda: shutil.rmtree("voc"), "no such dataset"),
    ],
)
def test_faults_are_named_before_any_work(damage, message):
    shapes_dataset("voc", train=2, val=1)
    damage()
    with pytest.raises(UsageError, match=message):
        load("voc")
