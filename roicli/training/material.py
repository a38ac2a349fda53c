"""What a run learns from and is scored on: labelled splits, and photos for a teacher to label."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from roicli.cache import cache_directory
from roicli.errors import UsageError
from roicli.files import Place
from roicli.model.storage import load_weights
from roicli.reading.datasets.layouts import NoDatasetError
from roicli.reading.datasets.load import (
    TRAINING_SPLITS,
    VALIDATION_SPLITS,
    load_dataset,
    photos_of,
    with_proposals,
)
from roicli.reading.examples import Dataset
from roicli.reporting import note, warn
from roicli.text import counted
from roicli.training.options import Options
from roicli.training.other_objects import with_other_objects
from roicli.training.teacher import Teacher


@dataclass(frozen=True)
class Material:
    labelled: Dataset
    validation: Dataset | None
    unlabelled: list[Path]
    teacher: Teacher | None

    @property
    def photos(self) -> list[Path]:
        scored = self.validation.photos if self.validation else []
        return [*self.labelled.photos, *scored, *self.unlabelled]

    @property
    def label_files(self) -> list[Path]:
        return [
            *self.labelled.label_files,
            *(self.validation.label_files if self.validation else ()),
        ]

    def dataset(self, options: Options) -> Dataset:
        """All that is learnt from. The teacher takes some time over the unlabelled photos."""
        dataset = self.labelled
        if self.teacher and self.unlabelled:
            added = self.teacher.labelled(self.unlabelled)
            objects = counted(sum(int((~example.crowd).sum()) for example in added), "object")
            note(f"the teacher finds {objects} in {counted(len(added), 'unlabelled photo')}")
            dataset = replace(dataset, examples=dataset.examples + added)
            if not dataset.with_objects:
                raise UsageError("the teacher finds nothing in these photos to learn from")
        if options.other_objects:
            dataset = with_other_objects(dataset, Path(options.other_objects))
        return dataset


def load_material(data: Place, options: Options, device: torch.device) -> Material:
    """With a teacher, `data` may be a directory of photos, which then has the teacher's classes."""
    teaching = load_weights(options.teacher, options.backbone) if options.teacher else None
    more = photos_of(options.unlabelled) if options.unlabelled else []
    try:
        labelled = _load(data, options.split, TRAINING_SPLITS, options)
    except NoDatasetError:
        if not teaching or options.split:
            raise
        labelled = Dataset(teaching.spec.classes[1:], [], teaching.spec.category_ids)
        more = photos_of(data) + more
    validation = None
    if options.val_split:
        validation = _load(data, options.val_split, VALIDATION_SPLITS, options)
    trained_on, scored = (
        {path.resolve() for path in (part.photos if part else ())}
        for part in (labelled, validation)
    )
    if shared := trained_on & scored:
        warn(
            f"{len(shared)} validation images are also trained on, so the validation mAP is "
            "too high"
        )
    known = trained_on | scored
    unlabelled = {real: path for path in more if (real := path.resolve()) not in known}
    cache = cache_directory() if options.cache else None
    teacher = (
        Teacher(teaching, labelled.classes, options.precision, device, cache) if teaching else None
    )
    return Material(labelled, validation, list(unlabelled.values()), teacher)


def _load(data: Place, split: Place | None, defaults: tuple[str, ...], options: Options) -> Dataset:
    name, proposals, box_format = (
        str(split) if split else None,
        options.proposals,
        options.box_format,
    )
    dataset = load_dataset(Path(data), name, defaults, box_format=None if proposals else box_format)
    if not dataset.with_objects:
        raise UsageError(f"{data}: the split {name or defaults[0]} has no labelled objects")
    return with_proposals(dataset, Path(proposals), box_format) if proposals else dataset
