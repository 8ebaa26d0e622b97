"""Pictures of a training history, by epoch or by step."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from kerasloop.data.convert import numbers_in
from kerasloop.diagnostics.monitor import Columns
from kerasloop.updates.meter import LAYERS, NORM
from kerasloop.updates.variables import RATE
from kerasloop.utils.checks import check_choice, error_message, listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_SHOWN = 10  # Of more numbers in one log, only the mean is shown.

_TRAINING = "training"
_DASHES = ("-", "--", ":", "-.")

_MOST_POINTS = 400

_MOST_GROWTH = 1000  # Of a loss over its first values. A step with more is wild.


def plot_history(
    history: keras.callbacks.History, metrics: str | Sequence[str] | None = None, by: str = "epoch"
) -> "Figure":
    """Draws a panel for each metric, and one for the learning rates that were logged.

    Training and every validation set are labelled lines, each at the epochs when it was
    measured, counted from 1. A metric with a value for each class has a line for each, up to ten,
    and otherwise one for their mean. Needs Matplotlib, which the `plot` extra installs.

    Args:
        history: What `fit_custom` or `fit` returned.
        metrics: The names of the panels, such as `"loss"` or `"learning_rate"`. Defaults to all.
        by: `"step"` draws `history.steps` in the place of the epochs. Its panels are `"loss"`,
            `"learning_rate"`, `"gradient_norm"` and `"layers"`.

    Returns:
        A Matplotlib figure.

    Example:

    ```python
    model = kerasloop.mix_in(keras.Sequential([keras.layers.Dense(1)]))
    model.compile("adam", "mse")
    history = model.fit_custom(np.ones((64, 4)), np.ones((64, 1)), epochs=3)
    kerasloop.plot_history(history, metrics="loss").savefig("history.png")
    ```
    """
    check_choice("by", by, ("epoch", "step"))
    is_history = isinstance(history, keras.callbacks.History)
    if is_history and by == "step":
        if not getattr(history, "steps", None):
            raise ValueError("The history has no steps. Pass `record_steps=True` to `fit_custom`.")
        return _plot_steps(history.steps, metrics)
    if not is_history or not history.history:
        raise ValueError(error_message("history", "a `History` of at least one epoch", history))
    panels = _panels(history)
    figure, chosen = _new_panels(list(panels), metrics, "epoch")
    labels = list(dict.fromkeys(label for panel in panels.values() for label in panel))
    for name, axes in chosen:
        for label, key in panels[name].items():
            epochs, lines = _epochs(history, key), _lines(label, history.history[key])
            marker, place = "o" if len(epochs) <= 40 else None, labels.index(label)
            for number, (text, values) in enumerate(lines.items()):
                # With a line for each class, the colour tells the class and the dash the set.
                style = f"C{place}" if len(lines) == 1 else f"C{number}{_DASHES[place % 4]}"
                axes.plot(epochs, values, style, marker=marker, markersize=3, label=text)
        if name == RATE and all(min(history.history[key]) > 0 for key in panels[name].values()):
            axes.set_yscale("log")
        _add_legend(axes, axes.lines)
    return figure


def _panels(history: keras.callbacks.History) -> dict[str, dict[str, str]]:
    """Returns the key of each line of each panel."""
    sets = getattr(history, "_set_names", [])
    logs = history.history
    keys = [key for key, values in logs.items() if numbers_in(values[0]) is not None]
    panels: dict[str, dict[str, str]] = {}
    keys.sort(key=lambda key: (key.startswith(RATE), key.startswith("val_"), key != "loss"))
    for key in keys:
        if key.startswith(RATE):
            metric, label = RATE, key[len(RATE) + 1 :] or "optimizer"
        elif not key.startswith("val_"):
            metric, label = key, _TRAINING
        elif not sets:
            metric, label = key[4:], "validation"
        elif f"val_{sets[0]}_{key[4:]}" in logs:
            continue  # The plain name of a log of the first set.
        else:
            owners = [name for name in sets if key.startswith(f"val_{name}_")]
            known = [name for name in owners if key.removeprefix(f"val_{name}_") in logs]
            label = max(known or owners, key=len, default="validation")
            metric = key[4:].removeprefix(f"{label}_")
            label += " (validation)" * (label == _TRAINING)
        panels.setdefault(metric, {})[label] = key
    return panels


def _lines(label: str, logged: list[Any]) -> dict[str, list[float]]:
    """Returns a line for each number of a log, or one for their mean if there are many."""
    rows = [np.ravel(value).astype(float) for value in logged]
    sizes = {row.size for row in rows}
    if len(sizes) > 1 or max(sizes) > MOST_SHOWN:
        return {f"{label} (mean)": [row.mean() for row in rows]}
    columns = np.transpose(rows).tolist()
    return {label + f" [{i}]" * (len(columns) > 1): column for i, column in enumerate(columns)}


def _epochs(history: keras.callbacks.History, key: str) -> list[int]:
    epochs = getattr(history, "_epochs_of", {}).get(key, history.epoch)
    if len(epochs) != len(history.history[key]):
        raise ValueError(
            f"{key!r} has {len(history.history[key])} values for {len(epochs)} epochs, and only a "
            "history from `fit_custom` records which epochs those were."
        )
    return [epoch + 1 for epoch in epochs]


# By step


def _plot_steps(steps: Columns, metrics: str | Sequence[str] | None) -> "Figure":
    from matplotlib import colormaps

    panels, diverged = _step_panels(steps), _diverged_from(steps)
    figure, chosen = _new_panels(list(panels), metrics, "step")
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
            _add_legend(axes, handles)
        if name == LAYERS:
            axes.set_title(f"{NORM} by layer")
    return figure


def _step_panels(steps: Columns) -> dict[str, Columns]:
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


# What all pictures have in common


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    if "inline" in pyplot.get_backend():
        vars(figure)["_repr_mimebundle_"] = functools.partial(_close, figure)
    return figure


def _new_panels(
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


def _add_legend(axes: "Axes", handles: Sequence[Any]) -> None:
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
