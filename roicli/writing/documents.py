"""A run's JSONL records rewritten as one document, piece by piece."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from roicli.reading.boxes.text import guard_cell
from roicli.reading.names import image_id
from roicli.reporting import warn
from roicli.results.records import Record, to_line
from roicli.text import counted, printable
from roicli.writing.tables import table

_CSV_HEADER = (
    "image", "width", "height", "label", "score", "x1", "y1", "x2", "y2", "index",
    "source_id", "source_label", "source_score", "frame", "time", "error",
)  # fmt: skip

_SCORES_HEADER = (*_CSV_HEADER[:13], "source_label_score", *_CSV_HEADER[13:], "top")
_CORNERS = ("x1", "y1", "x2", "y2")


def json_array(lines: Iterable[bytes]) -> Iterator[bytes]:
    before = b"[\n"
    for line in lines:
        yield before + line.rstrip()
        before = b",\n"
    yield b"[]\n" if before == b"[\n" else b"\n]\n"


def detection_tables(lines: Iterable[bytes]) -> Iterator[bytes]:
    def of_image(found: list[Record]) -> str:
        rows = [("", d["label"], _shown(d["score"]), *_corners(d), d["index"]) for d in found]
        return table(rows, ("", "label", "score", *_CORNERS, "index"), 2)

    return _tables(lines, of_image, "nothing found")


def score_tables(lines: Iterable[bytes]) -> Iterator[bytes]:
    """A `!` marks each box whose own label is a class of the model, but not the best one."""

    def row(box: Record) -> tuple[object, ...]:
        source, own = box.get("source", {}), box.get("source_label_score")
        return (
            "!" if own is not None and own < box["score"] else "",
            source.get("id", ""), source.get("label", ""), box["label"] or "(no area)",
            _shown(box["score"]), _shown(own), *_corners(box), box["index"],
        )  # fmt: skip

    header = ("", "id", "your label", "label", "score", "yours", *_CORNERS, "index")
    return _tables(lines, lambda boxes: table(map(row, boxes), header, 4), "no boxes")


def _shown(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"


def _corners(found: Record) -> list[str]:
    return [f"{x:.1f}" for x in found["box"]]


def _tables(
    lines: Iterable[bytes], of_image: Callable[[list[Record]], str], empty: str
) -> Iterator[bytes]:
    for record in map(json.loads, lines):
        title = printable(record["image"]) + (
            f" frame {record['frame']}" if "frame" in record else ""
        )
        if "error" in record:
            text = f"{title}: failed\n"
        elif found := record["detections"]:
            text = f"{title} ({record['width']}x{record['height']})\n{of_image(found)}"
        else:
            text = f"{title}: {empty}\n"
        yield text.encode()


def csv_table(lines: Iterable[bytes], header: Sequence[str] = _CSV_HEADER) -> Iterator[bytes]:
    """A row for each detection, and one without a box for an image that has none."""
    yield csv_header(header)
    for record in map(json.loads, lines):
        rows = [
            record
            | found
            | dict(zip(_CORNERS, found["box"], strict=True))
            | {f"source_{name}": value for name, value in found.get("source", {}).items()}
            | {"top": json.dumps(found.get("top"), ensure_ascii=False)}
            for found in record.get("detections", ())
        ]
        yield csv_rows(rows or [record], header)


def score_csv(lines: Iterable[bytes]) -> Iterator[bytes]:
    return csv_table(lines, _SCORES_HEADER)


def csv_header(header: Sequence[str]) -> bytes:
    return csv_rows([dict(zip(header, header, strict=True))], header)


def csv_rows(rows: list[Record], header: Sequence[str]) -> bytes:
    text = io.StringIO()
    cells = ([row.get(name) for name in header] for row in rows)
    csv.writer(text).writerows(
        [guard_cell(c) if isinstance(c, str) else c for c in row] for row in cells
    )
    return text.getvalue().encode(errors="backslashreplace")


class _UniqueIds:
    """An image whose id another has taken goes by its whole name."""

    def __init__(self, id_of_image: Callable[[str], int | str]) -> None:
        self._id_of_image = id_of_image
        self._owners: dict[int | str, str] = {}

    def of(self, name: str) -> int | str:
        wanted = self._id_of_image(name)
        return wanted if self._owners.setdefault(wanted, name) == name else name


def coco_box(box: Sequence[float]) -> list[float]:
    left, top, right, bottom = box
    return [left, top, round(right - left, 2), round(bottom - top, 2)]


def coco_results(
    lines: Iterable[bytes], id_of_image: Callable[[str], int | str], category_ids: dict[str, int]
) -> Iterator[bytes]:
    def entries() -> Iterator[bytes]:
        ids, unlisted = _UniqueIds(id_of_image), Counter[str]()
        for record in map(json.loads, lines):
            if "error" in record:
                continue
            name = record["image"]
            number = ids.of(name)
            for found in record["detections"]:
                if found["label"] not in category_ids:
                    unlisted[found["label"]] += 1
                    continue
                yield to_line(
                    {
                        "image_id": number,
                        "category_id": category_ids[found["label"]],
                        "bbox": coco_box(found["box"]),
                        "score": found["score"],
                        "file_name": name,
                        "category_name": found["label"],
                    }
                )
        if unlisted:
            warn(
                f"left out {counted(unlisted.total(), 'detection')} of {', '.join(unlisted)}, "
                "which `coco_ids=` has no category for; `class_map=` can name one"
            )

    return json_array(entries())


def bottom_up_tsv(lines: Iterable[bytes]) -> Iterator[bytes]:
    ids = _UniqueIds(image_id)
    for record in map(json.loads, lines):
        if "error" not in record:
            name, text = ids.of(record["image"]), io.StringIO()
            row = [f"{name}_{record['frame']}" if "frame" in record else name]
            row += [record[key] for key in ("width", "height", "count", "boxes", "features")]
            csv.writer(text, delimiter="\t", lineterminator="\n").writerow(row)
            yield text.getvalue().encode(errors="backslashreplace")
