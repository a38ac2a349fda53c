"""NumPy and MATLAB files."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from roicli.errors import InputError
from roicli.reading.boxes.bare import bare_file, bare_rows
from roicli.reading.boxes.documents import parse_document
from roicli.reading.boxes.rows import BoxFile

MAX_FILE_BYTES = 4 << 30
_DAMAGE = (
    ValueError,
    TypeError,
    IndexError,
    EOFError,
    OSError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_numpy(path: Path, box_format: str | None) -> BoxFile:
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            document: Any = np.array(stored)
        else:
            with stored:
                if sum(member.file_size for member in stored.zip.infolist()) > MAX_FILE_BYTES:
                    raise InputError(f"{path}: unpacks to over {MAX_FILE_BYTES >> 30} GB")
                document = {name: stored[name] for name in stored.files if name != "features"}
    except _DAMAGE as error:
        raise InputError(
            f"{path}: not a NumPy file of plain numbers; save a float (N,4) array"
        ) from error
    if isinstance(document, np.ndarray) and document.dtype.names:
        document = [
            dict(zip(document.dtype.names, row, strict=True)) for row in document.ravel().tolist()
        ]
    return parse_document(document, str(path), box_format)


def read_matlab(path: Path, box_format: str | None) -> BoxFile:
    from scipy.io.matlab import MatReadError, loadmat

    try:
        variables = {
            name: value for name, value in loadmat(path).items() if not name.startswith("__")
        }
    except NotImplementedError:
        raise InputError(f"{path}: MATLAB 7.3 files are not read; save it with -v7") from None
    except (MatReadError, *_DAMAGE) as error:
        raise InputError(f"{path}: not a whole MATLAB file") from error
    name = next(
        (n for n in variables if n.lower() in ("boxes", "bbs") or len(variables) == 1), None
    )
    if name is None:
        raise InputError(f"{path}: no variable called boxes among {', '.join(variables) or 'none'}")
    boxes, origin = variables[name], str(path)
    if boxes.dtype != object:
        box_format = box_format or ("edgeboxes" if name == "bbs" else None)
        return bare_file(boxes, origin, box_format, score=variables.get("scores"))
    # A cell array is selective search's collection, with MATLAB's order and counting.
    images = [bare_rows(cell, origin, box_format or "matlab") for cell in boxes.ravel()]
    if "images" not in variables:
        return BoxFile(in_order=images)
    names = [str(np.squeeze(cell)).strip() for cell in variables["images"].ravel()]
    if len(names) != len(images):
        raise InputError(f"{path}: {len(names)} images, but boxes for {len(images)}")
    return BoxFile(by_image=dict(zip(names, images, strict=True)))
