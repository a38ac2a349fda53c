"""Environment variables that are set only for a while, since the process is not roicli's own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def temporary_environment(**values: str) -> Iterator[None]:
    """Sets these variables for a block. Any that a library sets inside it are undone as well."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())
