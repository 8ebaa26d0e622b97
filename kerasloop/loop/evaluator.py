"""Evaluating one set, and naming the logs of several."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.arguments import ValidationSet
from kerasloop.callbacks.manager import CallbackManager
from kerasloop.checkpoint.schema import SetName
from kerasloop.loop.display import Display
from kerasloop.loop.inner import InnerLoop
from kerasloop.utils.checks import warn

Logs = dict[str, Any]


@dataclasses.dataclass
class Evaluator:
    """The loop over the test steps of one set, with their hooks."""

    _model: keras.Model
    callbacks: CallbackManager
    display: Display

    def run(
        self, one: ValidationSet, inner: InnerLoop, verb: str, must_stop: Callable[[], bool]
    ) -> tuple[Logs, int]:
        """Returns the logs and the number of steps. The feed's epoch must have begun."""
        model, feed = self._model, inner.feed
        model.stop_evaluating = False
        self.callbacks.begin_validation(one.name)
        model.reset_metrics()
        hooks, done = self.callbacks.batch_hooks("test"), 0
        label = f"{verb} {one.name}" if one.name else verb
        self.display.begin(label, one.expected_steps(feed.source.length))
        while steps := inner.run_block(done, hooks):
            done += steps
            self.display.update(steps, inner.logs)
            if must_stop() and done % hooks.stride == 0:
                break
        hooks.finish(done, inner.logs)
        feed.end_epoch(ends_pass=feed.source.restarts)
        if member := feed.source.cut_short_by:
            warn(
                f"Only {done} batches were evaluated, since {member} ran out and cannot restart. "
                "Pass a function that returns a new iterator."
            )
        logs = _keras.epoch_logs(model, inner.logs)
        self.callbacks.hooks.on_test_end(logs)
        return logs, done


def log_keys(
    metrics: Mapping[SetName, Iterable[str]], prefixes: Callable[[SetName], list[str]]
) -> dict[str, tuple[SetName, str]]:
    """Returns the set and the metric that each key stands for."""
    keys: dict[str, tuple[SetName, str]] = {}
    for name, names in metrics.items():
        for key, metric in ((prefix + m, m) for prefix in prefixes(name) for m in names):
            other_name, other_metric = keys.setdefault(key, (name, metric))
            if (other_name, other_metric) != (name, metric):
                raise ValueError(
                    f"Log names collide: {key!r} would be both {metric!r} of the set {name!r} "
                    f"and {other_metric!r} of {other_name!r}. Rename a set."
                )
    return keys
