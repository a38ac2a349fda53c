import json
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from tiny import photo, shapes_dataset, voc_xml, write

from roicli.errors import UsageError
from roicli.reading.datasets.load import TRAINING_SPLITS, VALIDATION_SPLITS, load_dataset

NAMES = ["blue", "red"]


def load(data, split=None, **options):
    return load_dataset(Path(data), split, TRAINING_SPLITS, **options)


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


def test_labels_as_they_come(caplog):
    photo("d/a.jpg"), photo("d/b.JPG")
    (
        write("d/a.xml", voc_xml([("dog", 0, 0, 500, 50), ("dog", 7, 7, 7, 7)])),
        write("d/b.xml", voc_xml([])),
    )
    assert [example.boxes.tolist() for example in load("d").examples] == [
        [[0, 0, 120, 50]],
        [],
    ]
    assert caplog.messages == ["d/a.xml: row 1 has no area inside the image and is dropped"]


def test_keras_hard_negatives_are_background():
    photo("a.jpg")
    dataset = load(write("list.txt", "a.jpg,1,1,50,50,dog\na.jpg,5,5,60,60,bg\n"))
    assert (dataset.classes, len(dataset.examples[0].boxes)) == (("dog",), 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda: write("voc/Annotations/001.xml", voc_xml([("Red", 1, 1, 9, 9)], 128, 96)),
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


def stems_and_labels(dataset):
    return {e.path.stem: [dataset.classes[n - 1] for n in e.labels] for e in dataset.examples}


def names_in(layouts, *stems):
    return {stem: [item[0] for item in layouts[stem]] for stem in stems or layouts}


@pytest.mark.parametrize("data", ["voc", "coco", "export", "yolo", "keras"])
def test_every_layout_has_all_and_lists_and_either_word_for_val(layouts, data):
    assert stems_and_labels(load(data, "all")) == names_in(layouts)
    assert stems_and_labels(load(data, "Validation")) == names_in(layouts, "003", "004")
    listed = load(data, str(write("ids.txt", "001\n004")))
    assert stems_and_labels(listed) == names_in(layouts, "001", "004")


def test_a_split_is_a_whole_word(layouts):
    Path("keras/train.txt").rename("keras/festival_train_val.txt")
    Path("keras/val.txt").rename("keras/holdoutTest.txt")
    dataset = load_dataset(Path("keras"), None, VALIDATION_SPLITS)
    assert list(stems_and_labels(dataset)) == ["003", "004"]
    shutil.copy("coco/annotations/instances_train2017.json", "coco/annotations/a_val2014.json")
    assert list(stems_and_labels(load("coco", "val2017"))) == ["003", "004"]
    with pytest.raises(UsageError, match="could be a_val2014 or instances_val2017"):
        load("coco", "val")


@pytest.mark.parametrize("project", ["cat", "Cat", "pets"])
def test_roboflows_placeholder_is_no_class(project):
    photo("d/train/a.jpg")
    coco = {
        "images": [{"id": 0, "file_name": "a.jpg"}],
        "categories": [
            {"id": 0, "name": project, "supercategory": "none"},
            {"id": 1, "name": "cat", "supercategory": project},
        ],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [1, 1, 20, 20]}],
    }
    write("d/train/_annotations.coco.json", json.dumps(coco))
    assert (load("d").classes, load("d").category_ids) == (("cat",), (1,))


DOG = "1 0.5 0.5 0.5 0.5"


@pytest.mark.parametrize(
    ("image", "files"),
    [
        ("a.jpg", {"a.txt": DOG, "classes.txt": "cat\ndog"}),
        ("images/a.jpg", {"labels/a.txt": DOG, "classes.txt": "cat\ndog", "notes.json": "{}"}),
        ("obj/a.jpg", {"obj/a.txt": DOG, "obj.names": "cat\ndog", "train.txt": "data/obj/a.jpg"}),
        (
            "images/t/a.jpg",
            {"labels/t/a.txt": DOG, "data.yaml": "train: images\\t\nnames: [cat, dog]"},
        ),
        (
            "images/a.jpg",
            {
                "labels/a.txt": "1 0.25 0.25 0.75 0.25 0.5 0.75",
                "data.yaml": "train: ../images\nnames: [cat, dog]",
                "../images/other.jpg": "",
            },
        ),
        (
            "JPEGImages/day1/a.jpg",
            {
                "Annotations/day1/a.xml": voc_xml([("dog", 31, 23.5, 90, 67.5)]),
                "ImageSets/Main/train.txt": "day1/a",
            },
        ),
        (
            "a.jpg",
            {"l.csv": "name,class,xmin,ymin,xmax,ymax,difficult\na.jpg,dog,30,22.5,90,67.5,FALSE"},
        ),
    ],
)
def test_labelling_tools_exports(image, files):
    photo(f"d/{image}")
    for name, content in files.items():
        write(f"d/{name}", content)
    dataset = load("d")
    assert stems_and_labels(dataset) == {"a": ["dog"]}
    assert dataset.examples[0].boxes.tolist() == [[30, 22.5, 90, 67.5]]
    assert not dataset.examples[0].difficult.any()


@pytest.mark.parametrize(
    ("images", "labels"),
    [("images", "annots"), ("Fotos", "xml files"), (".", "boxes"), ("pics", "."), ("x", "x")],
)
def test_a_voc_set_is_found_whatever_its_folders_are_called(images, labels, caplog):
    photo(f"d/{images}/a.jpg"), photo(f"d/{images}/b.jpg"), write("d/README.txt", "Our 2 photos")
    write(f"d/{labels}/a.xml", voc_xml([("dog", 1, 1, 50, 50)]))
    assert stems_and_labels(load("d")) == {"a": ["dog"]}
    assert "1 image with no label file" in caplog.text


def test_label_files_may_keep_their_images_suffix_and_lie_among_notes():
    for name in ("a.jpg", "a.png"):
        photo(f"d/{name}"), write(f"d/{name}.txt", f"{name[-3:]} 0.9 10 10 50 50")
    write("d/README.txt", "Two photos")
    dataset = load("d")
    assert [(e.path.name, e.labels.tolist()) for e in dataset.examples] == [
        ("a.jpg", [1]),
        ("a.png", [2]),
    ]
    write("d/a.txt", "cat 0.9 10 10 50 50")
    with pytest.raises(UsageError, match="keep one"):
        load("d")


def test_other_files_beside_a_dataset_are_not_its_labels():
    photo("d/pics/box1.jpg"), photo("d/pics/box2.jpg")
    for stem in ("box1", "box2"):
        write(f"d/annots/{stem}.xml", voc_xml([("dog", 1, 1, 50, 50)]))
    write("d/notes.json", '{"year": 2024}'), write("d/list.txt", "box1.jpg\nbox2.jpg")
    book = openpyxl.Workbook()
    book.active.append(["Who labelled what"])
    book.save("d/people.xlsx")
    for split in (None, "list.txt"):
        assert stems_and_labels(load("d", split)) == {"box1": ["dog"], "box2": ["dog"]}


def test_a_dataset_may_lie_in_a_folder_of_its_own():
    photo("d/pets/a.jpg"), write("d/pets/a.txt", DOG), write("d/pets/classes.txt", "cat\ndog")
    assert stems_and_labels(load("d")) == {"a": ["dog"]}


def test_folders_that_fit_equally_well_are_not_chosen_between():
    photo("d/images/a.jpg")
    for folder, name in (("first", "dog"), ("second", "cat")):
        write(f"d/{folder}/a.xml", voc_xml([(name, 1, 1, 50, 50)]))
    with pytest.raises(UsageError, match=r"could be .*first.* or .*second"):
        load("d")
    Path("d/second").rename("d/labels")
    assert load("d").classes == ("cat",)


def test_splits_may_be_folders_within_the_two_folders():
    for name in ("train/a", "val/b"):
        photo(f"d/images/{name}.jpg"), write(f"d/annots/{name}.xml", voc_xml([("x", 1, 1, 9, 9)]))
    assert [path.stem for path in load("d").photos] == ["a"]
    assert [path.stem for path in load("d", "all").photos] == ["a", "b"]


def test_kittis_own_layout():
    write("d/ImageSets/train.txt", "000001\n"), photo("d/testing/image_2/000001.png")
    for stem in ("000001", "000002"):
        photo(f"d/training/image_2/{stem}.png"), photo(f"d/training/image_3/{stem}.png")
        write(f"d/training/calib/{stem}.txt", "P0:" + " 1" * 12)
        write(f"d/training/label_2/{stem}.txt", "Car 0 0 1.5 10 20 50 60 1 1 3 1 1 20 1.5")
    (example,) = load("d").examples
    assert example.path == Path("d/training/image_2/000001.png")
    assert example.boxes.tolist() == [[10, 20, 50, 60]]


def test_yolo_finds_labels_however_spelled_and_counts_the_images_without(caplog):
    write("d/data.yaml", "path: ~\ntrain: images\nval:\ntest: null\nnames: [cat, dog]")
    write("d/labels/im1.jpg.txt", DOG), write("d/labels/IM2.TXT", DOG)
    for number in range(1, 5):
        photo(f"d/images/im{number}.jpg")
    found = stems_and_labels(load("d", "all"))
    assert found == {"im1": ["dog"], "im2": ["dog"], "im3": [], "im4": []}
    (line,) = caplog.messages
    assert line.startswith("2 images with no label file, such as d/images/im3.jpg")
    with pytest.raises(UsageError, match=r"no split called test; it has train$"):
        load("d", "test")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("classes.txt", "cat\ncat\ndog", "classes.txt lists 'cat' twice"),
        ("data.yaml", "train: .\nnames: {0: cat, 1: dog, 1: owl}", "'1' has two entries"),
        ("data.yaml", "train: .\nnames: {1: cat, 2: dog}", "counted from 0"),
        ("data.yaml", "train: .\nnames: [a, b]\nkpt_shape: [3, 3]", "kpt_shape asks for 14"),
    ],
)
def test_a_yolo_set_that_contradicts_itself_is_refused(name, text, message):
    photo("d/a.jpg"), write("d/a.txt", DOG + " .1 .1 .2 .2"), write(f"d/{name}", text)
    with pytest.raises(UsageError, match=message):
        load("d")


def test_labels_in_bare_numbers_take_a_box_format():
    photo("d/images/a.jpg"), write("d/labels/a.txt", DOG)
    with pytest.raises(UsageError, match="box_format='yolo'"):
        load("d")
    assert stems_and_labels(load("d", box_format="yolo")) == {"a": ["1"]}


def test_ignore_flags_are_honoured(cli):
    photo("a.jpg")
    write("truth.csv", "image,class,x1,y1,x2,y2,ignore\na.jpg,x,0,0,40,40,0\na.jpg,x,50,50,90,90,1")
    write(
        "found.csv", "image,class,score,x1,y1,x2,y2\na.jpg,x,.5,0,0,40,40\na.jpg,x,.9,50,50,90,90"
    )
    assert load("truth.csv").examples[0].crowd.tolist() == [False, True]
    report = cli("eval", "truth.csv", "--detections", "found.csv", "--format", "json").record
    assert (report["map50"], report["precision"], report["recall"]) == (1, 1, 1)


@pytest.mark.parametrize("size", [(240, 180), (60, 45), (90, 120)])
def test_labels_for_another_size_are_refused(size):
    photo("d/a.jpg"), write("d/a.xml", voc_xml([("dog", 1, 1, 20, 20)], *size))
    with pytest.raises(UsageError, match="for a {}x{} image, but this one is 120x90".format(*size)):
        load("d")


@pytest.mark.parametrize("folder", [".", "Annotations", "annots"])
def test_images_may_be_missing_where_only_their_sizes_are_needed(folder):
    write(f"d/{folder}/a.xml", voc_xml([("dog", 1, 1, 20, 20)], 64, 48))
    (example,) = load("d", need_images=False).examples
    assert (example.width, example.height, example.boxes.tolist()) == (64, 48, [[0, 0, 20, 20]])
    with pytest.raises(UsageError, match=r"a\.jpg"):
        load("d")


def test_two_names_for_one_image_lose_no_label():
    path = photo("a.jpg").absolute()
    assert (
        len(load(write("l.txt", "a.jpg,1,1,9,9,cat\n./a.jpg,2,2,9,9,cat")).examples[0].boxes) == 2
    )
    with pytest.raises(UsageError, match="are one image"):
        load(write("l.txt", f"a.jpg,1,1,9,9,cat\n{path},2,2,9,9,cat"))


@pytest.mark.parametrize(
    ("data", "header", "image", "number"),
    [
        ("yolo", "image,class", "{:03d}.png".format, NAMES.index),
        ("coco", "image_id,category_id", (47).__add__, {"red": 9, "blue": 4}.get),
        ("coco", "image_id,label", (47).__add__, str),
    ],
)
def test_a_table_of_detections_follows_the_datasets_numbers(
    cli, layouts, data, header, image, number
):
    rows = [
        ",".join(map(str, (image(index), number(name), *box, 0.9)))
        for index in (3, 4)
        for name, *box in layouts[f"{index:03d}"]
    ]
    write("found.csv", "\n".join([f"{header},x1,y1,x2,y2,score", *rows]))
    assert cli("eval", data, "--detections", "found.csv", "--format", "json").record["map50"] == 1


def test_detections_that_cannot_be_what_was_meant_say_so(cli, layouts):
    def scored(first, second, *options):
        rows = f"003.png,1,1,9,9,0.5,{first}\n004.png,1,1,9,9,0.5,{second}"
        found = write("found.csv", f"image,x1,y1,x2,y2,score,class\n{rows}")
        return cli("eval", "voc", "--detections", found, *options).err

    assert "has class 0, but the classes are numbered from 1 to 2" in scored(0, 1)
    assert "has no 'red', and its 'crimson'" in scored("blue", "crimson")
    assert "leave out --threshold" in scored("blue", "red", "--threshold", 0.5)


def test_label_files_of_a_whole_dataset_are_scored(cli, detect, layouts):
    detect("voc", "--format", "voc", "-o", "found")
    for stem, objects in layouts.items():
        assert Path(f"found/JPEGImages/{stem}.xml").exists()
        scored = voc_xml(objects, 128, 96).replace("<bndbox>", "<score>1</score><bndbox>")
        write(f"found/JPEGImages/{stem}.xml", scored)
    assert cli("eval", "voc", "--detections", "found", "--format", "json").record["map50"] == 1


@pytest.mark.parametrize("output", ["yolo/data.yaml", "voc/ImageSets/Main/train.txt"])
def test_weights_never_replace_a_datasets_file(cli, tiny, layouts, output):
    ran = cli("train", Path(output).parts[0], "-o", output, "--weights", tiny, "--epochs", 1)
    assert ran.code == 2 and "is read by this run" in ran.err
