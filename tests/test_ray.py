"""A real Ray on loopback."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from tiny import photo

from roicli.model.storage import load_weights
from roicli.reading.sources import Input
from roicli.running.cluster import _outcomes, keep_ray_private, ray_engine
from roicli.running.tasks import DetectTask, Outcome


@pytest.mark.slow
def test_local_gives_a_plain_runs_records_listens_on_loopback_and_stops(detect, tiny, photos):
    names = [*photos, "missing.jpg"]
    command = [
        sys.executable,
        "-m",
        "roicli",
        "detect",
        "-",
        "--ray",
        "local",
        "--draw",
        "o",
        "--weights",
        tiny,
        "--threshold",
        "0.2",
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=environment
    ) as process:
        process.stdin.write("".join(f"{name}\n" for name in names).encode())
        records = [json.loads(process.stdout.readline()) for _ in names]
        family = [
            psutil.Process(process.pid),
            *psutil.Process(process.pid).children(recursive=True),
        ]
        listening = []
        for member in family:
            with suppress(psutil.NoSuchProcess):  # Ray's helpers come and go
                listening += [c.laddr.ip for c in member.net_connections() if c.status == "LISTEN"]
                assert "dashboard.py" not in " ".join(member.cmdline())
        process.stdin.close()
        assert (process.stdout.read(), process.wait(60)) == (b"", 1)
    assert records == detect(*names).records and Path("o/d/b/x.jpg").exists()
    assert listening and all(
        ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening
    )
    _, alive = psutil.wait_procs(family[1:], 20)
    assert [member for member in alive if member.status() != "zombie"] == []


@pytest.mark.slow
def test_dying_workers_and_a_lost_node_lose_no_record(detect, tiny):
    keep_ray_private()
    from ray.cluster_utils import Cluster

    class Deadly(DetectTask):
        def __call__(self, detector, item):
            mark = item.path.with_suffix(".tried")
            if item.name == "always.jpg" or (item.name == "once.jpg" and not mark.exists()):
                mark.write_text(mark.read_text() + "x" if mark.exists() else "x")
                os._exit(1)
            return DetectTask.__call__(self, detector, item)

    names = ["once.jpg", "always.jpg", *(f"{index}.jpg" for index in range(20))]
    items = [
        Input(name, Path(name), photo(name, seed=seed).absolute())
        for seed, name in enumerate(names)
    ]
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False}
    )
    try:
        second = cluster.add_node(num_cpus=1)
        records, environment = [], dict(os.environ)
        with ray_engine(
            cluster.address, Deadly(), load_weights(tiny), {"device": "cpu", "threshold": 0.2}
        ) as engine:
            for outcome in engine(items):
                records.append(json.loads(outcome.line))
                if len(records) == 5:
                    cluster.remove_node(second, allow_graceful=False)
        assert os.environ == environment
    finally:
        cluster.shutdown()
    expected = detect(*names, "--device", "cpu").records
    assert "worker died" in records[1]["error"] and Path("always.tried").read_text() == "xxx"
    assert records[:1] + records[2:] == expected[:1] + expected[2:]


@pytest.mark.parametrize("listens", [False, True])
def test_an_address_that_does_not_answer_is_an_error(detect, monkeypatch, listens):
    monkeypatch.setattr("roicli.running.cluster._CONNECT_SECONDS", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        ran = detect(photo("x.jpg"), "--ray", f"127.0.0.1:{silent.getsockname()[1]}")
    assert ran.code == 2 and "no Ray head answers" in ran.err


@pytest.mark.slow
@pytest.mark.parametrize("kills", [2, 3])
def test_a_worker_killed_for_memory_is_tried_twice_more(kills):
    keep_ray_private()  # Ray reads its settings when it is first imported
    from ray import exceptions

    submitted = []

    def get(_):
        if len(submitted) <= kills:
            raise exceptions.OutOfMemoryError("killed")
        return Outcome(b"done")

    ray = SimpleNamespace(exceptions=exceptions, get=get)
    (outcome,) = _outcomes(ray, submitted.append, 1, [Input("x.jpg", Path("x.jpg"))])
    assert len(submitted) == 3
    assert outcome.line == b"done" if kills == 2 else "out of memory" in outcome.error
