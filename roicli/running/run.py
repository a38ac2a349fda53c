"""Takes inputs through an engine, in order, and keeps count."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from roicli import reporting
from roicli.files import Protected
from roicli.reading.sources import Input, Sources
from roicli.running.side_files import OutputNames, SideFiles
from roicli.running.tasks import Outcome
from roicli.text import counted
from roicli.writing.journal import Key, record_key

Engine = Callable[[Iterable[Input]], Iterator[Outcome]]  # does the task: on threads, or on Ray


@dataclass
class Tally:
    """How a run went. `resumed` inputs had their record already; `failed_before` are among them."""

    succeeded: int = 0
    failed: int = 0
    resumed: int = 0
    failed_before: int = 0
    found: int = 0
    seconds: float = 0.0
    unknown_labels: Counter[str] = field(default_factory=Counter)

    @property
    def has_results(self) -> bool:
        return bool(self.succeeded or self.resumed)

    def summary(self, noun: str) -> str:
        images = self.succeeded + self.failed
        parts = [counted(images, "image"), counted(self.found, noun)]
        parts += [f"{self.failed:,} failed"] if self.failed else []
        parts += [f"{self.resumed:,} done before"] if self.resumed else []
        return f"{', '.join(parts)} in {self.seconds:.1f} s"


class Run:
    """One pass over the inputs of a shard."""

    def __init__(
        self,
        sources: Sources,
        engine: Engine,
        files: SideFiles,
        protected: Protected | None,
        shard: tuple[int, int],
    ) -> None:
        self._sources, self._engine, self._files = sources, engine, files
        self._protected, self._shard = protected, shard
        self._in_flight: deque[tuple[Input, OutputNames, bool]] = deque()
        self.tally = Tally()

    def outcomes(
        self, done: Counter[Key] | None = None, failed: Counter[Key] | None = None
    ) -> Iterator[Outcome]:
        """The outcome of each input that is not `done`, once its side files are written."""
        started, advised, done = time.perf_counter(), False, Counter(done)
        total = self._sources.image_count
        total = total and len(range(total)[self._shard[0] :: self._shard[1]])
        with reporting.progress("Images", total, done.total()) as advance:
            for outcome in self._engine(self._to_do(done, failed or Counter())):
                item, names, is_new = self._in_flight.popleft()
                self._files.write(item, names, outcome)
                if outcome.error:
                    reporting.error(f"{item.name}: {outcome.error}")
                    self.tally.failed += 1
                if not is_new:
                    continue
                self._files.note(item, names, bool(outcome.error))
                for warning in outcome.warnings:
                    reporting.warn(warning)
                if outcome.advice and not advised:
                    reporting.warn(outcome.advice)
                    advised = True
                self.tally.succeeded += not outcome.error
                self.tally.found += outcome.count
                self.tally.unknown_labels.update(outcome.unknown_labels)
                if not (total and item.frame and item.frame.number):  # a total counts files
                    advance()
                yield outcome
        self.tally.seconds = time.perf_counter() - started

    def _to_do(self, done: Counter[Key], failed: Counter[Key]) -> Iterator[Input]:
        index, count = self._shard
        for item in self._sources.inputs(self._shard):
            if self._protected is not None:
                self._protected.add(item.path if self._sources.streamed else None)
                self._protected.add(item.box_file)
            names = self._files.reserve(item)
            if item.position % count != index:
                continue
            key = record_key(item.name, item.frame.number if item.frame else None)
            is_new = not done[key]
            if not is_new:
                done[key] -= 1
                self.tally.resumed += 1
                self._files.note(item, names, key in failed)
            if is_new or (key not in failed and self._files.lacks(item, names)):
                self._in_flight.append((item, names, is_new))
                yield replace(item, path=item.path and item.path.absolute())
