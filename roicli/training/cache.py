"""Where feature maps are kept between epochs and runs."""

import os
from pathlib import Path

MAP_SUFFIX = ".map"


def cache_directory() -> Path:
    if chosen := os.environ.get("ROICLI_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "roicli"


def cached_maps() -> list[Path]:
    return list(cache_directory().glob("[0-9a-f]" * 32 + MAP_SUFFIX))


def describe_cache() -> str:
    files = cached_maps()
    megabytes = sum(path.stat().st_size for path in files) / 1e6
    return f"{cache_directory()}: {len(files):,} feature maps, {megabytes:,.0f} MB"
