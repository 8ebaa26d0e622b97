"""Evaluating the validation sets, and naming their logs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from kerasloop import _keras
from kerasloop.arguments import ValidationSet
from kerasloop.callbacks.manager import CallbackManager
from kerasloop.checkpoint.schema import InnerLoopState, SetName
from kerasloop.loop.display import Display
from kerasloop.loop.inner import InnerLoop
from kerasloop.mixin_state import MixinState
from kerasloop.utils.checks import warn

Logs = dict[str, Any]


@dataclasses.dataclass
class Validation:
    """All the validation sets of one call."""

    _mixin: MixinState
    _sets: list[ValidationSet]
    loops: dict[SetName, InnerLoop]
    _callbacks: CallbackManager
    _display: Display

    def __post_init__(self) -> None:
        self.names = list(self.loops)
        self._ran_out: set[SetName] = set()

    def run(self, epoch: int, must_stop: Callable[[], bool]) -> tuple[Logs, list[SetName]]:
        """Returns the logs of the sets that are due, and the names of the others."""
        due = (one for one in self._sets if one.is_due(epoch))
        found = {one.name: self._evaluate(one, must_stop) for one in due}
        results = {name: logs for name, logs in found.items() if logs is not None}
        keys = self._keys(results)
        logs = {key: results[name][metric] for key, (name, metric) in keys.items()}
        return logs, [name for name in self.names if name not in results]

    def check_names(self, metrics: list[str]) -> None:
        """Refuses names that would collide if every set logs what training does."""
        self._keys(dict.fromkeys(self.names, metrics))

    def without_aliases(self, logs: Logs) -> Logs:
        """Drops the plain `val_` keys, which repeat those of the first named set."""
        prefix = f"val_{self.names[0]}_" if self.names else "val_"
        aliases = {"val_" + key.removeprefix(prefix) for key in logs if key.startswith(prefix)}
        return {k: v for k, v in logs.items() if k not in aliases or k.startswith(prefix)}

    def state(self) -> dict[SetName, InnerLoopState]:
        return {name: inner.state() for name, inner in self.loops.items()}

    def pass_limit(self, name: SetName) -> float:
        """Returns the most batches that are taken from one pass of a set."""
        one = self._sets[self.names.index(name)]
        return one.steps if one.steps and self.loops[name].feed.source.restarts else math.inf

    def _evaluate(self, one: ValidationSet, must_stop: Callable[[], bool]) -> Logs | None:
        model, inner, feed = self._mixin.model, self.loops[one.name], self.loops[one.name].feed
        feed.begin_epoch(one.steps or math.inf, wraps=False)
        with self._mixin.evaluating():
            if feed.next(1, seconds=0) is None:
                if one.name not in self._ran_out:
                    self._ran_out.add(one.name)
                    warn(
                        f"No batch is left in {feed.source.name}, so it is no longer validated. "
                        "Pass a function that returns a new iterator each time."
                    )
                return None
            model.stop_evaluating = False
            self._callbacks.begin_validation(one.name)
            model.reset_metrics()
            hooks, done = self._callbacks.batch_hooks("test"), 0
            label = f"Validating {one.name}" if one.name else "Validating"
            length = min(filter(None, (one.steps, feed.source.length)), default=None)
            self._display.begin(label, length)
            while steps := inner.run_block(done, hooks):
                done += steps
                self._display.update(steps, inner.logs)
                if must_stop() and done % hooks.stride == 0:
                    break
            hooks.finish(done, inner.logs)
            feed.end_epoch(ends_pass=feed.source.restarts)
            logs = _keras.epoch_logs(model, inner.logs)
            self._callbacks.hooks.on_test_end(logs)
        return logs

    def _keys(self, metrics: dict[SetName, Any]) -> dict[str, tuple[SetName, str]]:
        keys: dict[str, tuple[SetName, str]] = {}
        for name, names in metrics.items():
            prefixes = ["val_"] * (name == self.names[0]) + [f"val_{name}_"] * (name is not None)
            for key, metric in ((prefix + m, m) for prefix in prefixes for m in names):
                other_name, other_metric = keys.setdefault(key, (name, metric))
                if (other_name, other_metric) != (name, metric):
                    raise ValueError(
                        f"Log names collide: {key!r} would be both {metric!r} of the validation "
                        f"set {name!r} and {other_metric!r} of {other_name!r}. Rename a set."
                    )
        return keys
