"""ONNX Runtime, running an exported file, must answer as `Detector` does in fp32."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import classic
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from tiny import picture, tiny_weights, write

import roicli
from roicli import Detector
from roicli.exporting.resizing import scale_pixels
from roicli.model.resizing import scale_photo
from roicli.model.spec import Preprocessing
from roicli.model.storage import save_weights
from roicli.reading.images import read_image
from roicli.speed.calibrate import SAMPLES

ROOT = Path(__file__).parents[1]
BOXES = np.array([[11.0, 7, 190, 120], [100, 60, 333, 211], [0, 0, 333, 211], [200, 150, 231, 170]])
# Wide, tall, square, capped by its long side, a sliver and a single pixel.
SHAPES = [(120, 90), (200, 333), (96, 96), (640, 200), (900, 3), (1, 1)]
slow = pytest.mark.slow


class Exported:
    """A checked ONNX file, beside the detector that it should imitate."""

    def __init__(self, path, weights=None, whole=False, **options):
        self.path = roicli.export(path, weights=weights, whole=whole, **options)
        onnx.checker.check_model(self.path, full_check=True)
        self.session = onnxruntime.InferenceSession(self.path)
        stored = self.session.get_modelmeta().custom_metadata_map
        self.notes = {name: json.loads(text) for name, text in stored.items()}
        self.detector = Detector(weights, precision="fp32", device="cpu", **options)
        assert tuple(self.notes["classes"]) == self.detector.classes

    def same_detections(self, image):
        """Returns how many there are."""
        pixels = np.asarray(image)
        boxes, scores, labels = self.session.run(None, {"image": pixels})
        expected = self.detector.detect(pixels).detections
        assert (boxes.dtype, scores.dtype, labels.dtype) == (np.float32, np.float32, np.int64)
        np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
        assert boxes.shape == expected.boxes.shape
        # Detections of almost equal score may change places.
        for box, label in zip(expected.boxes, expected.class_ids, strict=True):
            assert np.abs(boxes[labels == label] - box).max(1).min() < 0.05
        return len(boxes)

    def same_regions(self, image, boxes):
        detector, rules = self.detector, self.notes["preprocessing"]
        scaled = scale_photo(detector.read(image), detector.preprocessing, detector.stride)
        pixels = scaled.pixels.numpy()[..., :: -1 if rules["channel_order"] == "bgr" else 1]
        normalised = np.float32((pixels - rules["mean"]) / rules["std"])
        feed, scale = {"image": normalised.transpose(2, 0, 1)[None]}, np.tile(scaled.scale, 2)
        if self.session.get_overridable_initializers() and scaled.scale != (1, 1):
            feed["geometry"], scale = np.float32([*scaled.scale, *scaled.photo_hw[::-1]]), 1
        feed["proposals"] = np.float32(boxes * scale)
        scores, deltas, decoded = self.session.run(["scores", "deltas", "boxes"], feed)
        expected = detector.detect(image, boxes).regions
        np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
        np.testing.assert_allclose(deltas, expected.deltas, atol=1e-3)
        np.testing.assert_allclose(decoded / scale, expected.boxes, atol=0.02)

    def same_regions_at_any_size(self):
        self.same_regions(picture(400, 301), BOXES)
        self.same_regions(picture(340, 500), BOXES[:1])
        self.same_regions(picture(400, 301), BOXES[:0])


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return Exported(tmp_path_factory.mktemp("onnx") / "detector.onnx", whole=True)


def converted(family):
    checkpoint = classic.FAMILIES[family][0](family, classic.make_layers(family))
    roicli.convert(checkpoint, "w", family=family)
    return "w"


@pytest.mark.parametrize("rule", ["antialiased", "pillow-cubic", "opencv-linear", "skimage-linear"])
def test_the_graphs_resizing_gives_the_detectors_pixels(rule):
    rng, rules = np.random.default_rng(0), Preprocessing(short_side=96, resize=rule)
    for hw in [(96, 128), (48, 64), (2, 900), (1, 1), (1500, 1100), *rng.integers(20, 400, (8, 2))]:
        noise = rng.integers(0, 256, (*hw, 3), np.uint8)
        pixels, scale = scale_pixels(torch.from_numpy(noise), rules, 16)
        expected = scale_photo(read_image(noise), rules, 16)
        np.testing.assert_allclose(pixels.float(), expected.pixels.float(), atol=0.03)
        assert tuple(scale.tolist()) == expected.scale


@slow
def test_the_whole_shipped_model_gives_detects_detections(shipped):
    cat, astronaut = (Image.open(SAMPLES / name) for name in ("cat.jpg", "astronaut.jpg"))
    assert shipped.same_detections(cat)
    assert shipped.same_detections(astronaut.crop((20, 0, 380, 512)))
    assert shipped.same_detections(cat.resize((1900, 1000)))
    assert shipped.same_detections(Image.new("RGB", (700, 50), "white")) == 0


@slow
def test_the_manuals_example_runs_without_torch(shipped):
    page = (ROOT / "docs/deploying.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    shutil.copy(shipped.path, "detector.onnx")
    shutil.copy(SAMPLES / "cat.jpg", "cat.jpg")
    barred = "import sys; sys.modules.update(torch=None, roicli=None, onnx=None)\n"
    printed = subprocess.check_output([sys.executable, "-c", barred + example], text=True)
    assert printed.startswith("cat ") and len(example.splitlines()) <= 10


@slow
def test_the_file_declares_its_interface_and_nothing_about_this_machine(shipped):
    model, content = onnx.load(shipped.path), shipped.path.read_bytes()
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
    ends = (*shipped.session.get_inputs(), *shipped.session.get_outputs())
    assert {end.name: end.shape for end in ends} == {
        "image": ["height", "width", 3],
        "boxes": ["detections", 4],
        "scores": ["detections"],
        "labels": ["detections"],
    }
    assert shipped.notes["selection"]["threshold"] == 0.5
    for private in (str(ROOT), sys.prefix, '.py"', "pkg.torch", "stack_trace"):
        assert private.encode() not in content


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"threshold": 0, "max_proposals": 1000, "size": 200, "pool": "align"},
        {"threshold": 0.2, "nms": 0.6, "refine": False, "classes": ["dog"], "max_detections": 7},
    ],
)
def test_the_whole_graph_follows_detects_options(tiny, options):
    exported = Exported("m.onnx", tiny, whole=True, **options)
    counts = [exported.same_detections(picture(*shape)) for shape in SHAPES[:-1]]
    assert max(counts) == 7 if "max_detections" in options else max(counts) > 100


@slow
def test_a_photo_with_no_proposals_has_no_detections():
    weights = tiny_weights()
    demanding = replace(weights.spec, rpn=replace(weights.spec.rpn, min_size=30))
    save_weights(replace(weights, spec=demanding), Path("w"))
    exported = Exported("m.onnx", "w", whole=True, threshold=0.2)
    counts = [exported.same_detections(picture(*shape)) for shape in SHAPES]
    assert not len(exported.detector.propose(picture(900, 3)).boxes)
    assert counts[0] and not counts[4]


@slow
@pytest.mark.parametrize(
    "family", ["py-faster-rcnn", "ruotianluo-crop", "chenyuntc", "bubbliiiing"]
)
def test_a_whole_converted_model_gives_detects_detections(family):
    exported = Exported("m.onnx", converted(family), whole=True, threshold=0.1, size=200)
    assert all(exported.same_detections(picture(*shape)) for shape in SHAPES[:4])


@slow
@pytest.mark.parametrize("pool", ["align", "crop"])
def test_the_second_stage_gives_every_regions_numbers(tiny, pool):
    exported = Exported("m.onnx", tiny, pool=pool)
    exported.same_regions_at_any_size()
    assert exported.notes["pool"] == pool and len(exported.notes) == 3


@slow
@pytest.mark.parametrize("family", ["fast-rcnn", "ruotianluo", "bubbliiiing"])
def test_a_converted_second_stage_gives_every_regions_numbers(family):
    exported = Exported("m.onnx", converted(family))
    exported.same_regions_at_any_size()
    exported.same_regions(picture(700, 600), BOXES)  # not scaled, so it needs no `geometry`


@slow
def test_the_whole_dinov2_graph_gives_detects_detections(dinov2):
    exported = Exported("m.onnx", **dinov2, whole=True, threshold=0.2)
    counts = [exported.same_detections(picture(*shape)) for shape in SHAPES[:-1]]
    assert all(counts[:4])


@slow
def test_dinov2s_second_stage_gives_every_regions_numbers(dinov2):
    Exported("m.onnx", **dinov2).same_regions_at_any_size()


@slow
def test_exporting_prints_nothing_and_leaves_the_process_as_it_was(tiny):
    program = f"""
import os, torch
from roicli import export

backends = torch.backends
backends.cudnn.rnn.fp32_precision = "ieee"  # with this, torch's exporter refuses to start
before = dict(os.environ), torch.get_rng_state().tolist()
export("m.onnx", weights={str(tiny)!r})
assert before == (dict(os.environ), torch.get_rng_state().tolist())
backends.fp32_precision = "ieee"
assert backends.cudnn.conv.fp32_precision == "ieee"  # it still follows the switch above it
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")


@slow
def test_only_an_earlier_export_is_replaced(cli, tiny):
    def made_by(producer):
        return onnx.ModelProto(ir_version=8, producer_name=producer).SerializeToString()

    for content in (b"my notes\n", made_by("pytorch"), tiny.read_bytes()):
        ran = cli("export", "--weights", tiny, "-o", write("m.onnx", content))
        assert ran.code == 2 and "will not be replaced" in ran.err
        assert Path("m.onnx").read_bytes() == content
    ran = cli("export", "--weights", tiny, "-o", write("m.onnx", made_by("roicli")))
    assert (ran.code, ran.out, ran.err) == (0, "", "wrote m.onnx\n")
    assert onnx.load("m.onnx").producer_name == "roicli" and onnx.load("m.onnx").graph.node


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pool", "keras-max"], "no standard ONNX operator"),
        (["--threshold", "0.3"], "--threshold needs --whole"),
        (["--whole", "--classes", "cat,zebra"], "know no 'zebra'"),
    ],
)
def test_what_cannot_be_exported_is_refused(cli, tiny, arguments, message):
    ran = cli("export", "-o", "m.onnx", "--weights", tiny, *arguments)
    assert ran.code == 2 and message in ran.err and not Path("m.onnx").exists()


def test_a_fast_rcnn_has_no_whole_graph(cli):
    ran = cli("export", "--whole", "-o", "m.onnx", "--weights", converted("fast-rcnn"))
    assert ran.code == 2 and "no RPN" in ran.err
