"""Runs the real command and watches it from outside."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

ROICLI = (sys.executable, "-m", "roicli")


@dataclass(frozen=True)
class Moment:
    """When a record arrived, and the command's memory and processor time by then."""

    seconds: float
    megabytes: float
    cpu_seconds: float


@dataclass(frozen=True)
class Watched:
    moments: list[Moment]
    seconds: float
    peak_megabytes: float

    @property
    def ms_per_image(self) -> float:
        """In the running batch: the first quarter, with its start-up, is left out."""
        steady = self.moments[len(self.moments) // 4 - 1 :]
        return 1000 * (steady[-1].seconds - steady[0].seconds) / (len(steady) - 1)


def watch(*arguments: object, stdin: Path | None = None, records: int | None = None) -> Watched:
    """With `records`, hangs up after that many."""
    started, moments = time.perf_counter(), []
    with open(stdin or os.devnull, "rb") as source:
        process = psutil.Popen(
            [*ROICLI, *map(str, arguments)],
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=1 << 20,
        )
    for _ in process.stdout:
        moments.append(
            Moment(
                time.perf_counter() - started,
                process.memory_info().rss / 1e6,
                sum(process.cpu_times()[:2]),
            )
        )
        if len(moments) == records:
            break
    process.stdout.close()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"roicli {' '.join(map(str, arguments))} failed")
    # A child's peak starts from its parent's size, so only a small parent measures it truly.
    return Watched(moments, time.perf_counter() - started, usage.ru_maxrss / 1e3)


def wall_seconds(commands: Sequence[Sequence[object]], repeats: int = 5) -> list[float]:
    """Each command's best time, taking turns so that drift falls on all alike."""

    def once(command: Sequence[object]) -> float:
        started = time.perf_counter()
        subprocess.run(list(map(str, command)), capture_output=True, check=False)
        return time.perf_counter() - started

    rounds = [[once(command) for command in commands] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


def ms_per_call(call: Callable[[], object], count: int, threads: int = 1) -> float:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda _: call(), range(threads)))
        started = time.perf_counter()
        list(pool.map(lambda _: call(), range(count * threads)))
    return 1000 * (time.perf_counter() - started) / (count * threads)


def show(name: str, value: str) -> None:
    print(f"  {name:<58}{value}", flush=True)
