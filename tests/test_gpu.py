"""The GPU's code paths. All but the last test use the pretend device of `pretend.py`."""

import threading
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import tiny_siglip
import torch
import torchvision
from pretend import DEVICE, PretendGpu
from tiny import photo, picture, shapes_dataset, tiny_weights

import roicli
from roicli import Detector, InputError, UsageError, scene
from roicli.choices import POOL_MODES
from roicli.inference import selection
from roicli.model.spec import BoxCoding
from roicli.model.storage import load_weights
from roicli.model.weights import Factor
from roicli.ops.tf32 import without_tf32
from roicli.speed import batches
from roicli.speed.hardware import choose_device, choose_precision
from roicli.training.processes import joined

BOXES = [[5, 5, 60, 70], [40, 20, 120, 90], [500, 500, 600, 600], [70, 60, 90, 80]]
LONG = 20  # seconds; only a test that fails takes them


@pytest.fixture
def gpu(monkeypatch):
    with PretendGpu().plugged_in(monkeypatch) as pretend:
        yield pretend


def on_both(weights=None, **options):
    options = {"precision": "fp32", "threshold": 0.2} | options
    return (Detector(weights or tiny_weights(), device=d, **options) for d in ("cpu", "cuda"))


def assert_same(result, expected):
    assert len(expected.detections)
    np.testing.assert_allclose(result.proposals.boxes, expected.proposals.boxes, atol=0.011)
    np.testing.assert_allclose(result.regions.scores, expected.regions.scores, atol=1e-4)
    for column in ("class_ids", "indices", "scores", "boxes", "deltas"):
        got, wanted = (getattr(each.detections, column) for each in (result, expected))
        np.testing.assert_allclose(got, wanted, atol=0.02 if column == "boxes" else 1e-3)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.numpy(),
        lambda x: np.asarray(x[1:]),
        lambda x: x * 2 + torch.ones(4),
        lambda x: torch.cat([x, torch.ones(4)]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: torch.nn.Linear(4, 1)(x),
    ],
)
def test_the_pretend_device_refuses_what_cuda_does(gpu, mistake):
    with pytest.raises(AssertionError):
        mistake(torch.ones(4, device=DEVICE))


@pytest.mark.parametrize(
    "waiting",
    [
        lambda x: x.cpu(),
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 2]],
        lambda x: x[torch.tensor([0, 2])],
        lambda x: x.new_tensor([1, 2]),
        lambda x: torch.tensor([1, 2], device=x.device),
        lambda x: torch.ones(2).to(x.device),
        lambda x: torchvision.ops.nms(x[None], x[:1], 0.5),
        lambda x: torch.cuda.current_stream().synchronize(),
    ],
)
def test_the_pretend_device_counts_each_kind_of_wait(gpu, waiting):
    values = torch.arange(4.0, device=DEVICE)[torch.arange(4).to(DEVICE, non_blocking=True)] * 2
    assert not gpu.waits
    waiting(values)
    assert len(gpu.waits) == 1


def test_the_pretend_device_sees_a_race_between_streams(gpu):
    values = torch.ones(4, device=DEVICE)
    torch.cuda.set_stream(torch.cuda.Stream(DEVICE))
    with pytest.raises(AssertionError, match="another stream"):
        values.sum()


@pytest.mark.parametrize("boxes", [None, BOXES], ids=["rpn", "given"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"refine": False},
        {"threshold": 0},
        {"nms": 1},
        {"classes": ["dog"], "max_detections": 2},
        *({"pool": mode} for mode in POOL_MODES if mode not in ("pool", "avg")),
    ],
    ids=str,
)
def test_detect_gives_the_cpus_answer_in_three_waits(gpu, options, boxes):
    on_cpu, on_gpu = on_both(**options)
    gpu.waits.clear()
    result = on_gpu.detect(picture(), boxes)
    assert gpu.waits == ["nms", "nms", "download"][bool(boxes) :]
    assert_same(result, on_cpu.detect(picture(), boxes))


@pytest.mark.parametrize(
    "coding", [BoxCoding(inclusive=True, extra_width=1), BoxCoding(whole_cells=True)]
)
def test_converted_models_take_no_more_waits(gpu, coding):
    weights = tiny_weights()
    on_cpu, on_gpu = on_both(replace(weights, spec=replace(weights.spec, coding=coding)))
    gpu.waits.clear()
    result = on_gpu.detect(picture())
    assert len(gpu.waits) == 3
    assert_same(result, on_cpu.detect(picture()))


@pytest.mark.slow
def test_dinov2_gives_the_cpus_answer_in_batches_and_three_waits(gpu, patient, dinov2):
    on_cpu, on_gpu = on_both(**dinov2)
    images = [picture(seed=seed) for seed in range(3)]
    gpu.waits.clear()
    results = all_at_once(on_gpu, images)
    assert len(gpu.waits) == 3 * 4
    for image, result in zip(images, results, strict=True):
        assert_same(result, on_cpu.detect(image))
    half, exact = (each.features(picture(), BOXES) for each in (Detector(**dinov2), on_cpu))
    assert np.linalg.norm(half.features - exact.features) < 0.05 * np.linalg.norm(exact.features)


@pytest.mark.slow
def test_a_prompt_gives_the_cpus_answer_with_no_more_waits(gpu, dinov2):
    siglip = tiny_siglip.save_siglip(Path("siglip"))
    on_cpu, on_gpu = on_both(prompt=["okapi", "cat"], siglip=siglip, threshold=0, **dinov2)
    for ask, waits in ((Detector.detect, 2), (Detector.score, 1)):
        gpu.waits.clear()
        result = ask(on_gpu, picture(), BOXES)
        assert len(gpu.waits) == waits, gpu.waits
        assert_same(result, ask(on_cpu, picture(), BOXES))


@pytest.mark.slow
def test_dinov2_trains_there(gpu, dinov2):
    shapes_dataset("data", train=2, val=1)
    roicli.train("data", "w", epochs=2, val_split="val", **dinov2)
    before, after = (load_weights(name, dinov2["backbone"]) for name in (dinov2["weights"], "w"))
    assert not torch.equal(*(each.layers["bbox_pred"][0].weight for each in (before, after)))


@pytest.mark.parametrize("options", [{"pool": "avg"}, {"tile": True}], ids=str)
def test_options_that_wait_more_often_give_the_cpus_answer(gpu, options):
    assert_same(*(detector.detect(picture(200, 150)) for detector in on_both(**options)))


@pytest.mark.parametrize("few", [10**6, 4], ids=["together", "class by class"])
def test_no_candidate_is_lost_when_they_exceed_their_room(gpu, monkeypatch, few):
    monkeypatch.setattr(scene, "_CANDIDATE_ROOM", 5)
    monkeypatch.setattr(selection, "_FEW_ON_A_GPU", few)
    expected, result = (detector.detect(picture()) for detector in on_both(nms=0.8))
    assert len(expected.detections) > 5
    assert_same(result, expected)


def test_nothing_to_score_and_nothing_found_are_ordinary(gpu):
    _, detector = on_both(threshold=1)
    for boxes in (None, [], BOXES[2:3]):
        assert detector.detect(picture(), boxes).detections.boxes.shape == (0, 4)
    assert detector.features(picture(), []).features.shape == (0, 32)


def test_score_gives_the_cpus_answer_in_one_wait(gpu):
    on_cpu, on_gpu = on_both()
    gpu.waits.clear()
    scored = on_gpu.score(picture(), BOXES)
    assert gpu.waits == ["download"]
    assert_same(scored, on_cpu.score(picture(), BOXES))


@pytest.mark.parametrize("layer", ["fc7", "pool5"])
@pytest.mark.parametrize(("boxes", "waits"), [(None, 3), (BOXES, 1)], ids=["rpn", "given"])
def test_features_are_the_cpus(gpu, layer, boxes, waits):
    on_cpu, on_gpu = on_both()
    gpu.waits.clear()
    found = on_gpu.features(picture(), boxes, layer=layer)
    assert len(gpu.waits) == waits
    expected = on_cpu.features(picture(), boxes, layer=layer)
    np.testing.assert_allclose(found.features, expected.features, atol=1e-4)


@pytest.mark.parametrize("command", ["detect --raw --draw drawn", "propose", "features -o out"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_run_in_lanes_takes_three_waits_an_image(gpu, cli, tiny, photos, command, precision):
    options = ("--weights", tiny, "--precision", precision)
    Detector(tiny, precision=precision)
    to_load = len(gpu.waits)
    gpu.waits.clear()
    assert cli(*command.split(), "d", *options, "--jobs", 3).code == 0
    assert 0 < len(gpu.waits) - to_load <= 3 * len(photos)


def test_explain_runs_there(gpu, cli, tiny):
    ran = cli("explain", photo("x.png"), "--box", "5,5,60,70", "--weights", tiny, "-o", "why.png")
    assert ran.code == 0 and gpu.batches == [1]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [{"tune_from": "none"}, {"hard_examples": True, "pool": "all"}])
def test_training_and_evaluating_give_the_cpus_figures(gpu, tiny, recipe):
    shapes_dataset("data", train=4, val=2)
    options = {"weights": tiny, "epochs": 1, "val_split": "val", "tune_from": "conv5_1"} | recipe
    for device in ("cpu", "cuda"):
        roicli.train("data", device, device=device, precision="fp32", **options)
    assert gpu.conv_precisions == {"ieee"}  # also in the backward pass
    start, *trained = (load_weights(name).layers["fc6"][0] for name in (tiny, "cpu", "cuda"))
    on_cpu, on_gpu = (factor.float_weight() for factor in trained)
    assert (on_gpu - on_cpu).norm() < 0.3 * (on_cpu - start.weight).norm()

    reports = [
        roicli.evaluate("data", weights="cuda", device=device, precision="fp32", jobs=2)
        for device in ("cpu", "cuda")
    ]
    assert reports[0] == reports[1]


@pytest.mark.slow
def test_dinov2_teaches_there(gpu, tiny, dinov2):
    photo("photos/a.png")
    shapes_dataset("data", train=2, val=0)
    roicli.train("data", "teacher", epochs=1, **dinov2)
    more = {"teacher": "teacher", "unlabelled": "photos", "backbone": dinov2["backbone"]}
    roicli.train("data", "w", weights=tiny, epochs=1, batch_size=2, **more)
    before, after = (load_weights(name).quantised().layers["conv3_1"][0] for name in (tiny, "w"))
    assert not torch.equal(before.weight, after.weight)


@pytest.mark.slow
def test_training_in_bf16_resumes_there(gpu, tiny, monkeypatch):
    shapes_dataset("data", train=2, val=1)
    options = {"weights": tiny, "epochs": 2, "val_split": "val"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("roicli.training.fit.note", lambda _: 1 / 0)  # after the first checkpoint
        roicli.train("data", "w", **options)
    roicli.train("data", "w", resume=True, **options)
    assert load_weights("w").spec.history[-1]["tune_from"] == "conv3_1"


@pytest.mark.slow
def test_compress_runs_there(gpu, cli, tiny, photos, monkeypatch):
    for name, value in {
        "_FITTING_SIDE": 48,
        "_IMITATED_SIDE": 48,
        "_HEAD_SIDE": 64,
        "_HEAD_PHOTOS": 8,
    }.items():
        monkeypatch.setattr(f"roicli.speed.compress.{name}", value)
    assert (
        cli("compress", "d", "--weights", tiny, "-o", "w", "--steps", 2, "--rank", "8,4").code == 0
    )
    assert gpu.batches and len(load_weights("w").layers["fc7"]) == 2


def all_at_once(detector, images):
    """Their results, each from a lane of its own."""
    detector.detect(images[0])  # an image waits only if the last one had its size
    ready = threading.Barrier(len(images), timeout=LONG)

    def detect(image):
        ready.wait()
        return detector.detect(image)

    return list(detector.map(detect, images, jobs=len(images)))


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(batches, "_PATIENCE", LONG)


@pytest.mark.parametrize(("room", "sizes"), [(8, [4]), (2, [2, 2]), (0.5, [1, 1, 1, 1])])
def test_a_batch_gives_each_image_its_own_result(gpu, patient, monkeypatch, room, sizes):
    monkeypatch.setattr(batches, "MOST_PIXELS", int(room * 96 * 128))
    on_cpu, on_gpu = on_both()
    images = [picture(120 * zoom, 90 * zoom, seed=zoom) for zoom in (1, 2, 3, 4)]
    gpu.waits.clear()
    results = all_at_once(on_gpu, images)
    assert gpu.batches[1:] == sizes and len(gpu.waits) == 3 * 5
    for image, result in zip(images, results, strict=True):
        assert_same(result, on_cpu.detect(image))


def test_images_of_other_sizes_keep_out_of_a_batch(gpu, patient):
    on_cpu, on_gpu = on_both()
    images = [picture(width, seed=seed) for seed, width in enumerate((120, 100, 120, 100, 140))]
    for image, result in zip(images, all_at_once(on_gpu, images), strict=True):
        assert_same(result, on_cpu.detect(image))


def test_a_batch_that_does_not_fit_is_run_an_image_at_a_time(gpu, patient):
    def scarce(_, inputs):
        if len(inputs[0]) > 1:
            refused.append(len(inputs[0]))
            raise torch.OutOfMemoryError

    (on_cpu, on_gpu), refused = on_both(), []
    on_gpu.model.backbone.register_forward_pre_hook(scarce)
    images = [picture(seed=seed) for seed in range(3)]
    for image, result in zip(images, all_at_once(on_gpu, images), strict=True):
        assert_same(result, on_cpu.detect(image))
    assert refused == [3]


def test_a_request_is_answered_before_the_next_one_comes(gpu, monkeypatch):
    monkeypatch.setattr(batches, "_PATIENCE", 2 * LONG)
    answered = threading.Semaphore(0)

    def requests():
        for image in (picture(), b"no image", picture(), picture()):
            yield image
            assert answered.acquire(timeout=LONG)

    def detect(image):
        try:
            return detector.detect(image)
        except InputError:
            return None

    _, detector = on_both()
    for _ in detector.map(detect, requests(), jobs=4):
        answered.release()
    assert gpu.batches == [1, 1, 1]


def test_lanes_are_ordered_with_what_the_caller_makes_and_reads(gpu):
    _, detector = on_both()
    torch.cuda.set_stream(torch.cuda.Stream(DEVICE))
    base = torch.ones(3, device=DEVICE)
    made_late = (base * number for number in range(6))
    answers = detector.map(lambda values: values + 1, made_late, jobs=3)
    assert [float(values.sum()) for values in answers] == [3, 6, 9, 12, 15, 18]


def scaled(weights, name, gain):
    (factor,) = weights.layers[name]
    return weights.with_layers({name: (Factor(factor.weight * gain, factor.bias),)})


def test_fp16_is_chosen_only_where_the_stored_ranges_fit_it(gpu):
    shipped = load_weights()
    wide = replace(shipped, ranges=shipped.ranges | {"conv3_1": [1.0, 20_000.0]})
    chosen = [choose_precision("auto", DEVICE, each) for each in (shipped, wide, tiny_weights())]
    assert chosen == ["fp16", "bf16", "bf16"]
    gpu.capabilities = [(7, 5)]
    assert choose_precision("auto", DEVICE, wide) == "fp32"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("layer", "call", "boxes"),
    [
        *((layer, "detect", boxes) for layer in ("conv4_1", "fc6") for boxes in (None, BOXES)),
        *((layer, "features", boxes) for layer in ("conv4_1", "fc6") for boxes in (None, BOXES)),
        *((layer, "propose", None) for layer in ("conv4_1", "rpn_conv")),
        ("rpn_conv", "detect", None),
    ],
)
def test_an_overflow_is_an_error(gpu, device, layer, call, boxes):
    weights = scaled(scaled(tiny_weights(), "conv3_1", 1000), layer, 1000)
    ask = {precision: getattr(Detector(weights, device=device, precision=precision), call)
           for precision in ("fp32", "fp16")}  # fmt: skip
    arguments = (picture(), boxes) if boxes else (picture(),)
    ask["fp32"](*arguments)
    with pytest.raises(InputError, match="not finite; try `precision='fp32'`"):
        ask["fp16"](*arguments)


def test_an_overflow_in_one_cell_of_a_large_bin_is_an_error(gpu):
    def spoil(_module, _inputs, maps):
        maps[:, :, 10, 10] = torch.nan

    detector = Detector(tiny_weights(), precision="fp16", size=400)
    detector.model.backbone.register_forward_hook(spoil)
    with pytest.raises(InputError, match="not finite"):
        detector.features(picture(), [[0, 0, 120, 90]])


@pytest.mark.parametrize("part", [0, 1], ids=["logits", "deltas"])
def test_an_overflow_in_the_second_look_alone_is_an_error(gpu, part):
    def spoil(_module, _inputs, scores):
        looks.append(scores)
        if len(looks) == 2:
            scores[part].fill_(torch.nan)

    for detector in on_both():
        looks = []
        detector.model.head.register_forward_hook(spoil)
        with pytest.raises(InputError, match="not finite"):
            detector.detect(picture())


@pytest.mark.parametrize(
    ("capabilities", "built_for", "chosen"),
    [
        ([(8, 9)], ["sm_75", "sm_86"], "cuda:0"),
        ([(12, 0)], ["sm_90", "compute_90"], "cuda:0"),
        ([(12, 1)], ["sm_90", "sm_120"], "cuda:0"),
        ([(9, 4)], ["gfx90a", "gfx942"], "cuda:0"),
        ([(12, 0)], ["sm_80", "sm_90"], "cpu"),
        ([(7, 0)], ["sm_75", "compute_120"], "cpu"),
        ([(6, 1), (8, 0)], ["sm_75", "sm_80"], "cuda:1"),
    ],
)
def test_auto_skips_a_gpu_that_has_no_kernels(gpu, caplog, capabilities, built_for, chosen):
    gpu.capabilities, gpu.built_for = capabilities, built_for
    assert str(choose_device()) == chosen
    if chosen != "cuda:0":
        with pytest.raises(UsageError, match="no kernels for the Pretend GPU"):
            choose_device("cuda")


def test_a_skipped_gpu_costs_one_line(gpu, detect):
    gpu.capabilities = [(7, 0)]
    ran = detect(photo("x.png"))
    assert ran.code == 0 and not gpu.batches
    assert ran.err.count("running on cpu, since this PyTorch has no kernels") == 1


def switches():
    backends = torch.backends
    parts = (backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul)
    return [part.fp32_precision for part in parts]


def test_fp32_is_not_tf32_and_leaves_cudnns_flags_alone(gpu):
    before, (_, detector) = switches(), on_both()
    list(detector.detect_many([picture()] * 6))
    detector.features(picture())
    assert gpu.conv_precisions == {"ieee"} and switches() == before
    assert torch.backends.cudnn.allow_tf32  # raises, as `cudnn.flags()` does, if they disagree


def test_tf32_stays_off_until_the_last_lane_is_done(request):
    torch.backends.cuda.matmul.fp32_precision = "tf32"  # as a host program may have it
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    before, first, second = switches(), without_tf32(), without_tf32()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert switches()[2:] == ["ieee", "ieee"]
    second.__exit__(None, None, None)
    assert switches() == before


@pytest.fixture
def under_torchrun(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)


def test_more_processes_than_gpus_is_one_clear_line(gpu, under_torchrun, cli):
    ran = cli("train", "data", "-o", "w")
    assert ran.code == 2 and ran.err.count("\n") == 1
    assert "2 processes on a machine with 1 GPU;" in ran.err and "--device cpu" in ran.err


def test_each_process_has_its_own_gpu_and_outwaits_a_validation(gpu, under_torchrun, monkeypatch):
    gpu.capabilities *= 2
    started = {}
    for name, stand_in in {
        "init_process_group": lambda backend, timeout: started.update({backend: timeout}),
        "get_rank": lambda: 1,
        "destroy_process_group": started.clear,
    }.items():
        monkeypatch.setattr(torch.distributed, name, stand_in)
    with joined(choose_device()) as device:
        assert device == torch.device("cuda", 1) and started["nccl"] >= timedelta(hours=12)
    assert not started


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_real_gpu_gives_the_cpus_answer_for_each_image_of_a_batch(patient):
    on_cpu, on_gpu = on_both()
    images = [picture(seed=seed) for seed in range(4)]
    for image, result in zip(images, all_at_once(on_gpu, images), strict=True):
        assert_same(result, on_cpu.detect(image))
