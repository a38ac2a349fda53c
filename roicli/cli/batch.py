"""What `detect`, `propose` and `features` share: from parsed options to a finished run."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from roicli.detector import Detector
from roicli.errors import UsageError
from roicli.files import Protected, check_output_file
from roicli.model.spec import Spec
from roicli.model.storage import load_weights, shipped_weights
from roicli.reading.sources import Sources
from roicli.running.run import Engine, Run
from roicli.running.side_files import SideFiles
from roicli.running.tasks import Task
from roicli.text import printable
from roicli.writing.journal import Journal, Render
from roicli.writing.terminal import say, warn


@dataclass(frozen=True)
class Destination:
    """With no `path`, stdout. With no `render`, the JSONL lines themselves."""

    path: Path | None
    format_name: str
    render: Render | None = None
    own_files_to_stdout: bool = False


class Batch:
    def __init__(
        self,
        sources: Sources,
        weights: Path | None,
        backbone: Path | None,
        options: dict[str, Any],
        ray: str | None,
        also_read: Iterable[Path | None] = (),
    ) -> None:
        self._sources, self._options, self._ray = sources, options, ray
        self._weights_file = weights or shipped_weights()
        self._weights = load_weights(weights, backbone)
        # With Ray, this one only checks the options: the workers choose their own devices.
        own: dict[str, Any] = {"device": "cpu", "precision": "auto"} if ray else {}
        self.detector = Detector(self._weights, **options | own)
        self._read = [self._weights_file, backbone, sources.proposals, "/dev/stdin", *also_read]
        self._protected: Protected | None = None
        warn_if_untrained_mode(self.detector.spec, self.detector.pool)

    @property
    def protected(self) -> Protected:
        """Built only for a run that writes files."""
        if self._protected is None:
            self._protected = Protected([*self._read, *(path for path, _ in self._sources.listed)])
        return self._protected

    def run(
        self,
        task: Task,
        destination: Destination,
        files: SideFiles,
        resume: bool,
        shard: tuple[int, int],
        jobs: int | None,
    ) -> int:
        """Returns the exit code."""
        path, journal = destination.path, None
        if path and not _is_stream(path):
            check_output_file(path)
            self.protected.watch(path)
            settings = self._settings(task, destination, shard)
            if files.has_own:  # from another directory, other images would take the same names
                settings["source directory"] = os.path.relpath(self._sources.root, path.parent)
            journal = Journal(path, destination.render, settings, resume)
            if resume and journal.is_finished and self._sources.streamed:
                raise UsageError(
                    f"{path} is finished, and only JSONL can be added to; drop --resume to "
                    "replace it"
                )
        if not (journal and journal.done):
            files.clear_staged()
        with self._engine(task, jobs) as engine:
            run = Run(self._sources, engine, files, self._protected, shard)
            try:
                if journal:
                    _to_journal(run, journal, files)
                else:
                    _to_stream(run, destination)
                    files.finish()
            except BaseException as reason:
                files.abandon(reason)
                raise
        say(run.tally.summary(task.noun))
        if journal and journal.earlier_failures:
            say(f"{journal.earlier_failures:,} had failed before; only a new run tries them again")
        return int(bool(run.tally.failed or (journal and journal.earlier_failures)))

    @contextmanager
    def _engine(self, task: Task, jobs: int | None) -> Iterator[Engine]:
        if self._ray:
            from roicli.running.cluster import ray_engine

            with ray_engine(self._ray, task, self._weights, self._options) as engine:
                yield engine
        else:
            jobs = 1 if self._sources.image_count == 1 else jobs
            yield partial(self.detector.map, partial(task, self.detector), jobs=jobs)

    def _settings(
        self, task: Task, destination: Destination, shard: tuple[int, int]
    ) -> dict[str, Any]:
        """All that decides a record's content."""
        detector, proposals = self.detector, self._sources.proposals
        return {
            "command": task.noun,
            "format": destination.format_name,
            "weights": _file_digest(self._weights_file),
            "proposals": proposals
            and (_file_digest(proposals) if proposals.is_file() else proposals.resolve()),
            "box format": self._sources.box_format,
            # A finished file in another format is made again, which must not lose images.
            "sources": destination.render and self._sources.digest,
            "every": self._sources.every,
            "shard": shard,
            "precision": detector.precision
            if self._options["precision"] == "auto"
            else self._options["precision"],
            "pool": detector.pool,
            "size": detector.preprocessing.short_side,
            "tile": detector.tile,
            "max proposals": detector.max_proposals,
            **asdict(detector.selection),
            **{name: value for name, value in vars(task).items() if name != "draw"},
        }


def warn_if_untrained_mode(spec: Spec, mode: str) -> None:
    trained = spec.pooling.trained_modes
    if mode not in trained:
        warn(
            f"these weights were trained for --pool {', '.join(trained)}; {mode} will be less "
            "accurate"
        )
    elif mode == "keras-resize" and mode != spec.pooling.mode:
        warn(
            f"{mode} cuts boxes to whole cells, so it is far less accurate than {spec.pooling.mode}"
        )


def _is_stream(path: Path) -> bool:
    special = path.exists() and not path.is_file() and not path.is_dir()
    return special or str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))


def _file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def _to_journal(run: Run, journal: Journal, files: SideFiles) -> None:
    for line in run.lines(journal.done):
        journal.append(line)
    if journal.keeps_earlier_output and not (run.tally.succeeded or run.tally.resumed):
        journal.discard()
        files.clear_staged()
        warn("no image succeeded, so the earlier output is kept")
    else:
        files.finish()
        journal.finish()


def _to_stream(run: Run, destination: Destination) -> None:
    pieces: Iterable[bytes] = run.lines(Counter(), destination.own_files_to_stdout)
    if destination.render:
        pieces = destination.render(pieces)
    if destination.path:  # a device or a named pipe
        with destination.path.open("ab", buffering=0) as stream:
            stream.writelines(pieces)
    elif sys.stdout.isatty():  # as text, which the progress bar keeps above itself
        for piece in pieces:
            lines = piece.decode(errors="replace").replace("\r\n", "\n").split("\n")
            print("\n".join(map(printable, lines)), end="")
    else:
        for piece in pieces:
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()


def results_directory(output: Path, sources: Sources, shard: tuple[int, int]) -> Path:
    """Checks a directory that gets a file for each image, and names the journal inside it."""
    proposals = sources.proposals
    if proposals and proposals.is_dir() and output.resolve() == proposals.resolve():
        raise UsageError(
            f"{output} holds the proposals that this run reads; choose another --output"
        )
    return output / (".roicli.jsonl" if shard[1] == 1 else f".roicli-{shard[0]}.jsonl")
