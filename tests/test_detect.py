import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import slow
import torch
from PIL import Image
from tiny import photo, picture, tiny_weights, write

from roicli import Detector, InputError, detection_record
from roicli.choices import POOL_MODES
from roicli.model.storage import save_weights
from roicli.speed.calibrate import SAMPLES

ONE, OTHER = [10, 10, 60, 50], [30, 20, 110, 80]


def proposals_by_image(ran):
    return {
        r["image"]: r.get("error") or [x["proposal"] for x in r["regions"]] for r in ran.records
    }


def test_the_shipped_weights_find_the_astronaut_and_the_cat(cli):
    ran = cli("detect", SAMPLES / "astronaut.jpg", SAMPLES / "cat.jpg")
    person, cat = (record["detections"][0] for record in ran.records)
    assert (ran.code, person["label"], cat["label"]) == (0, "person", "cat")
    assert slow.iou(person["box"], [20, 15, 365, 512]) > 0.6


@pytest.mark.parametrize("pool", POOL_MODES)
def test_every_box_follows_from_its_proposal_and_delta(detect, pool):
    ran = detect(photo("x.jpg", 150, 101), "--raw", "--pool", pool)
    record = ran.record
    assert ("trained for --pool pool" in ran.err) == (pool != "pool")
    assert record["proposals"] == "rpn" and record["detections"]
    for found in record["detections"]:
        assert found["proposal"] == record["regions"][found["index"]]["proposal"]
        assert found["box"] == pytest.approx(
            slow.clip(slow.decode(found["proposal"], found["delta"]), 150, 101), abs=0.01
        )
    for region in record["regions"]:
        assert region["scores"] == pytest.approx(
            torch.tensor(region["logits"]).softmax(0).tolist(), abs=1e-4
        )
        assert region["label"] == record["classes"][np.argmax(region["scores"])]
        for delta, box in zip(region["deltas"], region["boxes"], strict=True):
            assert box == pytest.approx(
                slow.clip(slow.decode(region["proposal"], delta), 150, 101), abs=0.01
            )


def test_the_shipped_weights_warn_only_of_the_mode_that_they_serve_poorly(cli):
    photo("x.jpg")
    warned = [
        mode
        for mode in POOL_MODES
        if "warning" in cli("detect", "x.jpg", "--size", 32, "--pool", mode).err
    ]
    assert warned == ["keras-resize"]


def test_without_refining_detections_are_rows_of_the_regions(detect):
    record = detect(photo("x.jpg"), "--raw", "--no-refine").record
    assert record["detections"]
    for found in record["detections"]:
        region, k = record["regions"][found["index"]], record["classes"].index(found["label"])
        assert (found["score"], found["box"], found["delta"]) == (
            region["scores"][k],
            region["boxes"][k],
            region["deltas"][k],
        )


def test_filters_only_remove(detect):
    everything = detect(photo("x.jpg"), "--threshold", 0).record["detections"]
    cut = everything[len(everything) // 2]["score"] - 1e-5
    assert detect("x.jpg", "--threshold", cut).record["detections"] == [
        d for d in everything if d["score"] >= cut
    ]
    assert (
        detect("x.jpg", "--threshold", 0, "--max-detections", 2).record["detections"]
        == everything[:2]
    )
    assert detect("x.jpg", "--threshold", 0, "--classes", "Dog").record["detections"] == [
        d for d in everything if d["label"] == "dog"
    ]
    assert len(detect("x.jpg", "--raw", "--max-proposals", 3).record["regions"]) == 3


def test_the_command_is_the_python_api(detect, tiny, photos):
    detector = Detector(tiny, threshold=0.2)
    results = list(detector.detect_many(photos))
    assert [record["detections"] for record in detect("d").records] == [
        detection_record(r)["detections"] for r in results
    ]
    found = results[0].detections
    assert found[found.labels == "dog"].labels.tolist() == ["dog"] * found.labels.tolist().count(
        "dog"
    )


def test_a_result_does_not_depend_on_the_rest_of_the_run(cli):
    alone = cli("detect", SAMPLES / "cat.jpg", "--raw", "--size", 300).record
    assert cli("detect", SAMPLES, "--raw", "--size", 300).records[1] == alone


def test_boxes_outside_are_clipped_or_skipped_and_keep_their_rows(detect):
    boxes = [
        {"id": "a", "box": [500, 500, 600, 600]},
        {"box": [0, 0, 1e9, 1e9]},
        {"label": "old", "score": 0.25, "box": ONE},
    ]
    ran = detect(photo("x.jpg"), "-p", write("b.json", json.dumps(boxes)), "--raw", "--nms", 1)
    outside, huge, plain = ran.record["regions"]
    assert outside["skipped"] and "scores" not in outside and outside["source"]["id"] == "a"
    assert (huge["proposal"], huge["source"]) == ([0, 0, 120, 90], {"box": [0, 0, 1e9, 1e9]})
    assert plain["source"] == {"label": "old", "score": 0.25}
    assert {found["index"] for found in ran.record["detections"]} == {1, 2}
    assert ran.code == 0 and "skipped 1 box" in ran.err


def test_no_proposals_is_an_empty_result(detect):
    record = detect(photo("x.jpg"), "-p", write("b.json", "[]"), "--raw").record
    assert (record["detections"], record["regions"], record["proposals"]) == ([], [], "b.json")


def test_a_huge_delta_decodes_to_a_finite_box(cli):
    weights = tiny_weights()
    (factor,) = weights.layers["bbox_pred"]
    save_weights(
        weights.with_layers(
            {"bbox_pred": (replace(factor, bias=torch.tensor([0, 0, 500.0, 500] * 3)),)}
        ),
        Path("w"),
    )
    region = cli("detect", photo("x.jpg"), "--weights", "w", "--raw").record["regions"][0]
    assert region["boxes"][1] == [0, 0, 120, 90]


def test_sidecars_are_found_and_the_rest_go_to_the_rpn(detect, photos):
    write("d/b/x.proposals.CSV", "10,10,60,50")
    assert [record["proposals"] for record in detect("d").records] == [
        "rpn",
        "rpn",
        "d/b/x.proposals.CSV",
        "rpn",
    ]


def test_a_directory_of_proposals_mirrors_the_source(detect, photos):
    (
        write("p/a/x.json", json.dumps([ONE])),
        write("p/a/x.png.json", json.dumps([OTHER])),
        write("p/b/x.txt", ""),
    )
    ran = detect("d", "-p", "p", "--raw")
    assert list(proposals_by_image(ran).values()) == [
        [ONE],
        [OTHER],
        [],
        "p: no file of boxes called c.*",
    ]
    assert ran.code == 1


@pytest.mark.parametrize(
    "names",
    [("d/a/x.jpg", "d/b/x.jpg"), ("a\\x.jpg", "B\\X.JPG"), ("/old/a/x.jpg", "/old/b/x.jpg")],
)
def test_a_collection_is_matched_by_path(detect, photos, names):
    found = proposals_by_image(
        detect(
            "d",
            "-p",
            write("p.json", json.dumps(dict(zip(names, ([ONE], [OTHER]), strict=True)))),
            "--raw",
        )
    )
    assert [found[name] for name in photos] == [
        [ONE],
        "p.json has no entry for this image",
        [OTHER],
        "p.json has no entry for this image",
    ]


def test_a_name_that_fits_two_images_is_given_to_neither(detect, photos):
    found = proposals_by_image(
        detect("d", "-p", write("p.json", json.dumps({"x.jpg": [ONE]})), "--raw")
    )
    assert "could mean" in found["d/a/x.jpg"] and "could mean" in found["d/b/x.jpg"]


def test_an_entry_for_an_existing_photo_is_not_lent_to_its_namesake(detect, photos):
    write("d/a/p.json", json.dumps({"x.jpg": [ONE], "x.png": [[1, 2, 3]]}))
    assert "no entry" in detect("d/b", "-p", "d/a/p.json").record["error"]
    good, bad = proposals_by_image(detect("d/a", "-p", "d/a/p.json", "--raw")).values()
    assert good == [ONE] and "rows of 4" in bad


def test_raw_output_with_no_detections_reads_back(detect):
    detect(photo("x.jpg"), "--raw", "--threshold", 1, "-o", "o.jsonl")
    assert detect("x.jpg", "-p", "o.jsonl").record["detections"] == []


def test_coco_results_match_by_number_and_may_omit_images(detect):
    photo("d/000004.jpg"), photo("d/000005.jpg")
    write(
        "p.json",
        json.dumps([{"image_id": 4, "category_id": 1, "bbox": [10, 10, 50, 40], "score": 1}]),
    )
    assert list(proposals_by_image(detect("d", "-p", "p.json", "--raw")).values()) == [[ONE], []]
    wrong = detect("d/000005.jpg", "-p", "p.json")
    assert wrong.code == 2 and "none of its images" in wrong.err


def test_rois_of_several_images_go_by_position(detect, photos):
    write("p.txt", "2 30 20 110 80\n0 10 10 60 50")
    assert list(
        proposals_by_image(detect("d", "-p", "p.txt", "--box-format", "rois", "--raw")).values()
    ) == [[ONE], [], [OTHER], []]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["d", "-p", "one.csv"], "one image's boxes"),
        (["d", "-p", "nowhere.csv"], "no such file"),
        (["d", "--weights", "nowhere"], "no such weights"),
        (["d", "--classes", "cow"], "know no 'cow'"),
        (["d", "--device", "tpu"], "--device"),
        (["d", "--threshold", "nan"], "--threshold"),
        (["d", "--raw", "--format", "csv"], "--raw needs"),
        (["d", "--resume"], "needs -o"),
        (["d", "-o", "d"], "is a directory"),
        (["d", "--draw", "one.csv"], "not a writable directory"),
        (["d", "--format", "voc"], "-o"),
        (["d", "--shard", "4/4"], "0 to N-1"),
        (["d", "--device", "cpu:"], "--device"),
        (["d", "--classes", ","], "no class"),
        (["empty"], "no images"),
    ],
)
def test_usage_errors_are_one_line(detect, photos, arguments, message):
    write("one.csv", "10,10,60,50"), Path("empty").mkdir()
    ran = detect(*arguments)
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert message in ran.err


@pytest.mark.parametrize(
    ("size", "box", "advised"),
    [
        ((1200, 900), "10,10,60,50", True),
        ((1200, 900), "10,10,600,500", False),
        ((1200, 900), "10,10,13,13", False),  # under a cell in a tile too
        ((1200, 900), "0,10,1150,50", False),  # fits no tile
        ((140, 105), "10,10,26,26", False),  # tiles would have the same scale
        ((640, 480), None, False),  # shrunk 5 times, as a phone's photo is at the default size
        ((1920, 1440), None, True),  # 15 times, as 100 megapixels are
    ],
)
def test_tiles_are_advised_once_and_only_where_they_help(detect, size, box, advised):
    for name in "ab":
        photo(f"d/{name}.jpg", *size)
        if box:
            write(f"d/{name}.proposals.csv", box)
    assert detect("d").err.count("--tile") == advised


def test_tiles_are_not_advised_to_one_who_uses_them(detect):
    photo("a.jpg", 400, 300), write("a.proposals.csv", "10,10,40,40")
    assert "--tile" in detect("a.jpg").err and "--tile" not in detect("a.jpg", "--tile").err


def test_a_tile_scores_a_box_as_its_crop_would(tiny):
    image = picture(1750, 1000)  # two tiles, the second from x = 750
    boxes = np.array([[1200, 300, 1400, 500], [0, 0, 1750, 1000], [100, 100, 200, 300]])
    tiled = Detector(tiny, tile=True, size=300, precision="fp32").detect(image, boxes)
    full_size = Detector(tiny, size=1000, precision="fp32")
    expected = [
        full_size.detect(image.crop((750, 0, 1750, 1000)), boxes[:1] - [750, 0, 750, 0]),
        Detector(tiny, size=300, precision="fp32").detect(image, boxes[1:2]),
        full_size.detect(image.crop((0, 0, 1000, 1000)), boxes[2:]),
    ]
    np.testing.assert_allclose(
        tiled.regions.logits, [result.regions.logits[0] for result in expected], atol=1e-4
    )
    np.testing.assert_allclose(
        tiled.regions.boxes[0], expected[0].regions.boxes[0] + [750, 0, 750, 0], atol=0.01
    )


def test_explain_prints_the_numbers_of_detect(cli, detect, tiny):
    ran = cli(
        "explain",
        photo("x.png", 128, 96),
        "--box",
        "16,0,112,48",
        "--weights",
        tiny,
        "-o",
        "why.png",
    )
    region = detect("x.png", "-p", write("b.csv", "16,0,112,48"), "--raw").record["regions"][0]
    assert "bin columns: 1  2  3  4  5  6  7\nbin rows: 0  0-1  1  1-2  2  2-3  3\n" in ran.out
    assert f"dog {region['scores'][2]:.4f}" in ran.out
    assert Path("why.png").read_bytes().startswith(b"\x89PNG")
    assert cli("explain", "x.png", "--box", "1,1,9,9", "--weights", tiny, "-o", "x.png").code == 2


@pytest.mark.parametrize("other", ["a", "{}/a.jpg"])
def test_two_entries_for_one_image_are_an_error(detect, other):
    entries = {"a.jpg": [[1, 1, 50, 50]], other.format(Path.cwd()): [[9, 9, 70, 70]]}
    ran = detect(photo("a.jpg"), "-p", write("p.json", json.dumps(entries)))
    assert "could mean this image" in ran.record["error"]


def test_the_api_takes_torchvisions_output_and_names_what_it_cannot_take(tiny):
    detector = Detector(tiny, device=torch.device("cpu"))
    given = {"boxes": torch.tensor([[1.0, 2, 50, 60]]), "scores": torch.tensor([0.9])}
    result = detector.detect(photo("a.jpg"), given | {"labels": torch.tensor([3])})
    assert result.proposals.extras == [{"label": 3, "score": 0.9}]
    with Image.open("a.jpg") as closed:
        pass
    for image in (None, closed):
        with pytest.raises(InputError, match=r"NumPy array|closed"):
            detector.detect(image)
    with pytest.raises(InputError, match=r"missing\.jpg"):
        list(detector.detect_many(["a.jpg", "missing.jpg"]))
