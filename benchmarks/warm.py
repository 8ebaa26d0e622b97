"""Each row, warm, beside default and tuned `fit`."""

import pathlib
import time

import numpy as np
from measuring import FitStopwatch, Ratio, in_turns, row, table
from rows import ROWS, Trainer, check_sides


def measure(
    names: list[str], rounds: int, batches: int | None, engine: str, chart: pathlib.Path | None
) -> None:
    table("row", "`fit`, ms a step", "tuned `fit`", "`fit_custom`", "engine")
    ratios = {}
    for name in names:
        sides = {side: ROWS[name].trainer(side, batches) for side in ("fit", "tuned")}
        sides["fit_custom"] = ROWS[name].trainer("fit_custom", batches, engine=engine)
        seconds = in_turns(sides, rounds, Trainer.time_steps)
        check_sides(name, sides)
        ratios[name] = [Ratio.of(seconds["fit"], seconds[side]) for side in ("tuned", "fit_custom")]
        step_ms = 1000 * np.median(seconds["fit"]) * (rounds + 1) / sides["fit"].steps
        row(name, f"{step_ms:.3g}", *ratios[name], sides["fit_custom"].model.history.engine)
    if chart:
        draw(ratios, chart)


def measure_wait(names: list[str], rounds: int) -> None:
    """Times what every other figure leaves out: `fit` from its last step until it returns."""
    table("row", "`fit`'s steps, seconds", "its wait, as a share of that")
    for name in names:
        train, steps, waits = ROWS[name].trainer("fit"), [], []
        for _ in range(rounds + 1):
            train([watch := FitStopwatch()])
            waits.append(time.perf_counter() - watch.ended)
            steps.append(watch.ended - watch.started)
        row(name, f"{np.median(steps[1:]):.1f}", Ratio.of(waits[1:], steps[1:]))


def draw(ratios: dict[str, list[Ratio]], path: pathlib.Path) -> None:
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.36 * len(ratios)), layout="constrained")
    for index, (label, colour) in enumerate([("tuned fit", "0.7"), ("fit_custom, no flags", "C0")]):
        medians = np.array([pair[index].median for pair in ratios.values()])
        places = np.arange(len(ratios)) + 0.2 - 0.4 * index
        bars = axes.barh(places, medians - 1, 0.4, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{median:.3g}" for median in medians], padding=2, fontsize=8)
    axes.set(xscale="log", xlabel="times faster than default fit (median, logarithmic scale)")
    axes.set_xlim(0.6 * axes.get_xlim()[0], 1.3 * axes.get_xlim()[1])
    axes.set_yticks(range(len(ratios)), ratios)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right", reverse=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
