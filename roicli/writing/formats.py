"""The table of output formats. A new format is one entry in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from roicli.errors import UsageError
from roicli.reading.sources import Sources
from roicli.results.types import Array, Result
from roicli.writing import documents, features, labels, prelabels
from roicli.writing.coco_ids import CocoIds
from roicli.writing.journal import Render

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class RunFacts:
    """What a format may need to know besides the results. `classes` leaves out the background."""

    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    sources: Sources
    coco_ids: Path | None
    class_map: Mapping[str, str]
    output: Path | None

    @property
    def folder_for_names(self) -> Path | None:
        """Where a dataset's paths start, or None to leave them as they were given."""
        is_listed = not self.sources.streamed
        return prelabels.folder_for_names(self.sources.root, self.output) if is_listed else None


@dataclass(frozen=True)
class Format(Generic[Answer]):
    """A way to write results: a file for each image, one document, or else JSONL.

    `image_file` takes an image's result and file name. It runs where the model does, on Ray too.
    `document` is called before the run, so that it can refuse, and gives the function that turns
    the run's records into one file. It gets records because those outlive an interruption.
    """

    name: str
    suffix: str = ""  # of each image's file, or the one that selects this format in -o
    image_file: Callable[[Answer, str], bytes] | None = None
    class_list: str | None = None  # a file beside the images' that names the classes
    document: Callable[[RunFacts], Render] | None = None
    holds_raw: bool = False
    holds_frames: bool = True


def _coco_results(run: RunFacts) -> Render:
    ids = CocoIds(run.classes, run.category_ids, run.coco_ids, run.class_map, run.sources)
    return partial(documents.coco_results, id_of_image=ids.of_image, category_ids=ids.categories)


def _coco_dataset(run: RunFacts) -> Render:
    if run.coco_ids:
        raise UsageError("`coco_ids=` is for `format='coco'`; a new dataset numbers its own images")
    ids = dict(zip(run.classes, run.category_ids or range(1, len(run.classes) + 1), strict=True))
    return partial(prelabels.coco_dataset, category_ids=ids, folder=run.folder_for_names)


def _label_studio(run: RunFacts) -> Render:
    return partial(prelabels.label_studio_tasks, folder=run.folder_for_names)


DETECTION_FORMATS: list[Format[Result]] = [
    Format("jsonl", ".jsonl", holds_raw=True),
    Format("json", ".json", document=lambda _: documents.json_array, holds_raw=True),
    Format("table", document=lambda _: documents.detection_tables),
    Format("csv", ".csv", document=lambda _: documents.csv_table),
    Format("coco", document=_coco_results, holds_frames=False),
    Format("coco-dataset", document=_coco_dataset, holds_frames=False),
    Format("label-studio", document=_label_studio, holds_frames=False),
    Format("voc", ".xml", image_file=labels.voc_xml),
    Format("yolo", ".txt", image_file=labels.yolo_text, class_list="classes.txt"),
]
SCORE_FORMATS: list[Format[Result]] = [
    *DETECTION_FORMATS[:2],
    Format("table", document=lambda _: documents.score_tables),
    Format("csv", ".csv", document=lambda _: documents.score_csv),
]
FEATURE_FORMATS: list[Format[dict[str, Array]]] = [
    Format("npz", ".npz", image_file=features.npz),
    Format("tsv", ".tsv", document=lambda _: documents.bottom_up_tsv),
]


def choose_format(formats: list[Format[Any]], name: str | None, output: Path | None) -> Format[Any]:
    """The format called `name`, else the one that the output's suffix selects, else the first."""
    if name is None:
        suffix = (output and output.suffix.lower()) or None  # a table has no suffix either
        return next((f for f in formats if f.suffix == suffix and not f.image_file), formats[0])
    for option in formats:
        if option.name == name.lower():
            return option
    raise UsageError(f"`format='{name}'`: expected {', '.join(option.name for option in formats)}")
