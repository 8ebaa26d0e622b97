"""A picture of a training history."""

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING

import keras

from kerasloop.checks import listed, wrong

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RATE = "learning_rate"
_TRAINING = "training"


def plot_history(
    history: keras.callbacks.History, metrics: str | Sequence[str] | None = None
) -> "Figure":
    """Draws a panel for each metric, and one for the learning rates that were logged.

    Training and every validation set are labelled lines, each at the epochs when it was
    measured, counted from 1. Needs Matplotlib, which the `plot` extra installs.

    Example:

    ```python
    kerasloop.plot_history(history, metrics=["loss"]).savefig("history.png")
    ```

    Args:
        history: What `fit_custom` or `fit` returned.
        metrics: The names of the panels, such as `"loss"` or `"learning_rate"`. Defaults to all.

    Returns:
        A Matplotlib figure.
    """
    from matplotlib import pyplot, ticker

    if not isinstance(history, keras.callbacks.History) or not history.history:
        raise ValueError(wrong("history", "a `History` of at least one epoch", history))
    panels = _panels(history)
    names = list(panels) if metrics is None else [metrics] if isinstance(metrics, str) else metrics
    if not names or any(name not in panels for name in names):
        raise ValueError(wrong("metrics", f"some of {listed(panels)}", metrics))
    columns = min(3, len(names)) if len(names) != 4 else 2
    rows = math.ceil(len(names) / columns)
    figure = pyplot.figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
    labels = list(dict.fromkeys(label for panel in panels.values() for label in panel))
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1, title=_literal(name), xlabel="epoch")
        for label, key in panels[name].items():
            values, colour = history.history[key], f"C{labels.index(label)}"
            marker = "o" if len(values) <= 40 else None
            axes.plot(
                _epochs(history, key), values, colour, marker=marker, markersize=3, label=label
            )
        if name == _RATE and all(min(history.history[key]) > 0 for key in panels[name].values()):
            axes.set_yscale("log")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend(axes.lines, list(map(_literal, panels[name])))
    return figure


def _panels(history: keras.callbacks.History) -> dict[str, dict[str, str]]:
    """Returns the key of each line of each panel."""
    sets = getattr(history, "_set_names", [])
    logs = history.history
    keys = [key for key, values in logs.items() if isinstance(values[0], numbers.Real)]
    panels: dict[str, dict[str, str]] = {}
    for key in sorted(
        keys, key=lambda key: (key.startswith(_RATE), key.startswith("val_"), key != "loss")
    ):
        if key.startswith(_RATE):
            metric, label = _RATE, key[len(_RATE) + 1 :] or "optimizer"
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


def _epochs(history: keras.callbacks.History, key: str) -> list[int]:
    epochs = getattr(history, "_epochs_of", {}).get(key, history.epoch)
    if len(epochs) != len(history.history[key]):
        raise ValueError(
            f"{key!r} has {len(history.history[key])} values for {len(epochs)} epochs, and only a "
            "history from `fit_custom` records which epochs those were."
        )
    return [epoch + 1 for epoch in epochs]


def _literal(text: str) -> str:
    return text.replace("$", r"\$")
