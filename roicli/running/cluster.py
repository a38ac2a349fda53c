"""The same per-image work as Ray tasks. Each worker process keeps one model."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch

from roicli.concurrency import ahead
from roicli.detector import Detector
from roicli.environment import temporary_environment
from roicli.errors import RoicliError, UsageError
from roicli.extras import require
from roicli.model.weights import Weights
from roicli.reading.sources import Input
from roicli.running.run import Engine
from roicli.running.tasks import Outcome, Task, failure
from roicli.speed.memory import tune_process_memory

_TRIES = 3
_CONNECT_SECONDS = 10
_worker_model: dict[str, Detector] = {}


@contextmanager
def ray_engine(
    address: str, task: Task, weights: Weights, options: dict[str, Any]
) -> Iterator[Engine]:
    with _connected(address) as ray:
        resources = ray.cluster_resources()
        on_gpus = options["device"] != "cpu" and resources.get("GPU", 0) >= 1
        workers = int(resources.get("GPU" if on_gpus else "CPU", 1))
        # Without max_calls=0, Ray would start a new process for each GPU task. With any retries
        # of its own, it would retry for ever a task that it kills for lack of memory.
        remote = ray.remote(num_cpus=1, num_gpus=int(on_gpus), max_calls=0, max_retries=0)(_work)
        model = [ray.put((weights, options))]  # in a list, Ray passes it unfetched
        submit = partial(remote.remote, task, model)
        yield partial(_outcomes, ray, submit, 4 * workers)


def _outcomes(ray: Any, submit: Any, depth: int, items: Iterable[Input]) -> Iterator[Outcome]:
    for item, pending in ahead(((item, submit(item)) for item in items), depth):
        answer = _answer(ray, submit, item, pending)
        if isinstance(answer, RoicliError):
            raise answer
        yield answer


def _answer(ray: Any, submit: Any, item: Input, pending: Any) -> Outcome | RoicliError:
    """Waits for a submitted input, and submits it again if its worker or its answer is lost."""
    errors = ray.exceptions
    for attempt in range(_TRIES):
        try:
            answer: Outcome | RoicliError = ray.get(submit(item) if attempt else pending)
            return answer
        except errors.OutOfMemoryError:
            cause = "; the last one ran out of memory, so lower `size=`"
        except (errors.WorkerCrashedError, errors.NodeDiedError, errors.ObjectLostError):
            cause = ""
    return failure(item, f"its worker died each of {_TRIES} times{cause}")


def _work(task: Task, model: list[Any], item: Input) -> Outcome | RoicliError:
    key = model[0].hex()
    try:
        if key not in _worker_model:
            weights, options = require("ray", "ray").get(model[0])
            tune_process_memory()
            torch.set_num_threads(1)
            _worker_model.clear()
            _worker_model[key] = Detector(weights, **options)
        return task(_worker_model[key], item)
    except UsageError as error:
        return error


def keep_ray_private() -> Callable[[], None]:
    """Makes a Ray started by this process listen on loopback and contact nothing else.

    Returns a function that takes the patch out of Ray again.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # works on Linux too
    # With the dashboard off, this server's only job is usage statistics. Even with those off it
    # asks the cloud providers' metadata addresses where it runs, and no option prevents that.
    node = require("ray._private.node", "ray").Node
    if not hasattr(node, "start_api_server"):
        raise UsageError("`ray='local'` cannot keep this version of Ray off the network; use 2.61")
    undo = partial(setattr, node, "start_api_server", node.start_api_server)
    node.start_api_server = lambda *_, **__: None
    return undo


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    with temporary_environment(RAY_USAGE_STATS_ENABLED="0"), ExitStack() as on_exit:
        settings: dict[str, Any] = {}
        if address == "local":
            on_exit.callback(keep_ray_private())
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
            raise UsageError(f"`ray={address!r}`: {str(error).splitlines()[0]}") from error
        on_exit.callback(ray.shutdown)
        yield ray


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
        raise UsageError(f"`ray={address!r}`: expected local, auto or HOST:PORT") from None
    except OSError:
        raise UsageError(
            f"`ray={address!r}`: no Ray head answers there; see `ray start --head`"
        ) from None
