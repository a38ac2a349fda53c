"""Environment variables that are set only for a while, since the process is not roicli's own."""

import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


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


def import_without_trace(module: str) -> Any:
    """For a library that sets environment variables or warning filters as it is imported."""
    if module in sys.modules:
        return importlib.import_module(module)
    with temporary_environment(), warnings.catch_warnings():
        return importlib.import_module(module)
