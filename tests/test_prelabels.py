"""Detections written for labelling tools, as other readers and roicli's own see them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from globox import AnnotationSet
from pycocotools.coco import COCO
from tiny import photo, write

from roicli.reading.datasets.load import load_dataset


def boxes_of(record):
    return np.array([found["box"] for found in record["detections"]]).reshape(-1, 4)


def test_a_coco_dataset_is_read_by_pycocotools_globox_and_roicli(detect, photos):
    expected = detect("d").records
    assert all(record["detections"] for record in expected)
    write("d/broken.jpg", "")
    assert detect("d", "d/c.JPG", "--format", "coco-dataset", "-o", "pre.json").code == 1

    coco, ours = COCO("pre.json"), load_dataset(Path("pre.json"), None, ())
    theirs = AnnotationSet.from_coco("pre.json")
    assert [image["file_name"] for image in coco.imgs.values()] == photos
    assert len(coco.anns) == sum(len(record["detections"]) for record in expected)
    for number, (record, example) in enumerate(zip(expected, ours.examples, strict=True), 1):
        labels = [found["label"] for found in record["detections"]]
        assert [coco.cats[own["category_id"]]["name"] for own in coco.imgToAnns[number]] == labels
        assert [ours.classes[label - 1] for label in example.labels] == labels
        for boxes in (example.boxes, [box.ltrb for box in theirs[record["image"]].boxes]):
            np.testing.assert_allclose(boxes, boxes_of(record), atol=1e-6)


@pytest.mark.parametrize(
    ("output", "name"),
    [
        ("set/images/pre.json", "a.jpg"),
        ("set/pre.json", "images/a.jpg"),
        ("set/annotations/pre.json", "images/a.jpg"),
    ],
)
def test_a_coco_dataset_moves_with_its_images_even_if_it_has_no_boxes(detect, output, name):
    photo("set/images/a.jpg")
    detect("set/images", "--threshold", 1, "--format", "coco-dataset", "-o", output)
    assert COCO(output).imgs[1]["file_name"] == name
    shutil.move("set", "moved")
    (example,) = load_dataset(Path(output.replace("set", "moved")), None, ()).examples
    assert example.path.samefile("moved/images/a.jpg") and not len(example.boxes)


def test_label_studio_tasks_are_in_percent_and_read_back(detect):
    photo("d/a b&c+#é.jpg", 150, 60)
    expected = detect("d").record
    detect("d", "--format", "label-studio", "-o", "tasks.json")
    (task,) = json.loads(Path("tasks.json").read_text())
    assert task["data"] == {"image": "/data/local-files/?d=d/a%20b%26c%2B%23%C3%A9.jpg"}
    regions = task["predictions"][0]["result"]
    assert len({region["id"] for region in regions}) == len(expected["detections"]) > 0
    for region, found in zip(regions, expected["detections"], strict=True):
        value = region["value"]
        x, y, width, height = (value[side] for side in ("x", "y", "width", "height"))
        corners = [x * 1.5, y * 0.6, (x + width) * 1.5, (y + height) * 0.6]
        assert corners == pytest.approx(found["box"], abs=1e-3)
        assert value[region["type"]] == [found["label"]]

    regions = detect("d", "-p", "tasks.json", "--raw").record["regions"]
    np.testing.assert_allclose([own["proposal"] for own in regions], boxes_of(expected), atol=1e-3)
