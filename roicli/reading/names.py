"""What a file's name says about it."""

import re
from pathlib import PurePath, PureWindowsPath

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".heic", ".heif",
    ".avif", ".jfif", ".jpe", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm",
)  # fmt: skip
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
# Marks a drawing or crop that lies among the photos, so that no later run takes it for one.
OUTPUT_MARK = ".roicli"
CLASS_LIST = "classes.txt"  # names the classes of the YOLO label files beside it, one on each line


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def plain_path(name: str) -> str:
    """With forward slashes and no `./`, whichever system wrote it."""
    return PureWindowsPath(name).as_posix()


def marked(name: PurePath) -> PurePath:
    return name.with_stem(name.stem + OUTPUT_MARK)


def is_marked(name: str) -> bool:
    return PurePath(name).stem.endswith(OUTPUT_MARK)


def image_id(name: str) -> int | str:
    """COCO's id for an image: the number that it is named by, else its stem."""
    path = PurePath(name)
    stem = path.stem if is_image_name(name) else path.name
    digits = stem.rpartition("_")[2] if stem.upper().startswith("COCO_") else stem
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 19 else stem


def frame_in_name(image: PurePath) -> int | None:
    """The number that a video's frame ends in, once saved as 000012.jpg or frame_12.png."""
    return int(digits[0]) if (digits := re.search(r"[0-9]{1,18}$", image.stem)) else None


def spellings(suffix: str) -> tuple[str, ...]:
    return suffix, suffix.upper(), suffix.title()


def as_uploaded(name: str) -> str:
    """What Label Studio's server keeps of a file's name: `a (1).jpg` becomes `a_1.jpg`."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))
