"""The image and category ids that COCO results should carry."""

from contextlib import suppress
from pathlib import Path

from roicli.detector import Detector
from roicli.errors import InputError, UsageError
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.matching import ImageMatcher
from roicli.reading.boxes.rows import BoxFile
from roicli.reading.names import image_id
from roicli.reading.sources import Sources


class CocoIds:
    """Those of an annotation file, named or serving as proposals; else the weights' and names'."""

    def __init__(self, detector: Detector, annotations: Path | None, sources: Sources) -> None:
        try:
            file = read_box_file(annotations) if annotations else sources.collection or BoxFile()
        except InputError as error:
            raise UsageError(str(error)) from error
        if annotations and not file.image_ids:
            raise UsageError(f"{annotations}: not a COCO annotation file with images")
        path = annotations or sources.proposals or Path()
        self._image_ids = file.image_ids
        self._matcher = ImageMatcher(file.image_ids, str(path), path.parent)

        if (
            annotations
            and sources.listed
            and all(self.of_image(str(photo)) == str(photo) for photo, _ in sources.listed)
        ):
            raise UsageError(f"{annotations} lists none of these images")

        names = detector.classes[1:]
        own = dict(zip(names, detector.spec.category_ids or range(1, len(names) + 1), strict=True))
        theirs = {name.casefold(): number for number, name in file.categories.items()}
        # A class that the file lacks must not take the id of one that it has.
        beyond = max(file.categories, default=0)
        self.categories = {
            name: theirs.get(name.casefold(), beyond + number) for name, number in own.items()
        }

    def of_image(self, name: str) -> int | str:
        with suppress(InputError):
            if listed := self._matcher.claim(Path(name), Path(name)):
                return self._image_ids[listed]
        return name if self._image_ids else image_id(name)
