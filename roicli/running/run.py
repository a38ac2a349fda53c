"""Takes inputs through an engine, in order, and keeps count."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from roicli.files import Protected
from roicli.reading.sources import Input, Sources
from roicli.running.side_files import Names, SideFiles
from roicli.running.tasks import SMALL_BOXES, Outcome
from roicli.text import counted
from roicli.writing.journal import Key, record_key
from roicli.writing.terminal import progress, say, warn

Engine = Callable[[Iterable[Input]], Iterator[Outcome]]


@dataclass
class Tally:
    succeeded: int = 0
    failed: int = 0
    resumed: int = 0
    found: int = 0
    seconds: float = 0.0

    def summary(self, noun: str) -> str:
        images = self.succeeded + self.failed
        parts = [counted(images, "image"), counted(self.found, noun)]
        parts += [f"{self.failed:,} failed"] if self.failed else []
        parts += [f"{self.resumed:,} done before"] if self.resumed else []
        return f"{', '.join(parts)} in {self.seconds:.1f} s"


class Run:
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
        self._in_flight: deque[tuple[Input, Names, bool]] = deque()
        self.tally = Tally()

    def lines(self, done: Counter[Key], own_files: bool = False) -> Iterator[bytes]:
        """Each new record (or own file), once that input's side files are written."""
        started, told_of_small_boxes = time.perf_counter(), False
        total = self._sources.image_count
        total = total and len(range(total)[self._shard[0] :: self._shard[1]])
        with progress("Images", total, done.total(), shown=total != 1) as advance:
            for outcome in self._engine(self._to_do(done)):
                item, names, is_new = self._in_flight.popleft()
                self._files.write(item, names, outcome)
                if not is_new:
                    continue
                for warning in outcome.warnings:
                    if not (warning == SMALL_BOXES and told_of_small_boxes):
                        warn(warning)
                    told_of_small_boxes |= warning == SMALL_BOXES
                if outcome.error:
                    say(f"error: {item.name}: {outcome.error}")
                self.tally.failed += bool(outcome.error)
                self.tally.succeeded += not outcome.error
                self.tally.found += outcome.count
                advance()
                yield (outcome.own_file or b"") if own_files else outcome.line
        self.tally.seconds = time.perf_counter() - started

    def _to_do(self, done: Counter[Key]) -> Iterator[Input]:
        index, count = self._shard
        for item in self._sources.inputs(self._shard):
            if self._protected is not None:
                self._protected.add(item.path)
                self._protected.add(item.box_file)
            names = self._files.reserve(item)
            if item.position % count != index:
                continue
            key = record_key(item.name, item.frame.number if item.frame else None)
            is_new = not done[key]
            if not is_new:
                done[key] -= 1
                self.tally.resumed += 1
            if is_new or self._files.lacks(item, names):
                self._in_flight.append((item, names, is_new))
                yield replace(item, path=item.path and item.path.absolute())
