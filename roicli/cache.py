"""Where training's feature maps, the vectors of names and reviewed images' regions are kept."""

import os
from pathlib import Path

from platformdirs import user_cache_path

MAP_SUFFIX, VECTOR_SUFFIX, REVIEW_SUFFIX = ".map", ".name", ".regions"


def cache_directory() -> Path:
    if chosen := os.environ.get("ROICLI_CACHE"):
        return Path(chosen)
    return user_cache_path("roicli", appauthor=False)


def _cached(suffix: str) -> list[Path]:
    return list(cache_directory().glob("[0-9a-f]" * 32 + suffix))


def clear_cache() -> None:
    for path in _cached(MAP_SUFFIX) + _cached(VECTOR_SUFFIX) + _cached(REVIEW_SUFFIX):
        path.unlink(missing_ok=True)


def describe_cache() -> str:
    maps, names, reviewed = map(_cached, (MAP_SUFFIX, VECTOR_SUFFIX, REVIEW_SUFFIX))
    megabytes = sum(path.stat().st_size for path in maps + names + reviewed) / 1e6
    held = f"{len(maps):,} feature maps, {len(names):,} names, {len(reviewed):,} reviewed images"
    return f"{cache_directory()}: {held}, {megabytes:,.0f} MB"
