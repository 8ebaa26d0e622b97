"""A picture of the step record."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from kerasloop.diagnostics.figures import add_legend, draw_series, new_panels
from kerasloop.diagnostics.log_values import MOST_SHOWN
from kerasloop.diagnostics.step_record import Columns
from kerasloop.updates.meter import LAYERS, NORM
from kerasloop.updates.optimizers import RATE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_GROWTH = 1000  # Of a loss over its first values. A step with more is wild.


def plot_steps(steps: Columns, metrics: str | Sequence[str] | None) -> "Figure":
    from matplotlib import colormaps

    panels, diverged = _panels(steps), _diverged_from(steps)
    figure, chosen = new_panels(list(panels), metrics, "step")
    x = np.arange(1, len(next(iter(steps.values()))) + 1)
    is_wild = np.zeros(len(x), bool)
    for loss in panels.get("loss", {}).values():
        is_wild |= np.abs(loss) / _MOST_GROWTH > _first_size(loss)
    for name, axes in chosen:
        lines, count = [], len(panels[name])
        for place, (label, values) in enumerate(panels[name].items()):
            color = f"C{place}" if count <= MOST_SHOWN else colormaps["viridis"](place / count)
            lines.append(draw_series(axes, x, values, color, band=count <= 2, label=label))
        handles = lines[:: -(-count // MOST_SHOWN)] if count > 1 or name == LAYERS else []
        if diverged is not None:
            tail = axes.axvspan(
                diverged + 0.5, len(x) + 0.5, color="C3", alpha=0.12, label="not finite"
            )
            handles += [tail] * (name == "loss")
        left_out = is_wild & (name != RATE)
        _scale(axes, np.concatenate([_in_sight(line, left_out) for line in panels[name].values()]))
        if handles:
            add_legend(axes, handles)
        if name == LAYERS:
            axes.set_title(f"{NORM} by layer")
    return figure


def _panels(steps: Columns) -> dict[str, Columns]:
    """Returns the lines of each panel, by their labels."""
    panels: dict[str, Columns] = {name: {} for name in ("loss", RATE, NORM, LAYERS)}
    for key, values in steps.items():
        measure, _, layer = key.partition("/")
        name = next((name for name in (RATE, NORM) if key.startswith(name)), "loss")
        update = measure.removesuffix("_loss") if name == "loss" else measure[len(name) + 1 :]
        if layer:
            panels[LAYERS][layer + f" ({update})" * bool(update)] = values
        else:
            panels[name][update or name] = values
    return {name: lines for name, lines in panels.items() if lines}


def _diverged_from(steps: Columns) -> int | None:
    """Returns after how many steps a loss is never finite again, although its update runs."""
    found = []
    for key in (key for key in steps if key.endswith("loss") and "/" not in key):
        start = np.flatnonzero(np.isfinite(steps[key])).max(initial=-1) + 1
        rate = steps.get(RATE if key == "loss" else f"{RATE}_{key.removesuffix('_loss')}")
        ran = np.ones(len(steps[key]), bool) if rate is None else ~np.isnan(rate)
        found += (start + np.flatnonzero(ran[start:])[:1]).tolist()
    return min(found, default=None)


def _first_size(values: np.ndarray) -> float:
    """A run may diverge within its first steps, so this looks at very few."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes[:5])) if len(sizes) else np.inf


def _in_sight(line: np.ndarray, is_wild: np.ndarray) -> np.ndarray:
    """Returns the values that the axis must show: none of wild steps, nor of their last rise."""
    values = line[np.isfinite(line) & ~is_wild].astype(float)
    if not (is_wild.any() and len(values)):
        return values
    return values[np.abs(values) <= 4 * max(_first_size(line), np.quantile(np.abs(values), 0.9))]


def _scale(axes: "Axes", values: np.ndarray) -> None:
    if not len(values) or (low := values.min()) == (high := values.max()):
        return
    least = values[values > 0].min(initial=np.inf)
    if low < 0 or high < 10 * least:
        axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
    elif low > 0:
        axes.set_yscale("log")
        axes.set_ylim(low / 1.5, high * 1.5)
    else:  # A dead layer's 0 must stay in sight.
        linear = 10 ** np.floor(np.log10(max(least, high * 1e-8)))
        axes.set_yscale("symlog", linthresh=linear)
        axes.set_ylim(-linear / 3, high * 1.5)
