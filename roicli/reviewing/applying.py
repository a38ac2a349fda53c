"""Writing a corrected copy of a dataset's label files."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path, PurePath

from roicli.errors import UsageError
from roicli.files import Protected, check_writable, locked_directory
from roicli.reading.datasets.yolo import usual_label_file
from roicli.reading.examples import Dataset, Example
from roicli.reporting import track
from roicli.reviewing.corrections import Corrections
from roicli.reviewing.editors import coco, voc, yolo
from roicli.writing.directories import ResultDirectory

Editor = Callable[[Path, list[Corrections], Dataset], bytes]
_OF_ONE_IMAGE: dict[tuple[str, str], Editor] = {
    (".xml", "voc"): voc.corrected,
    (".txt", "yolo"): yolo.corrected,
}


def editor_for(dataset: Dataset, data: Path) -> Editor:
    origins = [example.origin for example in dataset.examples if example.origin]
    if all(own.coco_image_id is not None for own in origins) and dataset.category_ids:
        return coco.corrected
    kinds = {(own.file.suffix.lower(), own.box_format) for own in origins if own.file and own.rows}
    if len(kinds) == 1 and (editor := _OF_ONE_IMAGE.get(kinds.pop())):
        ((path, images),) = Counter(map(_label_file, dataset.examples)).most_common(1)
        if images > 1:
            raise UsageError(f"{path} stands for {images} images, so it cannot be corrected")
        return editor
    raise UsageError(
        f"{data}: `apply=` corrects COCO, VOC and YOLO labels, and these are none of them; export "
        "them as one of those and review that, or make the changes in your labelling tool"
    )


def write_corrected(
    dataset: Dataset,
    data: Path,
    edit: Editor,
    corrections: list[Corrections],
    output: Path,
    protected: Protected,
) -> int:
    """Every label file goes to its own place below `output`. Returns how many were changed."""
    changes = defaultdict(list)
    for own in corrections:
        changes[_label_file(own.example)].append(own)
    names = _names(data, list(dict.fromkeys(map(_label_file, dataset.examples))))
    wanted = [path for path in names if path in changes or path.exists()]
    check_writable(output)
    with locked_directory(output, (0, 1)):
        directory = ResultDirectory(output, "", protected, 0)
        for path in wanted:
            directory.check(names[path])
        directory.clear_staged()
        try:
            for path in track(wanted, "Label files"):
                content = (
                    edit(path, changes[path], dataset) if path in changes else path.read_bytes()
                )
                directory.write(names[path], names[path], content)
        except BaseException:
            directory.undo()
            raise
        directory.finish()
        # An earlier copy may have a file for an image that has no labels in this one.
        unlabelled = {names[path].as_posix() for path in names.keys() - wanted}
        for name, _ in list(directory.results_of(unlabelled)):
            (output / name).unlink()
    return len(changes)


def _label_file(example: Example) -> Path:
    return (example.origin and example.origin.file) or usual_label_file(example.path)


def _names(data: Path, files: list[Path]) -> dict[Path, PurePath]:
    """Paths from the dataset's directory, or from the nearest one above it that holds them all."""
    folders = {os.path.abspath(path.parent) for path in files}
    root = os.path.commonpath([os.path.abspath(data if data.is_dir() else data.parent), *folders])
    return {path: PurePath(os.path.relpath(path, root)) for path in files}
