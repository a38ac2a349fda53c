"""What a program gets from `import roicli`."""

import copy
import io
import pickle
from dataclasses import replace
from pathlib import Path

import classic
import numpy as np
import pytest
import torch
from PIL import Image
from tiny import photo, picture, shapes_dataset, tiny_weights, write
from torch.nn import functional

import roicli
from roicli import Detector, InputError, UsageError
from roicli.files import locked
from roicli.model.spec import BoxCoding
from roicli.model.storage import load_weights, save_weights
from roicli.training.trainer import Trainer

BOXES = [[5.0, 5, 60, 70], [40, 24, 120, 88], [70, 56, 90, 80]]
IMAGES = [picture(128, 96, seed) for seed in (0, 1)]  # at the tiny network's own size


def normalised(images):
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (pixels - mean) / std


def rois_of(*images):
    return torch.tensor([[image, *box] for image in images for box in BOXES])


@pytest.fixture
def detector(tiny):
    return Detector(tiny, precision="fp32", threshold=0.2, device="cpu")


@pytest.mark.parametrize("coding", [BoxCoding(), BoxCoding(inclusive=True, extra_width=1)])
def test_the_plain_model_gives_the_detectors_numbers_for_each_image_of_a_batch(coding):
    weights = tiny_weights()
    save_weights(replace(weights, spec=replace(weights.spec, coding=coding)), Path("w"))
    logits, deltas = roicli.load_model("w")(normalised(IMAGES), rois=rois_of(1, 0))
    exact = Detector("w", precision="fp32", device="cpu")
    expected = [exact.detect(IMAGES[index], BOXES).regions for index in (1, 0)]
    for got, name in ((logits, "logits"), (deltas, "deltas")):
        wanted = np.concatenate([getattr(regions, name) for regions in expected])
        np.testing.assert_allclose(got.detach(), wanted, atol=1e-4)


def test_the_plain_model_detects_as_the_detector_does_before_selection(tiny, detector):
    with torch.no_grad():
        rois, scores, boxes = roicli.load_model(tiny).detect(normalised(IMAGES), count=20)
    for index, result in enumerate(map(detector.detect, IMAGES)):
        own = rois[:, 0] == index
        np.testing.assert_allclose(rois[own, 1:], result.proposals.boxes, atol=0.01)
        np.testing.assert_allclose(scores[own], result.regions.scores, atol=1e-4)
        np.testing.assert_allclose(boxes[own], result.regions.boxes, atol=0.05)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_learns_in_a_plain_loop_and_the_original_stays(tiny, copied, device):
    original = roicli.load_model(tiny).to(device)
    model, inputs = copied(original), (normalised(IMAGES).to(device), rois_of(0, 1).to(device))
    before = original(*inputs)[0]
    torch.testing.assert_close(model(*inputs)[0], before)
    labels = torch.tensor([0, 1, 2, 2, 0, 1], device=device)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(30):
        optimiser.zero_grad()
        functional.cross_entropy(model(*inputs)[0], labels).backward()
        optimiser.step()
    assert model(*inputs)[0].argmax(1).tolist() == labels.tolist() != before.argmax(1).tolist()
    assert not torch.equal(model.backbone.conv1_1.weight, original.backbone.conv1_1.weight)
    torch.testing.assert_close(original(*inputs)[0], before)


@pytest.mark.slow
def test_a_detector_and_its_result_pickle_with_their_options():
    detector = Detector(size=96, threshold=0.01, classes=["person"], max_detections=2)
    image = Path(roicli.__file__).parent / "samples" / "astronaut.jpg"
    expected = detector.detect(image)
    result = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(detector)).detect(image)))
    assert result.detections.labels.tolist() == ["person"] * 2
    assert result.detections.to_dict() == expected.detections.to_dict()
    np.testing.assert_array_equal(result.regions.boxes, expected.regions.boxes)


@pytest.mark.parametrize(
    "given",
    [str, Path.read_bytes, Image.open, lambda path: np.asarray(Image.open(path))],
    ids=["path", "bytes", "PIL", "array"],
)
def test_a_result_plots_its_detections_on_the_whole_image(detector, given):
    path = photo("x.jpg", 480, 360)  # large enough to be decoded at a lower resolution
    result = detector.detect(given(path))
    changed = np.abs(np.asarray(result.plot(), int) - np.asarray(Image.open(path))).max(2) > 8
    assert changed.shape == (360, 480) and 0 < changed.mean() < 0.8
    left, top, right, bottom = result.detections.boxes[0].astype(int)
    assert changed[(top + bottom) // 2, left : left + 3].any()
    assert changed[max(bottom - 3, 0) : bottom + 1, (left + right) // 2].any()
    shown = Image.open(io.BytesIO(result._repr_jpeg_()))
    assert shown.format == "JPEG"
    assert np.abs(np.asarray(shown, int) - np.asarray(result.plot())).mean() < 12


def test_detections_are_columns_like_the_csvs(detect, detector):
    found = detector.detect(photo("x.png")).detections
    ran = detect("x.png", "--format", "csv", "--precision", "fp32", "--device", "cpu")
    header, *rows = (line.split(",") for line in ran.out.splitlines())
    written, columns = dict(zip(header, zip(*rows, strict=True), strict=True)), found.to_dict()
    assert columns.pop("label") == list(written["label"])
    for name, values in columns.items():
        assert values == pytest.approx(list(map(float, written[name])), abs=0.01)
    assert found[:0].to_dict() == {name: [] for name in ("label", *columns)}


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_detect_many_takes_a_frame_buffer_that_is_filled_again(detector, kind, monkeypatch):
    monkeypatch.setattr("roicli.speed.lanes.default_lanes", lambda _: 3)
    frames, buffer = [picture(seed=seed) for seed in range(8)], np.zeros((90, 120, 3), np.uint8)

    def camera():
        for frame in frames:
            buffer[:] = frame
            yield kind(buffer)

    for frame, result in zip(frames, list(detector.detect_many(camera())), strict=True):
        expected = detector.detect(frame)
        np.testing.assert_allclose(result.regions.scores, expected.regions.scores, atol=1e-5)
        assert np.mean(np.asarray(result.plot()) == np.asarray(expected.plot())) > 0.99


def test_detect_many_gives_a_result_for_each_page_in_a_directory(detector):
    photo("d/a.tif", 100, save_all=True, append_images=[picture(80)]), photo("d/b.png", 60)
    assert [result.width for result in detector.detect_many("d")] == [100, 80, 60]


def test_detect_many_takes_a_directory_and_names_what_it_cannot_read(detector, photos):
    assert [result.image for result in detector.detect_many("d")] == [
        Path(name).absolute() for name in photos
    ]
    with pytest.raises(UsageError, match="for one image, use detect"):
        detector.detect_many(photos[0])
    with pytest.raises(InputError, match=r"^image 1: "):
        list(detector.detect_many([picture(), b"text"]))


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("epochs", 0), ("tune_from", "conv9"), ("pool", "max"), ("device", "tpu"), ("size", 5)],
)
def test_trains_errors_name_keywords_in_python_and_flags_on_the_command_line(
    cli, tiny, keyword, value
):
    shapes_dataset("data", train=1, val=0)
    with pytest.raises(UsageError, match=f"^`{keyword}=") as raised:
        roicli.train("data", "w", weights=tiny, **{keyword: value})
    assert "--" not in str(raised.value)
    flag = f"--{keyword.replace('_', '-')}"
    assert flag in cli("train", "data", "-o", "w", "--weights", tiny, flag, value).err


@pytest.mark.slow
def test_convert_takes_lists_and_names_keywords():
    checkpoint = classic.save_torch("bubbliiiing", classic.make_layers("bubbliiiing"))
    with pytest.raises(UsageError, match="`family=`"):
        roicli.convert(checkpoint, "w")
    photo("own/a.png")
    options = {"family": "bubbliiiing", "class_names": ["a", "b", "c"], "calibrate": "own"}
    assert roicli.convert(checkpoint, "w", **options) == Path("w")
    assert load_weights("w").spec.classes[1:] == ("a", "b", "c")


@pytest.mark.parametrize("command", ["train", "convert", "compress", "average"])
def test_weights_replace_no_strangers_file_and_refuse_a_second_run(cli, tiny, monkeypatch, command):
    monkeypatch.setattr("roicli.files._LOCK_SECONDS", 0)
    shapes_dataset("data", train=1, val=0)
    arguments = {
        "train": ("data", "--weights", tiny),
        "convert": (classic.save_torch("jwyang", classic.make_layers("jwyang")),),
        "compress": ("data", "--weights", tiny),
        "average": (tiny, tiny, "--calibrate", "data"),
    }[command]
    theirs = write("theirs.safetensors", "a year's work")
    ran = cli(command, *arguments, "-o", theirs)
    assert ran.code == 2 and "will not be replaced" in ran.err
    assert theirs.read_text() == "a year's work"
    with locked(Path("w")):
        ran = cli(command, *arguments, "-o", "w")
    assert ran.code == 2 and "another run is writing" in ran.err and not Path("w").exists()


def test_train_names_unreadable_images_before_its_first_step(tiny, monkeypatch):
    shapes_dataset("data", train=3, val=1)
    for name in ("001", "003"):
        path = Path(f"data/JPEGImages/{name}.png")
        Image.open(path).convert("RGB").save(path, "JPEG")
        path.write_bytes(path.read_bytes()[:1000])  # its header still gives its size
    monkeypatch.setattr(Trainer, "run", lambda *_: pytest.fail("training began"))
    with pytest.raises(UsageError, match=r"2 images cannot be read.*001\.png.*003\.png"):
        roicli.train("data", "w", weights=tiny, val_split="val")


@pytest.mark.slow
def test_tiled_proposals_are_each_tiles_own_less_those_at_a_cut(tiny):
    image, options = picture(1750, 64), {"precision": "fp32", "device": "cpu"}
    options["max_proposals"] = 100
    found = Detector(tiny, tile=True, size=300, **options).propose(image)
    at_full_size = Detector(tiny, size=600, **options)  # whose cap on the long side is 1000
    expected, offered = [], 0
    for left, is_whole in ((0, lambda box: box[2] < 992), (750, lambda box: box[0] > 8)):
        own = at_full_size.propose(image.crop((left, 0, left + 1000, 64)))
        rows, offered = zip(own.scores, own.boxes, strict=True), offered + len(own.boxes)
        expected += [(s, *(box + (left, 0) * 2)) for s, box in rows if is_whole(box)]
    assert 0 < len(expected) < offered  # some were cut
    whole = Detector(tiny, size=300, **options).propose(image)
    expected += [(s, *box) for s, box in zip(whole.scores, whole.boxes, strict=True)]
    np.testing.assert_allclose(
        np.column_stack([found.scores, found.boxes]), sorted(expected, reverse=True), atol=0.011
    )
