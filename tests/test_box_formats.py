"""Labelling tools' and detectors' own formats."""

import json
import math
import random
from pathlib import Path

import globox
import numpy as np
import openpyxl
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from tiny import photo, voc_xml, write

from roicli.errors import InputError, UsageError
from roicli.reading.boxes import read_box_file
from roicli.reading.datasets.load import load_dataset, rows_by_example
from roicli.reading.sources import Sources

WIDTH, HEIGHT = 400, 200
OBJECTS = {
    "000001.png": [("cat", [20, 30, 200, 190]), ("dog", [240, 10, 300, 80])],
    "000002.png": [("dog", [100, 50, 180, 150])],
}


def rows_of(name, content, box_format=None, use="proposals"):
    path = write(name, content if isinstance(content, str | bytes) else json.dumps(content))
    file = read_box_file(path, box_format, use)
    (rows,) = [file.single] if file.single else file.by_image.values()
    return rows


def boxes_of(*arguments, **more):
    return rows_of(*arguments, **more).in_pixels(WIDTH, HEIGHT).round(6).tolist()


def centred(box):
    left, top, right, bottom = box
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def shares(numbers):
    return np.divide(numbers, [WIDTH, HEIGHT] * 2).tolist()


def named(numbers):
    return dict(zip(("x", "y", "width", "height"), numbers, strict=True))


def lines(rows, separator=" "):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def each_image(suffix, content):
    for name, objects in OBJECTS.items():
        write(f"d/marks/{Path(name).stem}{suffix}", content(name, objects))
    return "d/marks"


def every_object():
    return [(name, *item) for name, objects in OBJECTS.items() for item in objects]


def labelme_file(shapes, **more):
    size = {"imageWidth": WIDTH, "imageHeight": HEIGHT}
    return {"version": "5.4.1", "flags": {}, "shapes": shapes, "imageData": None} | size | more


def labelme():
    def content(name, objects):
        shapes = [
            {"label": label, "points": [[x2, y], [x, y2]], "shape_type": "rectangle", "score": 0.9}
            for label, (x, y, x2, y2) in objects
        ]
        return json.dumps(labelme_file(shapes, imagePath=f"..\\pictures\\{name}"))

    return each_image(".json", content)


def cvat_file(body):
    size = f"<original_size><width>{WIDTH}</width><height>{HEIGHT}</height></original_size>"
    return (
        f"<annotations><version>1.1</version><meta><task>{size}</task></meta>{body}</annotations>"
    )


def cvat_image(shapes, name="a.png", more=""):
    return f'<image id="0" name="{name}" width="{WIDTH}" height="{HEIGHT}" {more}>{shapes}</image>'


def cvat_box(box, attributes):
    corners = 'xtl="{}" ytl="{}" xbr="{}" ybr="{}"'.format(*box)
    return f'<box {corners} {attributes}><attribute name="score">0.9</attribute></box>'


def cvat_images():
    images = (
        cvat_image("".join(cvat_box(box, f'label="{label}"') for label, box in objects), name)
        for name, objects in OBJECTS.items()
    )
    return write("d/annotations.xml", cvat_file("".join(images)))


def cvat_tracks():
    tracks = (
        f'<track id="{number}" label="{label}">'
        + cvat_box(box, f'frame="{int(name[:6])}" outside="0"')
        + cvat_box(box, f'frame="{int(name[:6]) + 1}" outside="1"')
        + "</track>"
        for number, (name, label, box) in enumerate(every_object())
    )
    return write("d/annotations.xml", cvat_file("".join(tracks)))


SIZE = {"original_width": WIDTH, "original_height": HEIGHT}


def studio_value(label, box):
    x, y, x2, y2 = (100 * share for share in shares(box))
    return named([x, y, x2 - x, y2 - y]) | {"rotation": 0, "rectanglelabels": [label]}


def studio_result(value, **more):
    return (
        {"from_name": "label", "to_name": "image", "image_rotation": 0, "value": value}
        | SIZE
        | more
    )


def label_studio():
    tasks = []
    for name, objects in OBJECTS.items():
        results = [studio_result(studio_value(*item)) for item in objects]
        tasks.append(
            {
                "data": {"image": f"/data/upload/3/8c1e2f4a-{name}"},
                "annotations": [{"result": [], "was_cancelled": True}, {"result": results}],
                "predictions": [{"result": results, "score": 0.9}],
            }
        )
    return write("d/project-3.json", json.dumps(tasks))


def label_studio_min():
    tasks = [
        {
            "image": f"/data/local-files/?d=shots%20of%20pets/{name}",
            "annotation_id": 1,
            "label": [studio_value(*item) | SIZE | {"score": 0.9} for item in objects],
        }
        for name, objects in OBJECTS.items()
    ]
    return write("d/project-3.json", json.dumps(tasks))


def createml():
    entries = [
        {
            "image": name,
            "annotations": [
                {"label": label, "coordinates": named(centred(box)), "confidence": 0.9}
                for label, box in objects
            ],
        }
        for name, objects in OBJECTS.items()
    ]
    return write("d/_annotations.createml.json", json.dumps(entries))


def roboflow_answer(objects, **more):
    predictions = [
        named(centred(box)) | {"confidence": 0.9, "class": label, "class_id": 7} | more
        for label, box in objects
    ]
    return {"predictions": predictions, "image": {"width": str(WIDTH), "height": str(HEIGHT)}}


def roboflow():
    return each_image(".json", lambda _, objects: json.dumps(roboflow_answer(objects)))


def roboflow_list():
    answers = [roboflow_answer(objects, image_path=name) for name, objects in OBJECTS.items()]
    return write("d/found.json", json.dumps(answers))


def kitti():
    return each_image(
        ".txt",
        lambda _, objects: lines(
            [label, 0, 0, -1.5, *box, 1.5, 1.6, 3.9, 1, 1.7, 20, 1.55, 0.9]
            for label, box in objects
        ),
    )


def mot():
    write("d/gt/labels.txt", "cat\ndog\n")
    rows = (
        [int(name[:6]), 4, x + 1, y + 1, x2 - x, y2 - y, 1, 1 + (label == "dog"), 1.0]
        for name, label, (x, y, x2, y2) in every_object()
    )
    return write("d/gt/gt.txt", lines(rows, ","))


def open_images():
    write("d/class-descriptions-boxable.csv", "/m/cat,cat\n/m/dog,dog\n")
    rows = (
        [name[:6], "xclick", f"/m/{label}", 1, *np.take(shares(box), [0, 2, 1, 3]), -1]
        for name, label, box in every_object()
    )
    header = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n"
    return write("d/annotations-bbox.csv", header + lines(rows, ","))


def label_and_score():
    return each_image(".txt", lambda _, own: lines([label, 0.9, *box] for label, box in own))


def coco_polygons():
    document = {
        "images": [{"id": name, "file_name": name} for name in OBJECTS],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {"image_id": name, "category_id": 1 + (label == "dog"), "score": 0.9}
            | {"segmentation": [[x, y, x + 5, y, x, y + 5], [x2, y2, x2 - 5, y2, x2, y2 - 5]]}
            for name, label, (x, y, x2, y2) in every_object()
        ],
    }
    return write("d/coco.json", json.dumps(document))


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Notes on this export"])
    sheet = book.create_sheet("Boxes")
    sheet.append([None, "Pets, checked"])
    sheet.append([None, "Image", "Label", "Score", "x1", "y1", "x2", "y2"])
    for name, label, box in every_object():
        sheet.append([None, name, label, 0.9, *box])
    book.save("d/boxes.xlsx")
    return "d/boxes.xlsx"


def voc():
    def content(_, objects):
        objects = [(label, x + 1, y + 1, x2, y2) for label, (x, y, x2, y2) in objects]
        return voc_xml(objects, WIDTH, HEIGHT).replace("<bndbox>", "<score>1</score><bndbox>")

    return each_image(".xml", content)


def yolo(row, config=""):
    write("d/data.yaml", f"val: pictures\ntest: null\nnames: [cat, dog]\n{config}")
    for name, objects in OBJECTS.items():
        rows = (row(int(label == "dog"), shares(centred(box))) for label, box in objects)
        write(f"d/pictures/{Path(name).stem}.txt", lines(rows))
    return "d/pictures"


def yolo_pose():
    return yolo(lambda label, box: [label, *box, 0.1, 0.1, 0.9, 0.9, 0.9], "kpt_shape: [2, 2]")


def yolo_score_second():
    return yolo(lambda label, box: [label, 0.9, *box])


@pytest.mark.parametrize(
    "export",
    [
        labelme, cvat_images, cvat_tracks, label_studio, label_studio_min, createml, roboflow,
        roboflow_list, kitti, mot, open_images, label_and_score, coco_polygons, workbook, voc,
        yolo_pose, yolo_score_second,
    ],
)  # fmt: skip
def test_each_format_serves_as_proposals_labels_and_detections(cli, export):
    for name in OBJECTS:
        photo(f"d/pictures/{name}", WIDTH, HEIGHT)
    path = Path(export())
    box_format = {mot: "mot", yolo_score_second: "class-score-yolo"}.get(export)
    expected = [[box for _, box in objects] for objects in OBJECTS.values()]

    inputs = Sources(["d/pictures"], None, path, box_format).inputs()
    assert [one.rows.in_pixels(WIDTH, HEIGHT).round(6).tolist() for one in inputs] == expected

    own_format = box_format if export is yolo_score_second else None
    dataset = load_dataset(Path("d"), None, ["val"], box_format=own_format)
    assert dataset.classes == ("cat", "dog")
    assert [example.boxes.round(6).tolist() for example in dataset.examples] == expected
    assert [example.labels.tolist() for example in dataset.examples] == [[1, 2], [2]]
    assert not any(example.difficult.any() for example in dataset.examples)

    rows = ([name, *box, label] for name, label, box in every_object())
    truth = write("d/pictures/truth.csv", lines(rows, ","))
    options = ["--box-format", box_format] if box_format else []
    data = "d" if export is yolo_pose else truth
    ran = cli("eval", data, "--detections", path, *options, "--format", "json")
    assert ran.code == 0, ran.err
    assert ran.record["map"] == pytest.approx(1)


@pytest.mark.parametrize("kind", ["labelme", "cvat", "coco", "openimage", "txt"])
def test_what_globox_writes_is_read_back(kind):
    rng, annotations = random.Random(kind), []
    for number in range(3):
        boxes = [
            globox.BoundingBox.create(
                label=rng.choice(["cat", "dog"]),
                coords=[rng.uniform(0, 90) + 100 * (side > 1) for side in range(4)],
                confidence=rng.random() if kind == "txt" else None,
            )
            for _ in range(rng.randint(1, 4))
        ]
        photo(f"d/{number}.png", WIDTH, HEIGHT)
        annotations.append(globox.Annotation(f"{number}.png", (WIDTH, HEIGHT), boxes))
    written = globox.AnnotationSet(annotations)
    {
        "labelme": lambda: written.save_labelme("d/marks"),
        "cvat": lambda: written.save_cvat("d/all.xml"),
        "coco": lambda: written.save_coco("d/all.json", auto_ids=True),
        "openimage": lambda: written.save_openimage("d/all.csv"),
        "txt": lambda: written.save_txt("d/marks"),
    }[kind]()
    dataset = load_dataset(Path("d"), None, ())
    examples = sorted(dataset.examples, key=lambda example: example.path)
    for example, annotation in zip(examples, annotations, strict=True):
        np.testing.assert_allclose(example.boxes, [box.ltrb for box in annotation.boxes])
        names = [dataset.classes[label - 1] for label in example.labels]
        assert names == [box.label for box in annotation.boxes]


def test_labelme_shapes_become_their_boxes():
    def shape(kind, points, **more):
        return {"label": "cat", "shape_type": kind, "points": points} | more

    shapes = [
        shape("circle", [[100, 100], [130, 140]]),
        shape("polygon", [[10, 50], [30, 20], [40, 60]], group_id=1),
        shape("point", [[7, 8]], group_id=1),
        shape("polygon", [[90, 50], [95, 70], [80, 60]], group_id=1),
        shape("mask", [[10, 20], [19, 29]]),
        {"label": "old", "points": [[1, 9], [5, 2], [8, 4]]},
    ]
    assert boxes_of("a.json", labelme_file(shapes)) == [
        [50, 50, 150, 150], [10, 20, 95, 70], [7, 8, 7, 8], [10, 20, 20, 30], [1, 2, 8, 9],
    ]  # fmt: skip


def test_cvat_shapes_become_their_boxes():
    shapes = (
        cvat_box([100, 80, 200, 120], 'label="a" rotation="90.00"')
        + '<tag label="day"/><polygon label="a" points="10,50;30,20;40,60"/>'
        + '<ellipse label="a" cx="100" cy="100" rx="50" ry="10" rotation="270"/>'
        + '<mask label="a" rle="0, 6" left="5" top="7" width="2" height="3"/>'
        + '<polyline label="a" points="10,50;30,20"/>'
    )
    assert boxes_of("a.xml", cvat_file(cvat_image(shapes))) == [
        [130, 50, 170, 150], [10, 20, 40, 60], [90, 50, 110, 150], [5, 7, 7, 10], [10, 20, 10, 20],
    ]  # fmt: skip


def test_a_cvat_projects_subsets_are_splits():
    images = ""
    for subset, left in (("Train", 10), ("Validation", 20)):
        photo(f"d/images/{subset}/a.png", WIDTH, HEIGHT)
        images += cvat_image(cvat_box([left, 0, 50, 50], 'label="a"'), more=f'subset="{subset}"')
    write("d/annotations.xml", cvat_file(images))
    (example,) = load_dataset(Path("d"), "val", ()).examples
    assert (example.path.parent.name, example.boxes.tolist()) == ("Validation", [[20, 0, 50, 50]])


def test_label_studio_turns_a_box_about_its_first_corner():
    value = studio_value("cat", [200, 20, 300, 60]) | SIZE
    assert boxes_of("a.json", [value | {"rotation": 90}]) == [[160, 20, 200, 120]]
    cos, sin = math.sqrt(3) / 2, 0.5
    (box,) = boxes_of("a.json", [value | {"rotation": 30}])
    assert box == pytest.approx([200 - 40 * sin, 20, 200 + 100 * cos, 20 + 100 * sin + 40 * cos])


def test_label_studio_regions():
    box = named([10, 10, 20, 20])
    results = [
        studio_result(box, id="a", type="rectangle"),
        studio_result(box | {"labels": ["cat"]}, id="a", type="labels"),
        studio_result({"choices": ["day"]}, id="b", type="choices"),
        studio_result({"points": [[10, 50], [30, 20], [40, 60]], "polygonlabels": ["dog"]}, id="c"),
        studio_result({"x": 50, "y": 50, "radiusX": 10, "radiusY": 5}, id="d"),
    ]
    rows = rows_of(
        "a.json", {"data": {"img": "s3://b/a.png"}, "annotations": [{"result": results}]}
    )
    assert rows.extras == [{"id": "a", "label": "cat"}, {"id": "c", "label": "dog"}, {"id": "d"}]
    expected = np.array([[40, 20, 120, 60], [40, 40, 160, 120], [160, 90, 240, 110]])
    np.testing.assert_allclose(rows.in_pixels(WIDTH, HEIGHT), expected)
    np.testing.assert_allclose(rows.in_pixels(2 * WIDTH, 2 * HEIGHT), 2 * expected)
    with pytest.raises(InputError, match="EXIF"):
        rows.in_pixels(HEIGHT, WIDTH)


def test_label_studio_keeps_people_and_models_apart(caplog):
    def answer(left):
        return [{"result": [studio_result(studio_value("cat", [left, 0, 200, 100]))]}]

    photo("d/0a0a0a0a-a.png", WIDTH, HEIGHT), photo("d/b.png", WIDTH, HEIGHT)
    tasks = [
        {
            "data": {"image": "/0a0a0a0a-a.png"},
            "annotations": answer(10),
            "predictions": answer(20),
        },
        {"data": {"image": "/0b0b0b0b-b.png"}, "annotations": [], "predictions": answer(30)},
    ]
    path = write("d/tasks.json", json.dumps(tasks))
    dataset = load_dataset(path, None, ())
    assert [example.boxes[0, 0] for example in dataset.examples] == [10]
    assert "1 of 2 tasks have no annotation" in caplog.text
    assert rows_by_example(dataset, path, None)[0].in_pixels(WIDTH, HEIGHT)[0, 0] == 20
    inputs = Sources(["d"], None, path).inputs()
    assert [one.rows.in_pixels(WIDTH, HEIGHT)[0, 0] for one in inputs] == [10, 30]


def test_roboflow_in_its_other_wrappings():
    answer = roboflow_answer(OBJECTS["000002.png"], detection_id="e1")
    for document in (answer["predictions"], {"a.png": answer}, [{"predictions": answer}], [answer]):
        assert boxes_of("a.json", document) == [[100, 50, 180, 150]]
    assert boxes_of("a.json", roboflow_answer([])) == []


@pytest.mark.parametrize("seed", range(20))
def test_a_coco_masks_box_is_that_of_its_pixels(seed):
    rng = np.random.default_rng(seed)
    mask = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    for x, y, x2, y2 in np.sort(rng.integers(-60, 260, (3, 2, 2)).clip(0), axis=1).reshape(3, 4):
        mask[y:y2, x:x2] = 1
    mask[rng.integers(HEIGHT), rng.integers(WIDTH)] = 1
    packed = coco_mask.encode(mask)["counts"].decode()
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
    for counts in (packed, np.diff([0, *edges, mask.size]).tolist()):
        entry = {"image_id": 1, "segmentation": {"size": [HEIGHT, WIDTH], "counts": counts}}
        assert boxes_of("a.json", [entry]) == [list(Image.fromarray(mask).getbbox())]


def test_cvats_rotation_is_used_in_its_coco_and_voc_exports_too():
    entry = {"image_id": 1, "bbox": [100, 80, 100, 40], "attributes": {"rotation": 90}}
    coco = {"images": [{"id": 1}], "annotations": [entry]}
    turned = (
        "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    )
    xml = voc_xml([("a", 101, 81, 200, 120)], WIDTH, HEIGHT).replace(
        "<bndbox>", turned + "<bndbox>"
    )
    assert boxes_of("a.json", coco) == boxes_of("a.xml", xml) == [[130, 50, 170, 150]]


def test_every_voc_box_is_a_row_but_a_persons_parts():
    def box(left):
        return f"<bndbox><xmin>{left}</xmin><ymin>1</ymin><xmax>50</xmax><ymax>50</ymax></bndbox>"

    owner = f"<object><name>a</name><part>{box(3)}</part>{box(11)}{box(21)}</object>"
    for body in (owner, f"<objects>{owner}</objects>"):
        rows = rows_of("a.xml", f"<annotation>{body}</annotation>")
        assert rows.in_pixels(WIDTH, HEIGHT)[:, 0].tolist() == [10, 20]
        assert rows.extras == [{"label": "a"}] * 2
    with pytest.raises(InputError, match="outside every <object>"):
        rows_of("a.xml", f"<annotation><item>{box(1)}</item></annotation>")


def test_labels_may_hold_spaces():
    for numbers in ("0.9 10 20 50 60", "-1 -1 -10 10 20 50 60 -1 -1 -1 -1000 -1000 -1000 -10 0.9"):
        rows = rows_of("a.txt", f"traffic light {numbers}")
        assert rows.values.tolist() == [[10, 20, 50, 60]]
        assert rows.extras == [{"label": "traffic light", "score": 0.9}]


def test_boxes_to_ignore_are_neither_objects_nor_classes():
    photo("k/image_2/a.png", WIDTH, HEIGHT), photo("m/img1/000001.png", WIDTH, HEIGHT)
    rest = "1 1 1 1 1 1 1"
    rows = [
        [name, "0 0 0", left, 0, 99, 99, rest] for left, name in enumerate(["A", "B", "DontCare"])
    ]
    write("k/label_2/a.txt", lines(rows))
    dataset = load_dataset(Path("k"), None, ())
    (example,) = dataset.examples
    assert (dataset.classes, example.labels.tolist()) == (("A", "B"), [1, 2, 1, 2])
    assert example.boxes[example.crowd, 0].tolist() == [2, 2]

    write("m/gt/gt.txt", "1,1,11,11,50,50,1,1,0.9\n1,2,101,11,50,50,0,7,0.9")
    dataset = load_dataset(Path("m"), None, ())
    assert (dataset.classes, dataset.examples[0].crowd.tolist()) == (("person",), [False, True])
    found = write("m/det/det.txt", "1,-1,11,11,50,50,2.3,-1,-1,-1")
    assert rows_by_example(dataset, found, "mot")[0].extras == [{"label": "person", "score": 2.3}]


def coco_file(**more):
    return {"images": [{"id": 1, "file_name": "a.png"}], "annotations": []} | more


def task(*results, count=1):
    return [{"id": 5, "data": {"image": "a.png"}, "annotations": [{"result": results}] * count}]


RECTANGLE = studio_value("cat", [0, 0, 50, 50])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", labelme_file([{"label": "a", "shape_type": "polygon"}]), "row 0 lacks 'points'"),
        ("a.json", labelme_file([{"points": [], "shape_type": "star"}]), "row 0 is a 'star'"),
        ("a.json", labelme_file(["cat"]), "read as labelme"),
        ("a.xml", cvat_file(cvat_image('<box label="a" xtl="1"/>')), "row 0 lacks 'ytl'"),
        ("a.xml", cvat_file(cvat_image("") * 2), "a.png is listed twice"),
        ("a.xml", cvat_file('<track task_id="1"/><track task_id="2"/>'), "several tasks"),
        ("a.xml", "<annotation><object><robndbox/></object></annotation>", "row 0 is rotated"),
        ("a.xml", "<svg/>", "no list of boxes"),
        ("a.json", task(studio_result(RECTANGLE), count=2), "task 5 has 2 answers"),
        ("a.json", task(studio_result(RECTANGLE, image_rotation=90)), "turned image"),
        ("a.json", task(studio_result(RECTANGLE | {"labels": ["dog"]})), "several labels"),
        ("a.json", task(studio_result({"rle": [0, 1]})), "brush mask"),
        ("a.json", coco_file(images=[{"id": 1, "file_name": n} for n in "ab"]), "have the id 1"),
        ("a.json", coco_file(categories=[{"id": 1, "name": n} for n in "ab"]), "have the id 1"),
        ("a.json", coco_file(annotations=[{"image_id": 2}]), "image_id 2 is not among"),
        ("a.json", coco_file(annotations=[{"image_id": 1}]), "row 0 is not four"),
        ("a.json", [{"image_id": 1, "segmentation": {"size": [2, 2], "counts": [9]}}], "not fill"),
        ("a.txt", "Car" + " 1" * 14 + "\nCar 1 1 1 1", r"row 1 \(line 2\) is not KITTI's"),
        ("a.txt", "cat 0.9 1 2 30 40\ncat 1 2 30 40", r"row 1 \(line 2\) is not a label"),
        ("a.txt", "cat 0.9 100 100 30 40", "inverted.*xywh"),
    ],
)
def test_what_gives_no_box_is_refused(name, content, message):
    with pytest.raises(InputError, match=message):
        boxes_of(name, content)


def test_a_workbook_with_boxes_on_two_sheets_is_refused():
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("More")):
        sheet.append([1, 2, 30, 40])
    book.save("b.xlsx")
    with pytest.raises(InputError, match="Sheet and More both hold boxes"):
        read_box_file(Path("b.xlsx"))


@pytest.mark.parametrize("export", [labelme, label_studio, createml, roboflow_list, coco_polygons])
def test_a_garbled_field_is_a_message_and_never_a_crash(export):
    path = Path(export())
    path = next(path.iterdir()) if path.is_dir() else path
    text = path.read_text()

    def slots(node):
        keys = (
            range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ()
        )
        return [slot for key in keys for slot in [(node, key), *slots(node[key])]]

    rng, refused = random.Random(0), 0
    for _ in range(100):
        document = json.loads(text)
        owner, key = rng.choice(slots(document))
        owner[key] = rng.choice([None, "x", -1, [], {}, [[]], [{}], True, 10**400, {"x": "y"}])
        try:
            file = read_box_file(write("garbled.json", json.dumps(document)))
            for rows in [file.single] if file.single else file.by_image.values():
                assert np.isfinite(rows.in_pixels(WIDTH, HEIGHT)).all()
        except (InputError, UsageError):
            refused += 1
    assert refused > 10


BOX = [100, 50, 180, 150]
PREDICTION = named(centred(BOX)) | {"confidence": 0.9, "class": "dog", "class_id": 1}
ANSWER = {"image": {"width": WIDTH, "height": HEIGHT}, "predictions": [PREDICTION]}


@pytest.mark.parametrize(
    "document",
    [
        [PREDICTION],
        [{"count": 1, "predictions": ANSWER}],
        [{"found": ANSWER}],
        {"model_predictions": ANSWER},
        {"outputs": [{"predictions": ANSWER}], "profiler_trace": []},
    ],
)
def test_roboflows_workflows_and_lists_are_one_images_centres(document):
    rows = read_box_file(write("a.json", json.dumps(document))).single
    assert rows.in_pixels(WIDTH, HEIGHT).tolist() == [BOX]


def test_a_list_like_roboflows_may_be_said_to_hold_corners():
    assert boxes_of("a.json", [PREDICTION], "xywh") == [[140, 100, 220, 200]]


def test_roboflows_answer_finds_its_image_on_another_machine():
    def entries(path):
        answer = {"predictions": [PREDICTION | {"image_path": path}]}
        return list(read_box_file(write("a.json", json.dumps(answer))).by_image)

    assert entries("C:\\Users\\me\\a.png") == ["a.png"]
    assert entries(photo("train/a.png").as_posix()) == ["train/a.png"]


@pytest.mark.parametrize(
    ("name", "content", "box"),
    [
        ("a.csv", "a.jpg,0.5,20,110,120,3", [0.5, 20, 110, 120]),
        ("a.txt", "0.5 20 110 120 3", [0.5, 20, 110, 120]),
        ("a.txt", "10 0.5 110 120 3.5", [10, 0.5, 110, 120]),
        ("a.txt", "10 0.5 110 120 3.5 1", [10, 0.5, 110, 120]),
        ("a.json", {"boxes": [[0.5, 20, 110, 120]], "labels": [300]}, [0.5, 20, 110, 120]),
        ("a.csv", "x1,y1,x2,y2,angle\n100,50,180,150,front", BOX),
        ("a.csv", " ,Area,X,Y,BX,BY,Width,Height\n1,7000,140,100,100,50,80,100", BOX),
        ("a.csv", "label,x1,y1,x2,y2\ndate,1,2,30,40\ntotal,100,50,180,150", BOX),
    ],
)
def test_ordinary_boxes_that_resemble_a_fault_are_read(name, content, box):
    assert boxes_of(name, content)[-1] == box


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("street 0 20 110 120 3", "an image or a label"),
        ("2008_000001 0.9 10.0 20.0 110.0 120.0", "an image or a label"),
        ("label,x1,y1,x2,y2\na,1,2,30,40\nb,1,2,30,40\ntotal,2,4,60,80", "total"),
        ("0.9 10 100 200 50\n0.8 10 100 200 50\n0.7 10 100 200 50", "score seems"),
    ],
)
def test_faults_that_resemble_ordinary_boxes_are_refused(content, message):
    with pytest.raises(InputError, match=message):
        boxes_of("a.txt", content)


def test_an_empty_polygon_does_not_fail_a_coco_image():
    entries = [{"image_id": 1, "bbox": [0, 0, side, side], "segmentation": [[]]} for side in (0, 9)]
    assert boxes_of("a.json", coco_file(annotations=entries)) == [[0, 0, 0, 0], [0, 0, 9, 9]]


def test_a_date_is_not_label_studios_prefix():
    places = ["/data/local-files/?d=x/20240101-a.png", "/data/upload/1/20240101-b.png"]
    tasks = [{"data": {"image": place}, "annotations": [{"result": []}]} for place in places]
    file = read_box_file(write("a.json", json.dumps(tasks)))
    assert list(file.by_image) == ["20240101-a.png", "b.png"]


def test_a_yolo_projects_yaml_may_have_any_name():
    photo("d/images/val/a.png", WIDTH, HEIGHT)
    write("d/labels/val/a.txt", lines([[0, *shares(centred(BOX)), 0.1, 0.1, 0.9, 0.9]]))
    write("d/dog-pose.yaml", "val: images/val\nkpt_shape: [2, 2]\nnames: [dog]")
    write("d/compose.yaml", "services: {}")
    dataset = load_dataset(Path("d"), "val", ())
    assert (dataset.classes, dataset.examples[0].boxes.round(6).tolist()) == (("dog",), [BOX])
    (item,) = Sources(["d/images"], None, Path("d/labels"), "yolo").inputs()
    assert item.rows.in_pixels(WIDTH, HEIGHT).round(6).tolist() == [BOX]


@pytest.mark.parametrize(
    "name", ["../../../media/upload/1/a.png", "/media/1/a.png", "C:\\x\\a.png"]
)
def test_a_dataset_finds_images_that_it_names_by_another_machines_paths(name):
    image = photo("d/images/a.png")
    write("d/result.json", json.dumps(coco_file(images=[{"id": 1, "file_name": name}])))
    assert load_dataset(Path("d"), None, ()).photos[0].samefile(image)


def test_an_upload_is_found_under_its_name_with_spaces():
    image = photo("d/my photo (1).png", WIDTH, HEIGHT)
    (entry,) = task(studio_result(RECTANGLE))
    entry["data"]["image"] = "/data/upload/1/b8c2e0a4-my_photo_1.png"
    labels = write("d/tasks.json", json.dumps([entry]))
    assert load_dataset(labels, None, ()).photos == [image]
    (item,) = Sources(["d"], None, labels).inputs()
    assert item.rows.in_pixels(WIDTH, HEIGHT).tolist() == [[0, 0, 50, 50]]


@pytest.mark.parametrize("unknown", ["NA", "nan", "None", "-1.0"])
def test_a_flag_that_is_not_known_is_not_set(unknown):
    rows = rows_of("a.csv", f"x1,y1,x2,y2,ignore\n1,2,30,40,{unknown}\n1,2,30,40,TRUE")
    assert rows.extras == [{}, {"ignore": True}]


def test_a_score_may_be_a_word_in_cvat_and_missing_in_mot():
    box = '<box label="a" xtl="1" ytl="2" xbr="30" ybr="40">'
    xml = cvat_file(cvat_image(f'{box}<attribute name="confidence">high</attribute></box>'))
    assert boxes_of("a.xml", xml) == boxes_of("a.txt", "1,7,2,3,29,38", "mot") == [[1, 2, 30, 40]]
