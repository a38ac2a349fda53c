import base64
import csv
import io
import json
import ntpath
import os
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from tiny import photo, picture, write
from torchvision.datasets import VOCDetection

from roicli import Detector
from roicli.files import portable_path
from roicli.writing import formats
from roicli.writing.tables import table

ODD_NAMES = [
    "图 é/[red]x.jpg",
    "new\nline.jpg",
    "\x1b[31mred\x9b.jpg",
    "=1+1.jpg",
    os.fsdecode(b"caf\xe9.jpg"),
    "a<b>&.jpg",
]


def files_under(root):
    return sorted(
        path.relative_to(root).as_posix() for path in Path(root).rglob("[!.]*") if path.is_file()
    )


@pytest.mark.parametrize(
    ("name", "output", "tolerance"),
    [
        ("jsonl", "o.jsonl", 0),
        ("json", "o.json", 0),
        ("csv", "o.csv", 0),
        ("coco", "o.json", 0.011),
        ("voc", "o", 0.51),
        ("yolo", "o", 0.011),
    ],
)
def test_every_format_reads_back_as_proposals(detect, photos, name, output, tolerance):
    expected = detect("d").records
    assert detect("d", "--format", name, "-o", output).code == 0
    again = detect(
        "d", "-p", output, "--raw", *(["--box-format", "yolo"] if name == "yolo" else [])
    ).records
    for first, second in zip(expected, again, strict=True):
        np.testing.assert_allclose(
            [r["proposal"] for r in second["regions"]],
            [d["box"] for d in first["detections"]],
            atol=tolerance,
        )
        assert [r["source"]["score"] for r in second["regions"]] == [
            d["score"] for d in first["detections"]
        ]


def test_outside_libraries_load_the_formats(detect):
    best = detect(photo("000004.jpg")).record["detections"][0]
    tree = ElementTree.fromstring(detect("000004.jpg", "--format", "voc").out)
    assert VOCDetection.parse_voc_xml(tree)["annotation"]["object"][0]["bndbox"]["xmax"] == str(
        round(best["box"][2])
    )
    rows = np.loadtxt(io.StringIO(detect("000004.jpg", "--format", "yolo").out), ndmin=2)
    assert rows[0, 0] == ["cat", "dog"].index(best["label"])
    assert rows[0, 3] * 120 == pytest.approx(best["box"][2] - best["box"][0], abs=0.02)
    assert (
        float(next(csv.DictReader(io.StringIO(detect("000004.jpg", "--format", "csv").out)))["y2"])
        == best["box"][3]
    )

    truth = {
        "info": {},
        "images": [{"id": 77, "file_name": "000004.jpg"}],
        "annotations": [],
        "categories": [{"id": 17, "name": "cat"}, {"id": 18, "name": "dog"}],
    }
    write("truth.json", json.dumps(truth))
    assert json.loads(detect("000004.jpg", "--format", "coco").out)[0]["image_id"] == 4
    detect("000004.jpg", "--format", "coco", "--coco-ids", "truth.json", "-o", "found.json")
    loaded = COCO("truth.json").loadRes("found.json").anns[1]
    assert (loaded["image_id"], loaded["category_id"]) == (
        77,
        {"cat": 17, "dog": 18}[best["label"]],
    )


def test_csv_lists_an_image_with_nothing_found(detect):
    detect(photo("x.jpg"), "--threshold", 1, "-o", "o.csv")
    assert detect("x.jpg", "-p", "o.csv").record["detections"] == []


def test_drawings_mirror_the_sources(detect, photos):
    photo("d/a/x.bmp")
    for _ in range(2):
        detect("d", "--draw", "drawn")
    assert files_under("drawn") == ["a/x.jpg", "a/x.png", "a/x.png.png", "b/x.jpg", "c.JPG"]
    detect("d/a/x.jpg", "d/b/x.jpg", "--draw", "two")
    assert files_under("two") == ["a/x.jpg", "b/x.jpg"]


def test_a_drawing_changes_the_photo_along_its_boxes_only(detect):
    left, top, right, bottom = map(
        int,
        detect(photo("x.png", 600, 450), "--max-detections", 1, "--draw", "o").record["detections"][
            0
        ]["box"],
    )
    changed = (np.asarray(Image.open("o/x.png")) != np.asarray(picture(600, 450))).any(2)
    assert changed[top:bottom, left + 1].all() and changed[bottom - 1, left:right].all()
    assert changed.mean() < 0.1


@pytest.mark.parametrize("place", ["d", "d/a", "d/drawn"])
def test_drawing_among_the_photos_harms_nothing(detect, photos, place):
    before = {name: Path(name).read_bytes() for name in photos}
    first = detect("d", "--draw", place, "--crops", place).records
    written = files_under("d")
    assert detect("d", "--draw", place, "--crops", place).records == first == detect("d").records
    assert files_under("d") == written
    assert before == {name: Path(name).read_bytes() for name in photos}


def test_pictures_beside_named_files_are_no_inputs_and_old_crops_go(detect):
    photo("d/x.bmp")
    for threshold in (0.2, 1):
        assert (
            len(
                detect(
                    *sorted(Path("d").glob("*.*")),
                    "--draw",
                    "d",
                    "--crops",
                    "d",
                    "--threshold",
                    threshold,
                ).records
            )
            == 1
        )
        assert len(detect("d").records) == 1
    assert files_under("d") == ["x.bmp", "x.roicli.png"]


def test_a_strangers_picture_is_not_overwritten(detect):
    before = photo("out/x.jpg", seed=5).read_bytes()
    detect(photo("x.jpg"), "--draw", "out")
    assert Path("out/x.jpg").read_bytes() == before and files_under("out") == [
        "x.jpg",
        "x.roicli.jpg",
    ]


def test_no_output_replaces_what_the_run_reads(detect, tiny):
    (
        photo("x.jpg"),
        write("b.json", "[[1,1,50,50]]"),
        write("x.proposals.json", "[[1,1,50,50]]"),
        write("p/x.txt", "1 1 50 50"),
    )
    write("broken/x.json", "[[1,1,50,50],]")
    os.symlink("b.json", "link.json")
    before = {name: Path(name).read_bytes() for name in (*files_under("."), tiny)}
    for arguments in (
        ["-p", "b.json", "-o", "link.json"],
        ["-o", "x.proposals.json"],
        ["-p", "broken", "-o", "broken/x.json"],
        ["-o", "x.jpg"],
        ["-o", tiny],
        ["-p", "p", "--format", "yolo", "-o", "p"],
        ["-p", "p/x.txt", "--format", "yolo", "-o", "p"],
    ):
        assert detect("x.jpg", *arguments).code == 2
    assert before == {name: Path(name).read_bytes() for name in before}


def test_odd_names_stay_text(detect):
    for name in ODD_NAMES:
        photo(name)
    ran = detect(*ODD_NAMES, "--draw", "drawn")
    assert (
        [record["image"] for record in ran.records]
        == ODD_NAMES
        == sorted(files_under("drawn"), key=ODD_NAMES.index)
    )
    shown = detect(*ODD_NAMES, "missing\x1b.jpg", "--format", "table")
    assert "[red]x.jpg" in shown.out and "new\\nline.jpg" in shown.out
    assert not set("\x1b\x9b") & set(ran.out + shown.out + shown.err)
    detect(*ODD_NAMES, "--format", "voc", "-o", "voc")
    assert len([ElementTree.parse(path) for path in Path("voc").rglob("*.xml")]) == len(ODD_NAMES)
    detect(*ODD_NAMES[:4], "-o", "o.csv")
    assert "\n'=1+1.jpg," in Path("o.csv").read_text()
    assert detect(*ODD_NAMES[:4], "-p", "o.csv").code == 0


def test_features_keep_a_row_for_each_box(cli, tiny):
    write("b.csv", "10,10,60,50\n500,500,600,600\n30,20,110,80")
    assert cli("features", photo("x.jpg"), "-p", "b.csv", "-o", "f", "--weights", tiny).code == 0
    stored = np.load("f/x.npz")
    assert stored["skipped"].tolist() == [False, True, False] and not stored["features"][1].any()
    expected = Detector(tiny).features("x.jpg", stored["boxes"][[0, 2]]).features
    assert np.array_equal(stored["features"][[0, 2]], expected)

    cli("features", "x.jpg", "-p", "b.csv", "-o", "f.tsv", "--weights", tiny)
    name, width, height, count, boxes, features = Path("f.tsv").read_text().rstrip("\n").split("\t")
    assert (name, width, height, count) == ("x", "120", "90", "3")
    for text, array in ((boxes, stored["boxes"]), (features, stored["features"])):
        assert np.array_equal(
            np.frombuffer(base64.b64decode(text), np.float32).reshape(3, -1), array
        )


def test_features_of_detections(cli, detect, tiny):
    found = detect(photo("x.jpg")).record["detections"]
    cli(
        "features",
        "x.jpg",
        "--detections",
        "--threshold",
        0.2,
        "--layer",
        "pool5",
        "-o",
        "f",
        "--weights",
        tiny,
    )
    stored = np.load("f/x.npz")
    assert stored["labels"].tolist() == [d["label"] for d in found]
    assert stored["features"].shape == (len(found), 8, 7, 7)


def test_features_take_a_dash_for_standard_output(cli, tiny):
    command = ("features", photo("x.png"), "--weights", tiny, "--format", "tsv", "-o")
    assert cli(*command, "x.tsv").code == 0
    assert cli(*command, "-").out == Path("x.tsv").read_text() and not Path("-").exists()


def test_resumed_features_redo_only_what_is_missing(cli, tiny, photos):
    command = ("features", "d", "-o", "f", "--weights", tiny)
    cli(*command)
    assert files_under("f") == ["a/x.npz", "a/x.png.npz", "b/x.npz", "c.npz"]
    Path("f/a/x.png.npz").unlink()
    untouched = Path("f/c.npz").stat().st_ino
    assert cli(*command, "--resume").code == 0
    assert Path("f/a/x.png.npz").exists() and Path("f/c.npz").stat().st_ino == untouched
    assert cli(*command, "--resume", "--layer", "fc6").code == 2


@pytest.fixture
def video():
    with av.open("v.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=120, height=90)
        for seed in range(7):
            container.mux(stream.encode(av.VideoFrame.from_image(picture(seed=seed))))
        container.mux(stream.encode())
    return "v.mp4"


def test_video_gives_a_record_a_frame_and_a_drawn_video(cli, detect, tiny, video):
    records = detect(video, "--every", 3, "--draw", "o").records
    assert [(record["frame"], record["time"]) for record in records] == [(0, 0), (3, 0.3), (6, 0.6)]
    with av.open("o/v.roicli.mp4") as drawn:
        assert [frame.time for frame in drawn.decode(video=0)] == pytest.approx([0, 0.3, 0.6])
    piped = detect(
        "-", stdin=cli("propose", video, "--every", 3, "--weights", tiny).out.encode()
    ).records
    assert [[d["box"] for d in r["detections"]] for r in piped] == [
        [d["box"] for d in r["detections"]] for r in records
    ]


def test_a_resumed_video_is_drawn_whole(detect, video):
    detect(video, "-o", "o.jsonl")
    whole = Path("o.jsonl").read_bytes()
    write("o.jsonl", whole[: len(whole) // 2])
    detect(video, "-o", "o.jsonl", "--resume", "--draw", "o")
    assert Path("o.jsonl").read_bytes() == whole
    with av.open("o/v.roicli.mp4") as drawn:
        assert len(list(drawn.decode(video=0))) == 7


def test_a_playlist_is_not_a_video(detect, video):
    assert (
        "damaged video"
        in detect(write("list.mp4", "ffconcat version 1.0\nfile v.mp4\n")).record["error"]
    )


def test_features_keep_the_users_ids_and_labels(cli, detect, tiny):
    rows = "7,owl,10,10,60,50\n9,,500,500,600,600\n4,émeu,30,20,110,80"
    boxes = write("b.csv", f"id,label,x1,y1,x2,y2\n{rows}")
    command = ("features", photo("x.jpg"), "-p", boxes, "-o", "f", "--weights", tiny)
    cli(*command)
    stored = np.load("f/x.npz")
    assert stored["source_ids"].tolist() == [7, 9, 4]
    assert stored["source_labels"].tolist() == ["owl", "", "émeu"]

    cli(*command, "--detections", "--threshold", 0.2)
    stored, found = np.load("f/x.npz"), detect("x.jpg", "-p", boxes).record["detections"]
    assert len(found) > 1
    assert stored["source_ids"].tolist() == [d["source"]["id"] for d in found]
    assert stored["source_labels"].tolist() == [d["source"]["label"] for d in found]


def test_a_new_label_format_is_one_entry(detect, photos, monkeypatch):
    def tally(result, file_name):
        return f"{file_name} {len(result.detections)}".encode()

    longer = [*formats.DETECTION_FORMATS, formats.Format("tally", ".n", image_file=tally)]
    monkeypatch.setattr(formats, "DETECTION_FORMATS", longer)
    detect("d", "--format", "tally", "-o", "o")
    Path("o/c.n").unlink()
    assert detect("d", "--format", "tally", "-o", "o", "--resume").code == 0
    assert Path("o/c.n").read_text() == f"c.JPG {len(detect('d/c.JPG').record['detections'])}"


def test_the_help_and_the_manual_name_every_format(cli):
    manual = (Path(__file__).parents[1] / "docs/output.md").read_text()
    for entry in formats.DETECTION_FORMATS:
        assert f" {entry.name}" in cli("detect", "--help").out and f"`{entry.name}`" in manual


def test_a_table_lines_up_wide_characters_and_keeps_markup_as_text():
    assert table([("猫猫", 5), ("[b]:dog:", 120)], ("name", "n")).splitlines() == [
        "name        n",
        "猫猫        5",
        "[b]:dog:  120",
    ]


def test_coco_ids_are_never_invented(detect):
    labels = [d["label"] for d in detect(photo("4.jpg")).record["detections"]]
    assert set(labels) == {"cat", "dog"}

    def ids(names, *more):
        categories = [{"id": number, "name": name} for number, name in names.items()]
        truth = {"images": [{"id": 4, "file_name": "4.jpg"}], "categories": categories}
        write("truth.json", json.dumps(truth | {"annotations": []}))
        ran = detect("4.jpg", "--coco-ids", "truth.json", *more)
        return [entry["category_id"] for entry in json.loads(ran.out or "[]")], ran

    found, ran = ids({5: "Dog", 6: "feline"})
    assert found == [5] * labels.count("dog") and f"left out {labels.count('cat')} " in ran.err
    for pair in ("cat=feline", "feline=cat"):
        found, _ = ids({5: "Dog", 6: "feline"}, "--class-map", pair)
        assert found == [{"dog": 5, "cat": 6}[label] for label in labels]
    assert ids({1: "owl"})[1].code == 2


def test_a_long_name_is_cut_between_characters(detect):
    detect(photo("a" + "猫" * 70 + ".jpg"), "--format", "yolo", "-o", "o")
    assert files_under("o") == ["a" + "猫" * 59 + ".txt", "classes.txt"]


def test_a_path_on_another_drive_stays_absolute(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "path", ntpath)
        found = [portable_path(path, "C:/out") for path in ("C:/photos", "D:/photos")]
    assert found == ["..\\photos", "D:\\photos"]


@pytest.mark.parametrize("name", ["found", "found.txt"])
def test_an_output_without_a_formats_suffix_is_jsonl(detect, name):
    expected = detect(photo("a.jpg")).out
    assert detect("a.jpg", "-o", name).code == 0
    assert Path(name).read_text() == expected
