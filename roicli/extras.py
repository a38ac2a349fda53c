"""Optional dependencies, imported where they are needed."""

import importlib
import importlib.util
from typing import Any

from roicli.errors import RoicliError, UsageError


def require(module: str, extra: str, error: type[RoicliError] = UsageError) -> Any:
    check_installed(module, extra, error)
    return importlib.import_module(module)


def check_installed(module: str, extra: str, error: type[RoicliError] = UsageError) -> None:
    if not importlib.util.find_spec(module.partition(".")[0]):
        raise error(f"this needs the {extra} extra: pip install 'roicli[{extra}]'")
