"""Pretrained files: from the user's own copy, or from the Hugging Face hub once."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from roicli.errors import UsageError
from roicli.reporting import is_progress_shown, note


@dataclass(frozen=True)
class HubFile:
    """A file on the hub. `revision` pins the commit that it is taken from."""

    repository: str
    name: str
    megabytes: int
    revision: str | None = None


def read_pretrained(file: HubFile, own_copy: Path | None) -> dict[str, Tensor]:
    """The file's tensors, which may still be mapped from it. `own_copy` may be its folder."""
    path = own_copy or fetch(file)
    path = path / file.name if path.is_dir() else path
    try:
        if path.suffix.lower() in (".pth", ".pt", ".bin"):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
        return load_file(path)
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        problem = "is not a whole .safetensors or .pth file" if path.is_file() else "is missing"
        raise UsageError(f"{path} {problem}") from error


def fetch(file: HubFile, keyword: str = "backbone") -> Path:
    """The file in the hub's cache. Once it is there, the network is not asked again."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(file.repository, file.name, revision=file.revision)
    if isinstance(cached, str):
        return Path(cached)
    try:
        with _without_telemetry() as settings:
            if not settings.HF_HUB_OFFLINE:
                note(f"downloading {file.repository} ({file.megabytes} MB), this once")
            bar = None if is_progress_shown() else _hidden_bar()
            return Path(
                hf_hub_download(file.repository, file.name, revision=file.revision, tqdm_class=bar)
            )
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UsageError(
            f"{file.repository} could not be downloaded ({type(error).__name__}): fetch "
            f"{file.name} from huggingface.co/{file.repository} and pass it as `{keyword}=`"
        ) from error


def _hidden_bar() -> Any:
    """For this download alone: the client's own switch holds for the whole process."""
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

    return Hidden


@contextmanager
def _without_telemetry() -> Iterator[Any]:
    from huggingface_hub import constants

    before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        yield constants
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before
