"""The image and category ids that COCO results should carry."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from roicli.errors import InputError, UsageError
from roicli.reading.boxes.files import read_box_file
from roicli.reading.boxes.matching import ImageMatcher
from roicli.reading.boxes.rows import BoxFile
from roicli.reading.names import image_id
from roicli.reading.sources import Sources
from roicli.results.class_names import match_classes


class CocoIds:
    """Those of an annotation file, named or serving as proposals; else the weights' and names'."""

    def __init__(
        self,
        classes: Sequence[str],
        category_ids: Sequence[int],
        annotations: Path | None,
        class_map: Mapping[str, str],
        sources: Sources,
    ) -> None:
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

        own = dict(zip(classes, category_ids or range(1, len(classes) + 1), strict=True))
        theirs = _listed_ids(classes, file.categories, class_map)
        if annotations and not theirs:
            raise UsageError(
                f"{annotations} has no category for any of these weights' classes, such as "
                f"{classes[0]!r}; match them with `class_map=`"
            )
        # Proposals only lend their ids: a class that they lack gets one that they do not use.
        beyond = max(file.categories, default=0)
        self.categories = (
            theirs if annotations else {name: beyond + own[name] for name in own} | theirs
        )

    def of_image(self, name: str) -> int | str:
        with suppress(InputError):
            if listed := self._matcher.claim(Path(name), Path(name)):
                return self._image_ids[listed]
        return name if self._image_ids else image_id(name)


def _listed_ids(
    classes: Sequence[str], categories: dict[int, str], class_map: Mapping[str, str]
) -> dict[str, int]:
    """The category of each class that has one."""
    of_class, of_category = match_classes(classes, list(categories.values()), class_map)
    ids = {of_category[name].casefold(): number for number, name in categories.items()}
    ids |= {name.casefold(): number for number, name in categories.items()}
    return {name: ids[new.casefold()] for name, new in of_class.items() if new.casefold() in ids}
