"""A picture of a training history."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from kerasloop.diagnostics.figures import add_legend, new_panels
from kerasloop.diagnostics.log_values import MOST_SHOWN, numbers_of
from kerasloop.diagnostics.step_plots import plot_steps
from kerasloop.updates.optimizers import RATE
from kerasloop.utils.checks import check_choice, error_message

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TRAINING = "training"
_DASHES = ("-", "--", ":", "-.")


def plot_history(
    history: keras.callbacks.History, metrics: str | Sequence[str] | None = None, by: str = "epoch"
) -> "Figure":
    """Draws a panel for each metric, and one for the learning rates that were logged.

    Training and every validation set are labelled lines, each at the epochs when it was
    measured, counted from 1. A metric with a value for each class has a line for each, up to ten,
    and otherwise one for their mean. Needs Matplotlib, which the `plot` extra installs.

    Example:

    ```python
    kerasloop.plot_history(history, metrics=["loss"]).savefig("history.png")
    ```

    Args:
        history: What `fit_custom` or `fit` returned.
        metrics: The names of the panels, such as `"loss"` or `"learning_rate"`. Defaults to all.
        by: `"step"` draws `history.steps` in the place of the epochs. Its panels are `"loss"`,
            `"learning_rate"`, `"gradient_norm"` and `"layers"`.

    Returns:
        A Matplotlib figure.
    """
    check_choice("by", by, ("epoch", "step"))
    is_history = isinstance(history, keras.callbacks.History)
    if is_history and by == "step":
        if not getattr(history, "steps", None):
            raise ValueError("The history has no steps. Pass `record_steps=True` to `fit_custom`.")
        return plot_steps(history.steps, metrics)
    if not is_history or not history.history:
        raise ValueError(error_message("history", "a `History` of at least one epoch", history))
    panels = _panels(history)
    figure, chosen = new_panels(list(panels), metrics, "epoch")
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
        add_legend(axes, axes.lines)
    return figure


def _panels(history: keras.callbacks.History) -> dict[str, dict[str, str]]:
    """Returns the key of each line of each panel."""
    sets = getattr(history, "_set_names", [])
    logs = history.history
    keys = [key for key, values in logs.items() if numbers_of(values[0]) is not None]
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
