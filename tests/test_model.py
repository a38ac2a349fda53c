import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from tiny import photo, picture, random_layers, tiny_weights, write
from torch.nn import functional

from roicli import Detector, UsageError
from roicli.model.backbones.vgg16 import CONVS, FEATURE_INDICES, VGG16
from roicli.model.layers import as_module
from roicli.model.normalise import Normalise
from roicli.model.spec import Preprocessing
from roicli.model.storage import load_weights, read_tensors, save_weights, write_tensors
from roicli.model.weights import Factor, digest, multiplied_out
from roicli.speed import threads
from roicli.speed.calibrate import SAMPLES
from roicli.speed.hardware import choose_precision, has_int8, int8_weight_limit
from roicli.speed.int8 import Int8FirstLayer, Int8MaxPool, Quantised

CPU = torch.device("cpu")
BOXES = [[5, 5, 60, 70], [40, 20, 128, 96], [70, 60, 90, 80]]
needs_int8 = pytest.mark.skipif(not has_int8(CPU), reason="no x86 int8 kernels")


def test_fp32_is_torchvisions_vgg16_with_its_roi_pool(tiny, device):
    layers = random_layers()
    vgg = torchvision.models.vgg.make_layers(
        [8 if x != "M" else x for x in torchvision.models.vgg.cfgs["D"][:-1]]
    )
    vgg.load_state_dict(
        {
            f"{index}.{part}": value
            for name, index in FEATURE_INDICES.items()
            for part, value in zip(("weight", "bias"), layers[name], strict=True)
        }
    )
    image = picture(128, 96)
    normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    maps = vgg(normalise(torchvision.transforms.functional.to_tensor(image))[None]).detach()
    pooled = torchvision.ops.roi_pool(maps, [torch.tensor(BOXES).float()], 7, 1 / 16)
    fc6 = functional.linear(pooled.permute(0, 2, 3, 1).flatten(1), *layers["fc6"]).relu()
    fc7 = functional.linear(fc6, *layers["fc7"]).relu()

    scene = Detector(tiny, precision="fp32", device=device).encode(image)
    regions = scene.detect(BOXES).regions
    np.testing.assert_allclose(
        regions.logits, functional.linear(fc7, *layers["cls_score"]), atol=1e-4
    )
    deltas = functional.linear(fc7, *layers["bbox_pred"]).view(3, 3, 4) * torch.tensor(
        [0.1, 0.1, 0.2, 0.2]
    )
    np.testing.assert_allclose(regions.deltas, deltas, atol=1e-4)
    for layer, expected in {"pool5": pooled, "fc6": fc6, "fc7": fc7}.items():
        np.testing.assert_allclose(scene.features(BOXES, layer=layer).features, expected, atol=1e-4)


def test_two_factors_are_their_product():
    generator = torch.Generator().manual_seed(0)
    first, second = (
        Factor(torch.randn(shape, generator=generator), torch.randn(shape[0], generator=generator))
        for shape in ((4, 32), (32, 4))
    )
    factorised = tiny_weights().with_layers({"fc7": (first, second)})
    whole = factorised.with_layers({"fc7": multiplied_out((first, second))})
    results = [
        Detector(weights, precision="fp32").detect(picture(), BOXES).regions.logits
        for weights in (factorised, whole)
    ]
    np.testing.assert_allclose(*results, atol=1e-3)


@pytest.mark.parametrize("ceil", [False, True])
@pytest.mark.parametrize("size", [(6, 8), (7, 5), (2, 3)])
def test_uint8_halving_is_max_pooling(size, ceil):
    maps = torch.randint(256, (1, 4, *size), generator=torch.Generator().manual_seed(0))
    assert torch.equal(
        Int8MaxPool(ceil)(Quantised(maps.to(torch.uint8), 1.0)).float(),
        functional.max_pool2d(maps.float(), 2, ceil_mode=ceil),
    )


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["pool", "align"])
def test_auto_stays_near_fp32_with_the_shipped_weights(pool, device):
    exact, quick = (
        Detector(precision=precision, size=300, pool=pool, device=device).encode(
            SAMPLES / "astronaut.jpg"
        )
        for precision in ("fp32", "auto")
    )
    boxes = exact.propose()
    assert (
        np.abs(exact.detect(boxes).regions.scores - quick.detect(boxes).regions.scores)
        .max(1)
        .mean()
        < 0.03
    )
    for layer in ("pool5", "fc6", "fc7"):
        wanted, got = (scene.features(boxes, layer=layer).features for scene in (exact, quick))
        assert np.linalg.norm(wanted - got) < 0.2 * np.linalg.norm(wanted)


@pytest.mark.slow
@needs_int8
@pytest.mark.parametrize("order", ["rgb", "bgr"])
@pytest.mark.parametrize("kernels", [[(3, 3)], [(3, 1), (1, 3)]])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_the_first_int8_layer_normalises_and_pads_as_the_float_one(order, kernels, dtype):
    torch.manual_seed(0)
    rules = Preprocessing(order, mean=(40.2, 120.0, 200.0), std=(30.0, 60.0, 90.0))
    layer = tuple(Factor(torch.randn(3, 3, *kernel), torch.randn(3)) for kernel in kernels)
    pixels = torch.randint(256, (2, 4, 5, 3)).to(dtype)
    inputs = Normalise(rules)(pixels)
    ranges = [float(as_module(layer[: n + 1])(inputs).abs().max()) for n in range(len(layer))]
    got = Int8FirstLayer(layer, ranges, int8_weight_limit(), rules)(pixels).float()
    torch.testing.assert_close(got, as_module(layer)(inputs).relu(), atol=ranges[-1] / 30, rtol=0)


@needs_int8
def test_int8_does_not_saturate_without_vnni():
    script = """
import torch
from roicli.speed.hardware import int8_weight_limit
from roicli.speed.int8 import Int8Layer, Quantised
from roicli.model.weights import Factor
factors = (Factor(torch.ones(16, 64, 3, 3), torch.zeros(16)),)
layer = Int8Layer(factors, [1.0], int8_weight_limit(), float_output=True)
maps = torch.full((1, 8, 8, 64), 255, dtype=torch.uint8).permute(0, 3, 1, 2)
print(round(float(layer(Quantised(maps, 1.0))[0, 0, 4, 4])))
"""
    ran = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"},
        capture_output=True,
        check=True,
    )
    assert int(ran.stdout) == 255 * 64 * 9


@needs_int8
def test_int8_is_chosen_only_where_it_was_measured_to_agree():
    weights = load_weights()
    assert choose_precision("auto", CPU, weights) == "int8"
    for error in (None, 0.5):
        assert (
            choose_precision(
                "auto", CPU, replace(weights, spec=replace(weights.spec, int8_error=error))
            )
            != "int8"
        )


def test_a_containers_quota_limits_the_threads(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for quota in ("250000 100000", "max 100000"):
        monkeypatch.setattr(threads, "_CPU_QUOTA", write("cpu.max", quota))
        threads._cores_granted.cache_clear()
        chosen.append(threads.allowed_cores())
    threads._cores_granted.cache_clear()
    assert chosen == [3, 8]


@pytest.mark.parametrize("pool", ["pool", "align"])
def test_no_boxes_and_tiny_images_on_the_tuned_path(pool, device):
    detector = Detector(size=32, pool=pool, device=device)
    scene = detector.encode(picture(400, 2))
    assert scene.detect([]).regions.scores.shape == (0, 21)
    assert scene.features([]).features.shape == (0, 4096)
    assert scene.detect([[0, 0, 400, 2]]).regions.scores.sum() == pytest.approx(1)


@pytest.mark.slow
def test_lanes_give_what_one_image_at_a_time_gives(device):
    detector, photos = Detector(size=200, device=device), sorted(SAMPLES.glob("*.jpg")) * 2
    for path, result in zip(photos, detector.detect_many(photos), strict=True):
        # Where the sums' order follows the threads, two proposals that tie may change places.
        gaps = np.abs(result.regions.scores - detector.detect(path).regions.scores).max(1)
        assert (gaps < 1e-4).mean() > 0.97


def test_out_of_memory_shrinks_the_chunk(tiny, monkeypatch):
    detector = Detector(tiny, precision="fp32")
    expected, forward = detector.detect(picture()).regions.logits, detector.model.head.forward

    def scarce(pooled):
        if len(pooled) > 3:
            raise torch.OutOfMemoryError
        return forward(pooled)

    monkeypatch.setattr(detector.model.head, "forward", scarce)
    np.testing.assert_allclose(detector.detect(picture()).regions.logits, expected, atol=1e-5)


def test_weights_survive_storage_in_float_and_int8():
    for weights in (tiny_weights(), tiny_weights().quantised()):
        save_weights(weights, Path("w.safetensors"))
        loaded = load_weights(Path("w.safetensors"))
        assert loaded.spec == weights.spec
        assert digest(*loaded.layers.values()) == digest(*weights.layers.values())
    exact = tiny_weights().layers["fc6"][0].weight
    assert (
        (loaded.layers["fc6"][0].float_weight() - exact).abs()
        <= exact.abs().amax(1, keepdim=True) / 253
    ).all()


def save_backbone(path, seed):
    layers = random_layers(seed=seed)
    keys = {name: f"features.{index}" for name, index in FEATURE_INDICES.items()}
    save_file(
        {
            f"{key}.{part}": layers[name][i]
            for name, key in keys.items()
            for i, part in enumerate(("weight", "bias"))
        },
        path,
    )
    return Path(path)


@pytest.mark.slow
def test_a_borrowed_backbone_is_checked_and_asked_for(cli):
    right, wrong = save_backbone("right.safetensors", 0), save_backbone("wrong.safetensors", 1)
    weights = replace(
        tiny_weights().with_layers(VGG16.pretrained(CONVS, right)), borrowed=frozenset(CONVS)
    )
    save_weights(weights, Path("w.safetensors"))
    assert not any(
        key.startswith("conv") for key in read_tensors(Path("w.safetensors"), "weights")[0]
    )
    command = ("detect", str(photo("x.jpg")), "--weights", "w.safetensors")
    assert cli(*command, "--backbone", right).code == 0
    refused = cli(*command, "--backbone", wrong)
    assert refused.code == 2 and "another VGG16" in refused.err
    offline = subprocess.run(
        [sys.executable, "-m", "roicli", *command],
        env=os.environ | {"HF_HUB_CACHE": "empty"},
        capture_output=True,
        text=True,
    )
    assert (
        offline.returncode == 2
        and offline.stderr.count("\n") == 1
        and "--backbone" in offline.stderr
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, header: tensors.pop("fc7.0.bias"), "fc7.0.bias"),
        (
            lambda tensors, header: tensors.update({"fc7.0.weight": torch.zeros(32, 5)}),
            "fc7 has shape",
        ),
        (lambda tensors, header: header["spec"].update(nms="0.3"), "nms"),
        (lambda tensors, header: header["spec"].update(backbone="resnet"), "newer roicli"),
        (lambda tensors, header: header.update(format_version=3), "newer roicli"),
        (lambda tensors, header: header["spec"].update(classes=[]), "starting point"),
    ],
)
def test_damaged_or_untrained_weights_never_score(tiny, damage, message):
    tensors, header = read_tensors(tiny, "weights")
    damage(tensors, header)
    write_tensors(Path("w.safetensors"), "weights", tensors, header)
    with pytest.raises(UsageError, match=message):
        Detector("w.safetensors")


def test_a_truncated_weights_file_is_named(tiny):
    with pytest.raises(UsageError, match=r"cut\.safetensors: not a whole"):
        Detector(write("cut.safetensors", tiny.read_bytes()[:-100]))


def test_a_half_downloaded_weights_file_is_refused(tiny):
    with pytest.raises(UsageError, match="checksum"):
        Detector(write("half.safetensors", tiny.read_bytes()[:-5000] + bytes(5000)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_loaded_model_does_not_depend_on_its_file(tiny, precision):
    path = write("w.safetensors", tiny.read_bytes())
    detector = Detector(path, precision=precision)
    before = detector.detect(picture(), BOXES).regions.logits
    with path.open("r+b") as stream:
        stream.write(bytes(path.stat().st_size))
    np.testing.assert_array_equal(detector.detect(picture(), BOXES).regions.logits, before)


@pytest.mark.slow
@needs_int8
@pytest.mark.parametrize("kind", ["text", "lines", "one word"])
def test_int8_features_of_print_agree_with_fp32s_as_a_photos_do(kind):
    page, rng = Image.new("RGB", (400, 300), "white"), np.random.default_rng(0)
    pen = ImageDraw.Draw(page)
    for top in range(5, 290, 14):
        if kind == "text":
            pen.text((5, top), "".join(rng.choice(list("region  proposal"), 70)), "black")
        elif kind == "lines":
            pen.line(rng.integers(0, 400, 4).tolist(), "black", 2)
    pen.text((120, 120), "Invoice", "black", font_size=20)
    boxes = [[10, 10, 200, 150], [100, 100, 390, 290], [0, 0, 400, 300]]
    exact, quick = (
        Detector(precision=precision, size=300, device="cpu").features(page, boxes).features
        for precision in ("fp32", "int8")
    )
    # The sample photos are 6 to 19% off, and these pages 24% or more without the float backbone.
    assert np.linalg.norm(exact - quick) < 0.12 * np.linalg.norm(exact)


def test_info_describes_the_weights(cli, tiny):
    assert "cat, dog" in cli("info", tiny).out
    facts = json.loads(cli("info", "--format", "json", "--precision", "fp32").out)
    assert (len(facts["classes"]), facts["precision"], facts["format_version"]) == (21, "fp32", 2)
