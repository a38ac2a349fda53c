"""The file that says what a directory of YOLO labels means: a data.yaml or a list of classes."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from roicli.errors import InputError
from roicli.reading.boxes.text import read_text
from roicli.reading.names import CLASS_LIST

CONFIG_NAMES = ("data.yaml", "data.yml", "dataset.yaml")
CLASS_LIST_NAMES = (CLASS_LIST, "obj.names", "_darknet.labels")
_LARGEST_CONFIG = 1 << 20  # bytes; 20,000 classes take half of it
_NULLS = ("", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class YoloProject:
    """In a pose dataset, `keypoint_numbers` follow each box. `config` is the data.yaml's.

    `scores_last` holds for a directory with its own list of classes, as roicli writes one. In any
    other, six numbers could have their score second.
    """

    keypoint_numbers: int = 0
    config: dict[str, Any] = field(default_factory=dict)
    scores_last: bool = False


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, since a class may be called "no", and loses no repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, count in Counter(str(key.value) for key, _ in node.value).most_common(1):
            if count > 1:
                raise InputError(f"{key!r:.40} has two entries; keep one")
        return super().construct_mapping(node, deep)


def read_config(path: Path) -> YoloProject:
    text = read_text(path)
    try:
        entries = yaml.load(text, _Loader).items()
        config = {key.lower(): value for key, value in entries if value not in _NULLS}
        return YoloProject(math.prod(map(int, config.get("kpt_shape", [0]))), config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (yaml.YAMLError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: expected YAML with `names`, and `train` or `val`") from error


def config_in(folder: Path) -> Path | None:
    """The folder's data.yaml, or its only other YAML file that names classes."""
    found = [path for path in folder.glob("*.y*ml") if _names_classes(path)]
    usual = [folder / name for name in CONFIG_NAMES if folder / name in found]
    return next(iter(usual), found[0] if len(found) == 1 else None)


def project_around(folder: Path) -> YoloProject | None:
    """That of `folder` or the two above it, which reaches from labels/val and val/labels."""
    folder = folder.resolve()
    places = [folder, *folder.parents[:2]]
    scores_last = (folder / CLASS_LIST).is_file()
    if config := next(filter(None, map(config_in, places)), None):
        return replace(read_config(config), scores_last=scores_last)
    has_list = any((place / name).is_file() for place in places for name in CLASS_LIST_NAMES)
    return YoloProject(scores_last=scores_last) if has_list else None


def _names_classes(path: Path) -> bool:
    try:
        is_small = path.is_file() and path.stat().st_size < _LARGEST_CONFIG
        return is_small and "names" in read_config(path).config
    except (OSError, InputError):  # another program's
        return False
