"""Writing files safely: never over an input, never two at once, and never half."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from roicli.errors import UsageError

Place = str | os.PathLike[str]
SIGNATURE = "made by roicli"  # in the metadata of pictures, which need no stamp
_LOCK_SECONDS = 0.5  # outwaits a process that is only looking at the lock, or letting go of it


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".roicli-{secrets.token_hex(6)}.tmp")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def hidden_beside(path: Path, suffix: str) -> Path:
    """The name of a hidden file that belongs to `path`."""
    return path.with_name(f".{path.name.lstrip('.')}{suffix}")


def portable_path(path: str | Path, start: Path) -> str:
    """`path` from `start`, so that both can move together. On another drive it stays absolute."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)


def locked(output: Path) -> AbstractContextManager[None]:
    """Refuses a second run on the file `output`. Even a killed process leaves it free."""
    return _holding(hidden_beside(output.resolve(), ".lock"), output)


@contextmanager
def locked_directory(output: Path, shard: tuple[int, int]) -> Iterator[None]:
    """Refuses a second run on a directory, unless it is another shard of the same number."""
    index, count = shard
    with _holding(output / f".roicli-{index}-of-{count}.lock", output):
        for other in output.glob(".roicli-*-of-*.lock"):
            if not other.name.endswith(f"-of-{count}.lock"):
                with _holding(other, output):
                    pass  # left by a run that was killed
        yield


@contextmanager
def _holding(lock_file: Path, output: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    new_folders = list(takewhile(lambda folder: not folder.exists(), lock_file.parents))
    lock = FileLock(lock_file, timeout=_LOCK_SECONDS)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(
            f"another run is writing {output}; wait for it to end, or choose another output"
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes it only on release
            lock_file.unlink()
        lock.release()
        with suppress(OSError):  # they stay if the run wrote anything
            for folder in new_folders:
                folder.rmdir()


def is_device(output: Path) -> bool:
    """Whether it is a device or a pipe, which is written as it is and never replaced."""
    if str(output).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")):
        return True
    return output.exists() and not (output.is_file() or output.is_dir())


def check_output_file(output: Path) -> None:
    """Refuses at the start what would otherwise fail at the end."""
    if output.is_dir():
        raise UsageError(f"{output} is a directory, but this output is a file")
    check_writable(output.absolute().parent)


def check_writable(directory: Path) -> None:
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write in {existing}: it is not a writable directory")


class Protected:
    """The files that a run reads."""

    def __init__(self, paths: Iterable[Place | None] = ()) -> None:
        self._files: set[tuple[int, int]] = set()
        self._outputs: dict[tuple[int, int], Path] = {}
        self.add_all(paths)

    def add_all(self, paths: Iterable[Place | None]) -> None:
        for path in paths:
            self.add(path)

    def add(self, path: Place | None) -> None:
        if identity := _identity(path):
            self._files.add(identity)
            if identity in self._outputs:
                self.check(self._outputs[identity])

    def __contains__(self, path: Path) -> bool:
        return _identity(path) in self._files

    def check(self, output: Path) -> None:
        if output in self:
            raise UsageError(f"{output} is read by this run, so it cannot be an output too")

    def watch(self, output: Path) -> None:
        """Checks now, and against every file added later."""
        self.check(output)
        if identity := _identity(output):
            self._outputs[identity] = output


def _identity(path: Place | None) -> tuple[int, int] | None:
    try:
        status = os.stat(path) if path else None
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if status and stat.S_ISREG(status.st_mode) else None
