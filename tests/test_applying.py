"""`roicli review --apply`: each format's files after correction, written out by hand."""

import json
import shutil
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from tiny import photo, voc_xml, write

import roicli
from roicli.files import locked_directory
from roicli.reading.datasets.load import load_dataset
from roicli.reviewing.findings import labels_checksum

CAT, DOG, NEW = [10, 20, 50, 60], [60, 10, 100, 50], [30, 40, 70, 80]


def about(kind, id, box=CAT, label="cat", image="a.jpg", **more):
    return {"image": image, "kind": kind, "id": id, "box": box, "label": label, **more}


def missing(image="a.jpg", label="dog"):
    return {"image": image, "kind": "missing", "suggested_box": NEW, "suggested_label": label}


def contents(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def apply(cli):
    def call(*findings, data="set", output="out"):
        write("findings.jsonl", "".join(json.dumps(own) + "\r\n" for own in findings))
        before = contents("set")
        ran = cli("review", data, "--apply", "findings.jsonl", "-o", output)
        assert contents("set") == before
        return ran

    for name in ("a", "b"):
        photo(f"set/images/{name}.jpg", 200, 100)
    return call


def coco_document():
    def annotation(id, box, category, **more):
        bbox = [*box[:2], box[2] - box[0], box[3] - box[1]]
        return {"id": id, "image_id": 7, "category_id": category, "bbox": bbox, "area": 5, **more}

    return {
        "info": {"note": "é"},
        "annotations": [
            annotation(90, [5, 5, 5, 5], 3),  # no area, so the dataset drops it
            annotation(2**60 + 1, CAT, 3, segmentation=[[10, 20, 50, 20, 50, 60]], mine={"x": 1}),
            annotation(12, DOG, 8),
            annotation(11, DOG, 8),
        ],
        "images": [{"id": 7, "file_name": "a.jpg"}, {"id": "b", "file_name": "b.jpg"}],
        "categories": [{"id": 8, "name": "dog"}, {"id": 3, "name": "cat", "colour": "red"}],
    }


@pytest.mark.parametrize(
    "layout", [{}, {"indent": 2}, {"separators": (",", ":"), "ensure_ascii": False}]
)
def test_coco_keeps_all_but_the_changes(apply, layout):
    write("set/annotations/train.json", json.dumps(expected := coco_document(), **layout))
    ran = apply(
        about("wrong-label", 2**60 + 1, suggested_label="dog"),
        about("loose", 2**60 + 1, suggested_box=NEW),
        about("duplicate", 12, DOG, "dog"),
        about("loose", 11, DOG, "dog", suggested_box=[60, 10, 250, 20]),
        *[missing("b.jpg", "cat")] * 2,
    )
    assert ran.code == 0
    _, cat, _, dog = entries = expected["annotations"]
    cat |= {"category_id": 8, "bbox": [30.0, 40.0, 40.0, 40.0]}
    dog |= {"bbox": [60.0, 10.0, 140.0, 10.0], "area": 1400.0}
    del entries[2]
    entries.append(
        {"id": 2**60 + 2, "image_id": "b", "category_id": 3, "bbox": cat["bbox"], "area": 1600.0}
        | {"iscrowd": 0, "segmentation": []}
    )
    assert contents("out") == {"annotations/train.json": json.dumps(expected, **layout).encode()}
    assert len(COCO("out/annotations/train.json").anns) == 4


def test_two_coco_splits_may_use_the_same_ids(apply):
    for split, name in (("train", "a.jpg"), ("val", "b.jpg")):
        document = coco_document() | {"images": [{"id": 7, "file_name": name}]}
        write(f"set/annotations/{split}.json", json.dumps(document))
    assert apply(about("not-an-object", 12, DOG, "dog", "b.jpg"), missing("b.jpg")).code == 0
    assert contents("out")["annotations/train.json"] == contents("set")["annotations/train.json"]
    val = COCO("out/annotations/val.json")
    assert [own["id"] for own in val.imgToAnns[7]] == [90, 2**60 + 1, 11, 2**60 + 2]


VOC = """<?xml version='1.0' encoding='{}'?>
<annotation verified="yes">
\t<!-- checked by the café -->
\t<object>
\t\t<name>{}</name>
\t\t<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>
\t\t<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>
\t</object>
{}</annotation>
"""
VOC_DOG = """\t<object>
\t\t<name>dog</name>
\t\t<pose>Unspecified</pose>
\t\t<truncated>0</truncated>
\t\t<difficult>0</difficult>
\t\t<bndbox>
\t\t\t<xmin>{}</xmin>
\t\t\t<ymin>{}</ymin>
\t\t\t<xmax>{}</xmax>
\t\t\t<ymax>{}</ymax>
\t\t</bndbox>
\t</object>
"""


@pytest.mark.parametrize(
    ("encoding", "end"), [("UTF-8", "\n"), ("ISO-8859-1", "\r\n"), ("UTF-16", "\r\n")]
)
def test_voc_keeps_all_but_the_changes(apply, encoding, end):
    def file(*values):
        return VOC.format(encoding, *values).replace("\n", end).encode(encoding)

    write("set/Annotations/a.xml", file("cat", 11, 21, 50, 60, VOC_DOG.format(61, 11, 100, 50)))
    other = write("set/Annotations/b.xml", voc_xml([("cat", 1, 1, 9, 9)], 200, 100)).read_bytes()
    apply(
        about("wrong-label", 0, suggested_label="dog"),
        about("loose", 0, suggested_box=[0, 1.6, 20.4, 30]),
        about("not-an-object", 1, DOG, "dog"),
        missing(),
    )
    assert contents("out") == {
        "Annotations/a.xml": file("dog", 1, 3, 20, 30, VOC_DOG.format(31, 41, 70, 80)),
        "Annotations/b.xml": other,
    }


def test_one_of_a_voc_objects_several_boxes_changes_alone(apply):
    box = "<bndbox><xmin>{}</xmin><ymin>21</ymin><xmax>50</xmax><ymax>60</ymax></bndbox>".format
    cats = f"<object><name>cat</name>{box(1)}{box(11)}{box(21)}</object>"
    write("set/labels/a.xml", f"<annotation>{cats}</annotation>")
    write("set/labels/b.xml", voc_xml([("dog", 1, 1, 9, 9)], 200, 100))
    apply(about("wrong-label", 1, suggested_label="dog"), about("duplicate", 0, [0, 20, 50, 60]))
    shutil.copytree("set/images", "out/images")
    example = load_dataset(Path("out"), "all", ()).examples[0]
    assert dict(zip(example.boxes[:, 0], example.labels, strict=True)) == {10: 2, 20: 1}


def yolo_set(labels, more=""):
    write("set/data.yaml", f"names: [cat, dog]\ntrain: images\n{more}")
    write("set/labels/a.txt", labels)


def test_yolo_keeps_all_but_the_changes(apply):
    yolo_set("# mine\r\n0  0.15 0.40 0.2 0.4\r\n\r\n1 .4 .3 .2 .4\r\n1 .4 .3 .2 .4")
    findings = [
        about("wrong-label", 0, suggested_label="dog"),
        about("duplicate", 1, DOG, "dog"),
        about("loose", 2, DOG, "dog", suggested_box=[0, 0, 100, 100]),
        missing(),
    ]
    assert apply(*findings, missing("b.jpg", "cat")).code == 0
    new = b" 0.250000 0.600000 0.200000 0.400000"
    moved = b"1 0.250000 0.500000 0.500000 1.000000"
    first = b"# mine\r\n1  0.15 0.40 0.2 0.4\r\n\r\n%s\r\n1%s\r\n" % (moved, new)
    assert contents("out") == {"labels/a.txt": first, "labels/b.txt": b"0%s\n" % new}
    assert apply(*findings).code == 0
    assert contents("out") == {"labels/a.txt": first}


@pytest.mark.parametrize(
    ("row", "config", "moved", "added"),
    [
        ("0 .05 .2 .25 .2 .25 .6", "", None, [0.15, 0.4, 0.35, 0.4, 0.35, 0.8, 0.15, 0.8]),
        ("0 .15 .4 .2 .4 .1 .3 2", "kpt_shape: [1, 3]", " .1 .3 2", [0.25, 0.6, 0.2, 0.4, 0, 0, 0]),
        ("0 .15 .4 .2 .4 .91", "", " .91", [0.25, 0.6, 0.2, 0.4, 1]),
    ],
)
def test_yolo_polygons_keypoints_and_scores_are_kept(apply, row, config, moved, added):
    yolo_set(row + "\n", config)
    ran = apply(about("loose", 0, suggested_box=[0, 0, 100, 100]), missing("b.jpg"))
    expected = f"0 0.250000 0.500000 0.500000 1.000000{moved}" if moved else row
    assert Path("out/labels/a.txt").read_text() == expected + "\n"
    assert ("is a polygon" in ran.err) == (not moved)
    assert list(map(float, Path("out/labels/b.txt").read_text().split())) == [1, *added]


@pytest.mark.parametrize(
    ("finding", "message"),
    [
        (about("duplicate", 1), "made from other labels"),
        (about("duplicate", 0, label="dog"), "made from other labels"),
        (about("duplicate", 0, [10, 20, 50, 62]), "made from other labels"),
        (about("duplicate", 0, image="c.jpg"), "c.jpg is not among these images"),
        (missing() | {"checksum": "0"}, "made from other labels"),
        (missing(label="cat") | {"suggested_box": CAT}, "has that cat already"),
        (missing(label="bird"), "no class 'bird'"),
        (missing() | {"suggested_box": [300, 0, 400, 50]}, "no area"),
        (missing() | {"suggested_box": [0, 0, float("nan"), 50]}, "no area"),
        (about("loose", 0), "needs suggested_box"),
        (about("loose", 0, suggested_box=DOG), "contradicts"),
        ({"image": "a.jpg", "detections": []}, "not a finding"),
    ],
)
def test_a_finding_that_does_not_fit_stops_everything(apply, finding, message):
    yolo_set("0 .15 .4 .2 .4\n")
    ran = apply(about("loose", 0, suggested_box=NEW), finding)
    assert ran.code == 2 and "findings.jsonl: line 2" in ran.err and message in ran.err
    assert not Path("out").exists()


def test_findings_fit_a_dataset_that_was_moved_but_not_one_that_was_changed(apply):
    yolo_set("0 .15 .4 .2 .4\n")
    dataset = load_dataset(Path("set"), "all", ())
    checksum = labels_checksum(dataset.examples[0], dataset.classes)
    finding = missing("C:\\old\\images\\a.jpg") | {"checksum": checksum}
    assert len(roicli.review("set", apply=[finding], output="out")) == 1
    yolo_set("1 .15 .4 .2 .4\n")
    assert "different now" in apply(finding).err


def test_no_findings_give_a_plain_copy_and_only_our_files_are_replaced(apply):
    yolo_set("0 .15 .4 .2 .4\n")
    assert apply().code == 0
    assert contents("out") == {"labels/a.txt": b"0 .15 .4 .2 .4\n"}
    assert "is read by this run" in apply(missing("b.jpg"), output="set").err
    with locked_directory(Path("out"), (0, 1)):
        assert "another run" in apply().err
    write("out/labels/a.txt", "mine")
    assert "will not be replaced" in apply(missing("b.jpg")).err
    assert contents("out") == {"labels/a.txt": b"mine"}


def test_one_label_file_for_two_images_is_refused(apply):
    yolo_set("0 .15 .4 .2 .4\n")
    photo("set/images/b.png", 200, 100)
    assert "stands for 2 images" in apply(missing("b.jpg")).err


def test_findings_may_have_been_through_pandas(apply):
    yolo_set("0 .15 .4 .2 .4\n")
    assert apply(about("not-an-object", 0.0, suggested_box=None, duplicate_of=None)).code == 0
    assert contents("out") == {"labels/a.txt": b""}


def test_other_formats_are_refused(apply):
    write("set/labels.csv", "image,x1,y1,x2,y2,label\na.jpg,10,20,50,60,cat\n")
    ran = apply(about("duplicate", 0))
    assert ran.code == 2 and "COCO, VOC and YOLO" in ran.err
