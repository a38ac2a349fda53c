"""roicli as a guest in someone else's process. Each test needs a fresh one."""

import os
import subprocess
import sys
from pathlib import Path

import classic
import pytest
from tiny import picture, shapes_dataset, write

from roicli import Detector
from roicli.speed import memory

LEFT_ALONE = """
import logging, os, random, signal, sys, threading, warnings
import numpy as np, torch
from tiny import picture

def state():
    inherited, cudnn = [], torch.backends.cudnn
    thread = threading.Thread(target=lambda: inherited.append(torch.get_num_threads()))
    thread.start(), thread.join()
    return {
        "environment": dict(os.environ),
        "threads": (torch.get_num_threads(), *inherited, torch.get_num_interop_threads()),
        "torch's seed": torch.get_rng_state().tolist(),
        "NumPy's seed": (np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "random's seed": random.getstate(),
        "warnings": list(warnings.filters),
        "cuDNN": (cudnn.allow_tf32, cudnn.conv.fp32_precision, cudnn.benchmark, cudnn.enabled),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "ctrl-c": signal.getsignal(signal.SIGINT),
        "directory": os.getcwd(),
    }

torch.set_num_threads(os.cpu_count() + 1)  # more than roicli will allow itself
torch.set_grad_enabled(False)
before, (tiny, checkpoint) = state(), sys.argv[1:]
import roicli
detector = roicli.Detector(size=64)
half_way = detector.detect_many([picture()] * 50)
for name, call in {
    "detect": lambda: detector.detect(picture()).regions.boxes,
    "detect_many": lambda: list(detector.detect_many([picture()] * 3)),
    "half way": lambda: next(half_way),
    "abandoned": half_way.close,
    "load_model": lambda: roicli.load_model(tiny),
    "train": lambda: roicli.train("data", "w", weights=tiny, epochs=1, val_split="val"),
    "evaluate": lambda: roicli.evaluate("data", weights="w"),
    "convert": lambda: roicli.convert(checkpoint, "converted", calibrate="data/JPEGImages"),
}.items():
    call()
    changed = [part for part, value in state().items() if value != before[part]]
    assert not changed, f"{name} changed {changed}"
"""

FORKED = """
import multiprocessing, numpy as np, torch
from tiny import picture
from roicli import Detector

torch.set_num_threads(2)
detector = Detector(size=128, device="cpu")

def scores(_):
    image, new = picture(), Detector(size=128, device="cpu")
    results = [detector.detect(image), *detector.detect_many([image] * 2), new.detect(image)]
    return [result.regions.scores for result in results]

expected = scores(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    np.testing.assert_allclose(pool.apply_async(scores, [0]).get(120), expected, atol=1e-4)
"""


def run(script, *arguments):
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    # Spinning threads would crawl where there are more of them than cores.
    settings = {"PYTHONPATH": os.pathsep.join(paths), "OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, write("host.py", script), *arguments]
    # torch has set this one here, which would hide its being set again.
    names = os.environ.keys() - {"TORCHINDUCTOR_CACHE_DIR"}
    settings = {name: os.environ[name] for name in names} | settings
    ran = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran


@pytest.mark.slow
def test_the_library_changes_nothing_and_prints_nothing(tiny):
    shapes_dataset("data", train=2, val=1)
    ran = run(LEFT_ALONE, tiny, classic.save_torch("jwyang", classic.make_layers("jwyang")))
    assert (ran.stdout, ran.stderr) == ("", "")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only there is fork safe")
def test_a_detector_works_after_a_fork():
    run(FORKED)


def test_freed_memory_is_handed_back_as_new_sizes_come_and_only_then(tiny, monkeypatch):
    trims = []
    monkeypatch.setattr(memory, "_is_tuned", False)
    monkeypatch.setattr(memory, "_from_glibc", {"malloc_trim": trims.append}.get)
    memory.make_room_for.cache_clear()
    detector = Detector(tiny, size=32, device="cpu")
    for _ in range(2):
        for width in range(33, 49):
            detector.encode(picture(width, 32))
        assert len(trims) == 8
