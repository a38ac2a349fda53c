"""Where feature maps are kept between epochs and runs."""

import os
from pathlib import Path

from platformdirs import user_cache_path

MAP_SUFFIX = ".map"


def cache_directory() -> Path:
    if chosen := os.environ.get("ROICLI_CACHE"):
        return Path(chosen)
    return user_cache_path("roicli", appauthor=False)


def cached_maps() -> list[Path]:
    return list(cache_directory().glob("[0-9a-f]" * 32 + MAP_SUFFIX))


def clear_cache() -> None:
    for path in cached_maps():
        path.unlink(missing_ok=True)


def describe_cache() -> str:
    files = cached_maps()
    megabytes = sum(path.stat().st_size for path in files) / 1e6
    return f"{cache_directory()}: {len(files):,} feature maps, {megabytes:,.0f} MB"
