"""For each format, `corrected(path, changes, dataset)`: a label file's bytes with changes made."""

from pathlib import Path

from roicli.reporting import warn


def warn_not_moved(path: Path, box: str, shape: str) -> None:
    """A suggested box says nothing about an outline or an angle, which would be lost."""
    warn(f"{path}: {box} is {shape}, so it is not moved; draw it again by hand")
