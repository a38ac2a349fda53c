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

import orjson

from roicli.errors import UsageError
from roicli.files import hidden_beside, portable_path, replacing
from roicli.writing.ownership import NotOursError, Stamp

Key = tuple[str, int | None]
Render = Callable[[Iterable[bytes]], Iterable[bytes]]
_DIRECTORY = "working directory"  # from the output's, so that the two can be moved together
_STAMP = "finished as"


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
        self._partial = hidden_beside(self._output, ".partial")
        self._directory = portable_path(Path.cwd(), self._output.parent)
        self._stream: BinaryIO | None = None
        self.done: Counter[Key] = Counter()
        self.failed: Counter[Key] = Counter()  # those of `done` whose record is an error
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

    def check_output_is_ours(self) -> None:
        """Refuses to replace a file that has no settings, or that has changed since it was made."""
        if not self.keeps_earlier_output:
            return
        try:
            stamp = dict(json.loads(_settings_file(self._output).read_bytes())).get(_STAMP)
            is_ours = stamp is None or Stamp(*stamp).fits(self._output)
        except (OSError, ValueError, TypeError):
            is_ours = False
        if not is_ours:
            raise NotOursError.of(self._output)

    def append(self, line: bytes) -> None:
        stream = self._open()
        stream.write(line)
        stream.flush()

    def finish(self) -> None:
        self._open().close()
        if self._render:
            with replacing(self._output) as temporary, temporary.open("wb") as stream:
                stream.writelines(self._render(self._lines()))
                self._keep_permissions(temporary)
        elif self._path != self._output:
            self._keep_permissions(self._partial)
            os.replace(self._partial, self._output)
        self._store_settings(self._output, {_STAMP: Stamp.of(self._output)})
        self._remove_partial()

    def discard(self) -> None:
        """Takes back the records of this process."""
        if self._stream:
            self._stream.truncate(self._kept_bytes)
            self._stream.close()
        if not self._kept_bytes:
            self._path.unlink(missing_ok=True)
            _settings_file(self._path).unlink(missing_ok=True)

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
            self._store_settings(self._path, {})
            self._stream = self._path.open("ab")
            self._stream.truncate(self._kept_bytes)
            self._keep_permissions(self._path)
        return self._stream

    def _store_settings(self, results: Path, more: dict[str, Any]) -> None:
        with replacing(_settings_file(results)) as temporary:
            temporary.write_text(json.dumps(self._settings | {_DIRECTORY: self._directory} | more))

    def _lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as stream:
            yield from stream

    def _checked_settings(self, results: Path) -> dict[str, Any]:
        try:
            stored = dict(json.loads(_settings_file(results).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise UsageError(
                f"{self._output}: nothing says how it was made ({_settings_file(results).name} is "
                "missing); run without `resume=True` to start again"
            ) from None
        if changed := [name for name, value in self._settings.items() if stored.get(name) != value]:
            details = ", ".join(
                f"{name} was {stored.get(name)}, now {self._settings[name]}" for name in changed
            )
            raise UsageError(
                f"{self._output} was made with other settings ({details}); drop `resume=True` to "
                "start again"
            )
        return stored

    def _read_done(self, directory: str) -> None:
        """A last line that was cut short is dropped, and its image done again."""
        for number, line in enumerate(self._lines(), start=1):
            if not line.endswith(b"\n"):
                break
            try:
                record = _parsed(line)
                key = record_key(record["image"], record.get("frame"))
            except (ValueError, KeyError, TypeError):
                raise UsageError(
                    f"{self._path}: line {number} is not a record; remove that line"
                ) from None
            if directory != self._directory and not os.path.isabs(record["image"]):
                earlier = os.path.normpath(self._output.parent / directory)
                raise UsageError(f"{self._output} names its images from {earlier}; resume there")
            self.done[key] += 1
            if "error" in record:
                self.failed[key] += 1
            self._kept_bytes += len(line)


def _parsed(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except ValueError:  # it is the quicker one, but refuses a file name that was not UTF-8
        return json.loads(line)


def _settings_file(results: Path) -> Path:
    return hidden_beside(results, ".settings")
