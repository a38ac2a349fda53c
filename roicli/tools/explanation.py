"""One box's way through the second stage, as numbers and as a picture."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from roicli.results.drawing import Labels, class_colour, font
from roicli.results.types import Array, Result
from roicli.text import printable

_PANEL, _MARGIN, _TEXT = 560, 12, 16
_WHITE, _BIN_COLOURS = (255, 255, 255), ((0, 230, 255), (255, 235, 0))


@dataclass(frozen=True)
class Explanation:
    """`rows` and `columns` are the cells that each bin reads. `energy` is the channel mean."""

    result: Result
    mode: str
    cell_box: list[float]
    rows: list[range]
    columns: list[range]
    energy: Array

    @property
    def best_class(self) -> int:
        return int(self.result.regions.scores[0, 1:].argmax()) + 1

    def lines(self) -> list[str]:
        regions, classes, best = self.result.regions, self.result.classes, self.best_class
        top = np.argsort(-regions.scores[0])[:5]
        facts = {
            "box": _numbers(self.result.proposals.boxes[0], 2),
            "in cells": (
                f"{_numbers(self.cell_box, 2)} on a {self.energy.shape[1]}x{self.energy.shape[0]} "
                f"map, pooled by {self.mode}"
            ),
            "bin columns": _ranges(self.columns),
            "bin rows": _ranges(self.rows),
            "top classes": ", ".join(
                f"{classes[index]} {regions.scores[0, index]:.4f}" for index in top
            ),
            "delta": f"{_numbers(regions.deltas[0, best], 4)} for {classes[best]}",
            "decoded box": _numbers(regions.boxes[0, best], 2),
        }
        return [printable(f"{name}: {text}") for name, text in facts.items()]

    def picture(self, photo: Image.Image) -> Image.Image:
        panels, lines = (self._on_photo(photo), self._on_map()), self.lines()
        top = max(panel.height for panel in panels) + 2 * _MARGIN
        canvas = Image.new(
            "RGB", (2 * _PANEL + 3 * _MARGIN, top + len(lines) * (_TEXT + 6) + _MARGIN), _WHITE
        )
        for index, panel in enumerate(panels):
            canvas.paste(panel, (_MARGIN + index * (_PANEL + _MARGIN), _MARGIN))
        for index, line in enumerate(lines):
            ImageDraw.Draw(canvas).text(
                (_MARGIN, top + index * (_TEXT + 6)), line, "black", font(_TEXT)
            )
        return canvas

    def _on_photo(self, photo: Image.Image) -> Image.Image:
        width, height = self.result.width, self.result.height
        zoom = _PANEL / max(width, height)
        panel = photo.resize((max(round(width * zoom), 1), max(round(height * zoom), 1)))
        given, decoded = (
            self.result.proposals.boxes[0] * zoom,
            self.result.regions.boxes[0, self.best_class] * zoom,
        )
        drawn = ("box", given, _WHITE), ("decoded", decoded, class_colour(self.best_class))
        for _, box, colour in drawn:
            ImageDraw.Draw(panel).rectangle(box.tolist(), outline=colour, width=3)
        labels = Labels(panel, _TEXT)
        for name, box, colour in drawn:
            labels.draw(name, box.tolist(), colour)
        return panel

    def _on_map(self) -> Image.Image:
        height, width = self.energy.shape
        cell = max(_PANEL // max(height, width), 1)
        grey = (self.energy / max(self.energy.max(), 1e-12) * 200 + 25).astype(np.uint8)
        panel = (
            Image.fromarray(grey)
            .resize((width * cell, height * cell), Image.Resampling.NEAREST)
            .convert("RGB")
        )
        pen = ImageDraw.Draw(panel)
        for y in range(height if cell > 3 else 0):
            for x in range(width):
                pen.rectangle((x * cell, y * cell, (x + 1) * cell, (y + 1) * cell), outline="black")
        for i, rows in enumerate(self.rows):
            for j, columns in enumerate(self.columns):
                if (
                    rows and columns and (i + j) % 2 == 0
                ):  # neighbours overlap, so every other bin is drawn
                    corners = (
                        columns.start * cell,
                        rows.start * cell,
                        columns.stop * cell,
                        rows.stop * cell,
                    )
                    pen.rectangle(corners, outline=_BIN_COLOURS[i % 2], width=2)
        return panel


def _numbers(values: Array | list[float], decimals: int) -> str:
    return ", ".join(f"{value:.{decimals}f}" for value in values)


def _ranges(bins: list[range]) -> str:
    return "  ".join(
        "none" if not cells else str(cells[0]) if len(cells) == 1 else f"{cells[0]}-{cells[-1]}"
        for cells in bins
    )
