"""Precision-recall curves."""

import math
from pathlib import Path

from roicli.errors import UsageError
from roicli.evaluating.metrics import Curve
from roicli.extras import require
from roicli.files import SIGNATURE, check_output_file, replacing
from roicli.text import printable
from roicli.writing.ownership import check_signed

_CREATOR_FIELD = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}


def check_plot_file(path: Path) -> None:
    """Refuses at the start what would otherwise fail at the end, or replace a stranger's file."""
    if path.suffix.lower() not in _CREATOR_FIELD:
        raise UsageError(f"{path}: the name of a plot must end in .png, .svg or .pdf")
    check_output_file(path)
    check_signed(path)
    require("matplotlib", "plots")


def plot_curves(curves: dict[str, Curve], path: Path) -> None:
    columns = math.ceil(math.sqrt(len(curves)))
    rows = math.ceil(len(curves) / columns)
    figure = require("matplotlib.figure", "plots").Figure(
        (3 * columns, 2.8 * rows), layout="constrained"
    )
    for index, (name, curve) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(
            rows, columns, index, xlim=(0, 1), ylim=(0, 1.02), xlabel="recall", ylabel="precision"
        )
        axes.plot(curve.recall, curve.precision)
        axes.set_title(f"{printable(name)}: AP {100 * curve.all_point_ap:.1f}", parse_math=False)
    with replacing(path) as temporary:
        suffix = path.suffix.lower()
        figure.savefig(temporary, format=suffix[1:], metadata={_CREATOR_FIELD[suffix]: SIGNATURE})
