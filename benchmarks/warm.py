"""Each row, warm, beside default and hand-tuned `fit`."""

import pathlib

import numpy as np
from matplotlib import pyplot, ticker
from measuring import Ratio, in_turns, row, table
from rows import ROWS, check_sides


def measure(names: list[str], rounds: int, chart: pathlib.Path) -> None:
    table("row", "`fit`, ms a step", "tuned `fit`", "`fit_custom`", "engine", "target")
    ratios = {}
    for name in names:
        sides = {side: ROWS[name].trainer(side) for side in ("fit", "tuned", "fit_custom")}
        seconds = in_turns(sides, rounds)
        check_sides(name, sides)
        ratios[name] = [Ratio.of(seconds["fit"], seconds[side]) for side in ("tuned", "fit_custom")]
        step_ms = 1000 * np.median(seconds["fit"]) * (rounds + 1) / sides["fit"].steps
        engine, target = sides["fit_custom"].model.history.engine, ROWS[name].target
        verdict = "" if ratios[name][1].median >= target else ", missed"
        row(name, f"{step_ms:.1f}", *ratios[name], engine, f"{target:g}{verdict}")
    draw(ratios, chart)


def draw(ratios: dict[str, list[Ratio]], path: pathlib.Path) -> None:
    figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.36 * len(ratios)), layout="constrained")
    for index, (label, colour) in enumerate(
        [("hand-tuned fit", "0.7"), ("fit_custom, no flags", "C0")]
    ):
        medians = np.array([pair[index].median for pair in ratios.values()])
        places = np.arange(len(ratios)) + 0.2 - 0.4 * index
        bars = axes.barh(places, medians - 1, 0.4, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{median:.1f}" for median in medians], padding=2, fontsize=8)
    axes.set(xscale="log", xlabel="times faster than default fit (median, logarithmic scale)")
    axes.set_xlim(0.6, 1.3 * axes.get_xlim()[1])
    axes.set_yticks(range(len(ratios)), ratios)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right", reverse=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
