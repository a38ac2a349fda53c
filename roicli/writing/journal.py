"""The records of a run that writes to `-o`, kept so that an interrupted run can go on.

Records grow in the output itself when that is a new JSONL file. Otherwise they grow in a hidden
file, and the output is replaced only at the end. Beside either lie the run's settings.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from roicli.errors import UsageError
from roicli.files import replacing

Key = tuple[str, int | None]
Render = Callable[[Iterable[bytes]], Iterable[bytes]]
_DIRECTORY = "working directory"  # from the output's, so that the two can be moved together


def record_key(image: str, frame: int | None) -> Key:
    """The same for any way of writing the image's path."""
    return os.path.abspath(image), frame


class Journal:
    """`render` makes the output from the lines; with None, they are the output.

    A rendered output that `is_finished` has no lines left, so going on means making it again.
    """

    def __init__(
        self, output: Path, render: Render | None, settings: dict[str, Any], resume: bool
    ) -> None:
        self._output, self._render = output.resolve(), render
        self._settings = json.loads(json.dumps(settings, default=str))
        self._partial = self._output.with_name(f".{self._output.name.lstrip('.')}.partial")
        self._directory = os.path.relpath(Path.cwd(), self._output.parent)
        self._stream: BinaryIO | None = None
        self.done: Counter[Key] = Counter()
        self.earlier_failures = 0
        self._kept_bytes = 0
        unfinished = resume and self._partial.exists()
        self.replaces_output = self._output.exists() and self._output.stat().st_size > 0
        self.is_finished = bool(render) and self.replaces_output and not unfinished
        in_place = render is None and not unfinished and (resume or not self.replaces_output)
        self._path = self._output if in_place else self._partial
        if unfinished or (resume and self.replaces_output):
            stored = self._checked_settings(self._partial if unfinished else self._output)
            if self._path.exists():
                self._read_done(stored.get(_DIRECTORY, self._directory))

    def append(self, line: bytes) -> None:
        stream = self._open()
        stream.write(line)
        stream.flush()

    def finish(self) -> None:
        self._open().close()
        if self._path == self._output:
            return
        if self._render:
            with replacing(self._output) as temporary, temporary.open("wb") as stream:
                stream.writelines(self._render(self._lines()))
                self._keep_permissions(temporary)
            self._partial.unlink()
        else:
            self._keep_permissions(self._partial)
            os.replace(self._partial, self._output)
        os.replace(_settings_file(self._partial), _settings_file(self._output))

    def discard(self) -> None:
        if self._stream:
            self._stream.close()
        self._remove_partial()

    @property
    def keeps_earlier_output(self) -> bool:
        return self.replaces_output and self._path != self._output

    def _keep_permissions(self, replacement: Path) -> None:
        if self._output.exists():
            replacement.chmod(self._output.stat().st_mode)

    def _remove_partial(self) -> None:
        self._partial.unlink(missing_ok=True)
        _settings_file(self._partial).unlink(missing_ok=True)

    def _open(self) -> BinaryIO:
        """Opened late, so that a run that fails before its first record leaves nothing."""
        if self._stream is None:
            if not self._kept_bytes:
                self._remove_partial()
            with replacing(_settings_file(self._path)) as temporary:
                temporary.write_text(json.dumps(self._settings | {_DIRECTORY: self._directory}))
            self._stream = self._path.open("ab")
            self._stream.truncate(self._kept_bytes)
            self._keep_permissions(self._path)
        return self._stream

    def _lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as stream:
            yield from stream

    def _checked_settings(self, results: Path) -> dict[str, Any]:
        try:
            stored = dict(json.loads(_settings_file(results).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise UsageError(
                f"{self._output}: nothing says how it was made ({_settings_file(results).name} is "
                "missing); run without --resume to start again"
            ) from None
        if changed := [name for name, value in self._settings.items() if stored.get(name) != value]:
            details = ", ".join(
                f"{name} was {stored.get(name)}, now {self._settings[name]}" for name in changed
            )
            raise UsageError(
                f"{self._output} was made with other settings ({details}); drop --resume to start "
                "again"
            )
        return stored

    def _read_done(self, directory: str) -> None:
        """A last line that was cut short is dropped, and its image done again."""
        for number, line in enumerate(self._lines(), start=1):
            if not line.endswith(b"\n"):
                break
            try:
                record = json.loads(line)
                self.done[record_key(record["image"], record.get("frame"))] += 1
            except (ValueError, KeyError, TypeError):
                raise UsageError(
                    f"{self._path}: line {number} is not a record; remove that line"
                ) from None
            if directory != self._directory and not os.path.isabs(record["image"]):
                earlier = os.path.normpath(self._output.parent / directory)
                raise UsageError(f"{self._output} names its images from {earlier}; resume there")
            self.earlier_failures += "error" in record
            self._kept_bytes += len(line)


def _settings_file(results: Path) -> Path:
    return results.with_name(f".{results.name.lstrip('.')}.settings")
