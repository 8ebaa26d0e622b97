"""What all of kerasloop's pictures have in common."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kerasloop.utils.checks import error_message, listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_POINTS = 400


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    if "inline" in pyplot.get_backend():
        vars(figure)["_repr_mimebundle_"] = functools.partial(_close, figure)
    return figure


def new_panels(
    offered: Sequence[str], metrics: str | Sequence[str] | None, xlabel: str
) -> tuple["Figure", list[tuple[str, "Axes"]]]:
    """Returns a figure, and a panel for each of the `metrics` that were asked for."""
    from matplotlib import ticker

    names = list(offered) if metrics is None else [metrics] if isinstance(metrics, str) else metrics
    if not names or any(name not in offered for name in names):
        raise ValueError(error_message("metrics", f"some of {listed(offered)}", metrics))
    columns = min(3, len(names)) if len(names) != 4 else 2
    rows = math.ceil(len(names) / columns)
    figure, panels = new_figure(4.5 * columns, 3.2 * rows), []
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1, title=_literal(name), xlabel=xlabel)
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        panels.append((name, axes))
    return figure, panels


def add_legend(axes: "Axes", handles: Sequence[Any]) -> None:
    texts = [_literal(str(handle.get_label())) for handle in handles]
    crowded = len(texts) > 5
    axes.legend(handles, texts, fontsize="x-small" if crowded else None, ncols=1 + crowded)


def draw_series(
    axes: "Axes", x: np.ndarray, y: np.ndarray, color: Any, band: bool = True, **style: Any
) -> Any:
    """Returns a line through the finite points. Of many, it shows medians, in a band with all."""
    x, y = x[np.isfinite(y)], y[np.isfinite(y)].astype(float)
    if (size := math.ceil(len(y) / _MOST_POINTS)) > 1:
        xs, ys = (_in_rows(values.astype(float), size) for values in (x, y))
        x, y = np.nanmedian(xs, axis=1), np.nanmedian(ys, axis=1)
        if band:
            low, high = np.nanmin(ys, axis=1), np.nanmax(ys, axis=1)
            axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
    marker = "o" if len(y) <= 40 else None
    return axes.plot(x, y, color=color, marker=marker, markersize=3, linewidth=1.2, **style)[0]


def _in_rows(values: np.ndarray, size: int) -> np.ndarray:
    return np.pad(values, (0, -len(values) % size), constant_values=np.nan).reshape(-1, size)


def _close(figure: "Figure", **_: Any) -> None:
    """A notebook shows a cell's value, and then each open figure. This one should appear once."""
    from matplotlib import pyplot

    pyplot.close(figure)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")
