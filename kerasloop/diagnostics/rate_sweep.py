"""The result of `find_learning_rate`, and its rule for a suggestion. Pickles name this module."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from kerasloop.diagnostics.plots import draw_series, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


LEAST_STEPS = 10
_WINDOW_SHARE = 0.07  # Of the sweep, for the running median.
_LEAST_FALL = 0.01  # Of the first losses.
# In standard errors. A few in a thousand sweeps of pure noise pass one of these.
_LEAST_DEPTH, _LEAST_LOG_DEPTH = 5, 6


@dataclasses.dataclass(eq=False)
class RateSweep:
    """The losses of a short run at a rising learning rate.

    Attributes:
        rates: The rate of each step.
        losses: The loss of each step's batch.
        suggestion: The rate at which the loss had made half of its fall, or None if it never fell.
    """

    rates: np.ndarray
    losses: np.ndarray

    def __repr__(self) -> str:
        return f"RateSweep(steps={len(self.rates)}, suggestion={self.suggestion})"

    @functools.cached_property
    def suggestion(self) -> float | None:
        losses = self.losses[np.isfinite(self.losses)]
        if len(losses) < LEAST_STEPS // 2:
            return None
        smooth, width = _running_median(losses)
        lowest = int(smooth.argmin())
        count = max(width, min(lowest // 2, 3 * width))  # Of the first losses.
        fall = (level := np.median(losses[:count])) - smooth[lowest]

        def depth(scale: Callable[[Any], Any]) -> float:
            """Returns the fall in standard errors. Differences show the noise without the trend."""
            changes = np.abs(np.diff(scale(losses[: max(lowest + 1, 3 * width)])))
            error = 0.83 * np.quantile(changes, 0.7) * np.sqrt(1 / width + 1 / count)
            return (scale(level) - scale(smooth[lowest])) / error if error else np.inf

        # A noisy loss that falls to nearly 0 shows it better in its logarithm.
        is_deep = depth(np.asarray) > _LEAST_DEPTH
        is_deep |= losses.min() > 0 and depth(np.log) > _LEAST_LOG_DEPTH
        if not is_deep or fall <= _LEAST_FALL * abs(level):
            return None
        # The step that best divides the high losses from the low ones, whatever spikes there are.
        sides = np.sign(smooth[: lowest + 1] - (level - fall / 2))
        return float(self.rates[np.cumsum(sides).argmax()])

    def plot(self) -> "Figure":
        """Draws the loss against the rate, and returns the Matplotlib figure."""
        axes = (figure := new_figure(6, 3.8)).add_subplot(xlabel="learning rate", ylabel="loss")
        axes.set_xscale("log")
        finite = self.losses[np.isfinite(self.losses)]
        draw_series(axes, self.rates, self.losses, "C0", alpha=0.35, label="each batch")
        if len(finite):
            smooth, width = _running_median(finite)
            draw_series(axes, self.rates[: len(smooth)], smooth, "C0", label="running median")
            # A diverged tail leaves the picture through its top.
            level, low = np.median(finite[: 2 * width]), np.quantile(finite, 0.001)
            span = level - low or abs(level) or 1
            axes.set_ylim(low - span / 10, level + span)
        if self.suggestion is None:
            axes.set_title("The loss does not fall")
        else:
            label = f"suggestion: {self.suggestion:.2g}"
            axes.axvline(self.suggestion, color="C1", linestyle="--", label=label)
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left")
        return figure


def _running_median(losses: np.ndarray) -> tuple[np.ndarray, int]:
    """Also returns the width of its window. A long sweep has one median for several steps."""
    half = max(1, int(_WINDOW_SHARE * len(losses) / 2))
    stride = 1 + half // 10
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(losses, half, mode="symmetric"), 2 * half + 1
    )
    return np.repeat(np.median(windows[::stride], axis=1), stride)[: len(losses)], 2 * half + 1
