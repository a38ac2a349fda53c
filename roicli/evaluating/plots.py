"""Precision-recall curves."""

import math
from pathlib import Path

from roicli.evaluating.metrics import Curve
from roicli.extras import require
from roicli.files import replacing
from roicli.text import printable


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
        figure.savefig(temporary, format=path.suffix[1:].lower())
