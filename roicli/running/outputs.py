"""What a run is asked to write, and whether it may. No torch, so a mistake is told at once."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from roicli.errors import UsageError
from roicli.files import check_output_file, check_writable, is_device, locked, locked_directory
from roicli.reading.names import is_image_name
from roicli.reading.sources import Sources
from roicli.writing.formats import Format


@dataclass(frozen=True)
class Outputs:
    """`path` is a file, or a directory if the format has a file for each image. Without it, the
    results are handed to the caller. `shard` is (index, count)."""

    format: Format[Any]
    path: Path | None = None
    resume: bool = False
    shard: tuple[int, int] = (0, 1)
    draw: Path | None = None
    crops: Path | None = None
    coco_ids: Path | None = None
    class_map: Mapping[str, str] = field(default_factory=dict)

    @property
    def directory(self) -> Path | None:
        """Where each image's label or feature file goes."""
        return self.path if self.format.image_file else None

    @property
    def file(self) -> Path | None:
        """The regular file that gets the whole run's results. A device or a pipe is none."""
        path = None if self.directory else self.path
        return None if path is None or is_device(path) else path

    @property
    def journal(self) -> Path | None:
        """The file that `resume` goes by."""
        if self.directory is None:
            return self.file
        index, count = self.shard
        return self.directory / (".roicli.jsonl" if count == 1 else f".roicli-{index}.jsonl")

    def check(self, sources: Sources) -> None:
        chosen, directory = f"`format='{self.format.name}'`", self.directory
        if self.path and is_image_name(self.path.name):
            raise UsageError(f"{self.path}: records are text; for a drawn image use `draw=` DIR")
        if self.format.image_file and not self.path and sources.image_count != 1:
            raise UsageError(f"{chosen} writes a file for each image: give a directory with -o")
        if not self.format.holds_frames:
            sources.refuse_frames(f"{chosen} cannot hold video frames or pages; use jsonl or csv")
        if self.class_map and not self.coco_ids:
            raise UsageError("`class_map=` matches classes to those of `coco_ids=`; give both")
        if directory and directory.suffix.lower() == self.format.suffix and not directory.is_dir():
            raise UsageError(f"{directory}: give a directory, which gets a file for each image")
        if directory and sources.proposals and directory.resolve() == sources.proposals.resolve():
            raise UsageError(
                f"{directory} holds the proposals that this run reads; choose another output"
            )
        if self.file:
            check_output_file(self.file)
        for folder in self._directories:
            check_writable(folder)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs away from every output."""
        with ExitStack() as held:
            if self.file:
                held.enter_context(locked(self.file))
            for folder in {folder.resolve(): folder for folder in self._directories}.values():
                held.enter_context(locked_directory(folder, self.shard))
            yield

    @property
    def _directories(self) -> list[Path]:
        return [folder for folder in (self.directory, self.draw, self.crops) if folder]
