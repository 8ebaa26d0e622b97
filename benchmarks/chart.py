"""Draws the tables of docs/speed.md, side by side for the three backends."""

import pathlib
import sys

import numpy as np
from matplotlib import pyplot, ticker

PAGE = pathlib.Path(__file__).parent.parent / "docs/speed.md"
BACKENDS = ["TensorFlow", "JAX", "PyTorch"]
# By column, the label and the colour of a bar.
BARS = {
    "tuned `fit`": ("fit, with its best flags", "0.7"),
    "`fit_custom`": ("fit_custom, no flags", "C0"),
    '`engine="compile"`': ('fit_custom, engine="compile"', "C1"),
}


def medians(page: str, backend: str) -> dict[str, dict[str, float]]:
    """Returns those of the backend's first table, by column and row."""
    section = page.partition(f"### {backend}\n")[2]
    lines = section[section.index("| row") :].partition("\n\n")[0].splitlines()
    head, _, *rows = (line.strip("| ").split(" | ") for line in lines)
    places = {column: head.index(column) for column in BARS if column in head}
    return {name: {r[0]: float(r[at].split()[0]) for r in rows} for name, at in places.items()}


def draw(page: str, path: pathlib.Path) -> None:
    tables = {backend: medians(page, backend) for backend in BACKENDS}
    names = [n for n in tables["JAX"]["`fit_custom`"] if n in tables["PyTorch"]["`fit_custom`"]]
    size = (11, 1 + 0.36 * len(names))
    figure, panels = pyplot.subplots(
        1, 3, sharex=True, sharey=True, figsize=size, layout="constrained"
    )
    for axes, (backend, columns) in zip(panels, tables.items(), strict=True):
        height = 0.85 / len(columns)
        for index, (column, by_row) in enumerate(columns.items()):
            values, (label, colour) = np.array([by_row[name] for name in names]), BARS[column]
            places = np.arange(len(names)) + height * (index - (len(columns) - 1) / 2)
            bars = axes.barh(places, values - 1, height, left=1, color=colour, label=label)
            axes.bar_label(bars, [f"{value:.3g}" for value in values], padding=2, fontsize=7)
        axes.set(title=backend, xscale="log", xlim=(0.4, 90))
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("times faster than default fit, on two CPU cores, after compiling")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    draw(PAGE.read_text(), pathlib.Path(sys.argv[1]))
