"""The logs of a step with custom losses."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras import ops

from kerasloop import _keras
from kerasloop.backend import backend
from kerasloop.utils.checks import listed
from kerasloop.utils.wrapping import patched


class UpdateLogs:
    """The epoch means of each update's loss, and of the other entries that a loss returns."""

    def __init__(self, model: keras.Model) -> None:
        self.trackers: dict[str, keras.metrics.Mean] = {}
        self._model = model
        self._writers: dict[str, Any] = {}
        self._losses: dict[str, Any] = {}  # The term of `loss` that each key logs.

    def tracker(self, key: str, writer: Any, update: str, term: Any = None) -> keras.metrics.Mean:
        """Returns the mean called `key`, which only one loss, the `writer`, may feed.

        An update's loss has a `term`. Updates with the same term count once in `loss`.
        """
        is_loss = term is not None
        if key not in self.trackers:
            with backend().outside_step(self._model):
                self.trackers[key] = keras.metrics.Mean(name="mean")
            self.trackers[key].name = key  # Afterwards, since a scope's name cannot be any text.
        if self._writers.setdefault(key, (writer, is_loss)) != (writer, is_loss):
            raise ValueError(
                f"Log names collide: the update {update!r} logs {key!r}, and so does another "
                f"loss or entry. Names in use: {listed(self.trackers)}."
            )
        if is_loss:
            self._losses[key] = term
        return self.trackers[key]

    def added_to(
        self, results: dict[str, Any], trackers: list[keras.Metric], sums_losses: bool
    ) -> dict[str, Any]:
        if clashes := [tracker.name for tracker in trackers if tracker.name in results]:
            raise ValueError(
                f"Log names collide: {listed(clashes)} is logged by an update and by a metric of "
                f"the model. The model's metrics: {listed(results)}."
            )
        means = {tracker.name: tracker.result() for tracker in trackers}
        if sums_losses and self._losses:
            results["loss"] = self._total()
        # A traced step has the same keys every time, so a mean of nothing has to be some number.
        return results | {
            key: ops.where(ops.greater(self.trackers[key].count, 0), mean, math.nan)
            for key, mean in means.items()
        }

    def _total(self) -> Any:
        terms: dict[Any, list[keras.metrics.Mean]] = {}
        for key, term in self._losses.items():
            terms.setdefault(term, []).append(self.trackers[key])
        return sum(
            ops.divide_no_nan(sum(m.total for m in means), sum(m.count for m in means))
            for means in terms.values()
        )

    def idle_keys(self, sums_losses: bool) -> set[str]:
        """Returns the logs that nothing has fed since the metrics were reset."""
        idle = {key for key, tracker in self.trackers.items() if not tracker.count.numpy()}
        if sums_losses:
            return idle | {"loss"} if idle >= self._losses.keys() else idle
        if not _keras.loss_tracker(self._model).count.numpy():
            compiled = _keras.compiled_metrics(self._model)
            return idle | {"loss", *(compiled.result() if compiled and compiled.built else ())}
        return idle


class FedMetrics:
    """The metrics that one kind of step updates. Any other would log a mean of nothing as 0."""

    def __init__(self) -> None:
        self._fed: set[int] | None = None  # Their ids, once such a step has been seen.

    def among(self, metrics: Iterable[keras.Metric]) -> list[keras.Metric]:
        return [metric for metric in metrics if self._fed is None or id(metric) in self._fed]

    def watching(self, all_metrics: Callable[[], list[keras.Metric]]) -> contextlib.ExitStack:
        """Returns a context to surround a step. A metric that the step makes counts as fed."""
        fed = self._fed = self._fed or set()
        before, stack = all_metrics(), contextlib.ExitStack()

        def note(metric: int, update_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            fed.add(metric)
            return update_state(*args, **kwargs)

        for metric in before:
            if id(metric) not in fed:
                noting = functools.partial(note, id(metric), metric.update_state)
                stack.enter_context(patched(metric, update_state=noting))
        stack.callback(lambda: fed.update(set(map(id, all_metrics())) - set(map(id, before))))
        return stack
