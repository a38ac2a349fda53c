"""The same per-image work as Ray tasks. Each worker process keeps one model."""

import logging
import os
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch

from roicli.concurrency import ahead
from roicli.detector import Detector
from roicli.errors import RoicliError, UsageError
from roicli.extras import require
from roicli.model.memory import reuse_freed_memory
from roicli.model.weights import Weights
from roicli.reading.sources import Input
from roicli.running.run import Engine
from roicli.running.tasks import Outcome, Task, failure

_RETRIES = 2
_CONNECT_SECONDS = 10
_worker_model: dict[str, Detector] = {}


@contextmanager
def ray_engine(
    address: str, task: Task, weights: Weights, options: dict[str, Any]
) -> Iterator[Engine]:
    ray = _connect(address)
    try:
        resources = ray.cluster_resources()
        on_gpus = options["device"] != "cpu" and resources.get("GPU", 0) >= 1
        workers = int(resources.get("GPU" if on_gpus else "CPU", 1))
        # Without max_calls=0, Ray would start a new process for each GPU task.
        remote = ray.remote(num_cpus=1, num_gpus=int(on_gpus), max_calls=0, max_retries=_RETRIES)(
            _work
        )
        submit = partial(
            remote.remote, task, [ray.put((weights, options))]
        )  # in a list, Ray passes it unfetched
        yield partial(_outcomes, ray, submit, 4 * workers)
    finally:
        ray.shutdown()


def _outcomes(ray: Any, submit: Any, depth: int, items: Iterable[Input]) -> Iterator[Outcome]:
    errors = ray.exceptions
    for item, pending in ahead(((item, submit(item)) for item in items), depth):
        try:
            answer = ray.get(pending)
        except (errors.WorkerCrashedError, errors.OutOfMemoryError, errors.NodeDiedError):
            answer = failure(item, f"its worker died each of {_RETRIES + 1} times")
        if isinstance(answer, RoicliError):
            raise answer
        yield answer


def _work(task: Task, model: list[Any], item: Input) -> Outcome | RoicliError:
    key = model[0].hex()
    try:
        if key not in _worker_model:
            weights, options = require("ray", "ray").get(model[0])
            reuse_freed_memory()
            torch.set_num_threads(1)
            _worker_model.clear()
            _worker_model[key] = Detector(weights, **options)
        return task(_worker_model[key], item)
    except UsageError as error:
        return error


def keep_ray_private() -> None:
    """Makes a Ray started by this process listen on loopback and contact nothing else."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # works on Linux too
    # With the dashboard off, this server's only job is usage statistics. Even with those off it
    # asks the cloud providers' metadata addresses where it runs, and no option prevents that.
    node = require("ray._private.node", "ray").Node
    if not hasattr(node, "start_api_server"):
        raise UsageError("--ray local cannot keep this version of Ray off the network; use 2.61")
    node.start_api_server = lambda *_, **__: None


def _connect(address: str) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    settings: dict[str, Any] = {}
    if address == "local":
        keep_ray_private()
        settings = {
            "include_dashboard": False,
            "num_cpus": torch.get_num_threads(),
            "_node_ip_address": "127.0.0.1",
        }
    elif address != "auto":
        _check_answers(address)
    ray = require("ray", "ray")
    try:
        with redirect_stdout(sys.stderr):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **settings)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise UsageError(f"--ray {address}: {str(error).splitlines()[0]}") from error
    return ray


def _check_answers(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError(address)
        with socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS) as connection:
            # Ray's head speaks HTTP/2, so it answers this greeting with a settings frame.
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0")
            if connection.recv(4, socket.MSG_WAITALL)[3:] != b"\4":
                raise ConnectionError
    except ValueError:
        raise UsageError(f"--ray {address}: expected local, auto or HOST:PORT") from None
    except OSError:
        raise UsageError(
            f"--ray {address}: no Ray head answers there; see `ray start --head`"
        ) from None
