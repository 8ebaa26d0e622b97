"""Evaluating the validation sets, and naming their logs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from kerasloop.arguments import ValidationSet
from kerasloop.checkpoint.schema import InnerLoopState, SetName
from kerasloop.data.block import BatchSpec
from kerasloop.diagnostics.stopwatch import VALIDATION, Stopwatch
from kerasloop.loop.evaluator import Evaluator, Logs, log_keys
from kerasloop.loop.inner import InnerLoop
from kerasloop.loop.precheck import check_set
from kerasloop.mixin_state import MixinState
from kerasloop.utils.checks import warn


@dataclasses.dataclass
class Validation:
    """All the validation sets of one call."""

    _mixin: MixinState
    _sets: list[ValidationSet]
    loops: dict[SetName, InnerLoop]
    _evaluator: Evaluator
    _stopwatch: Stopwatch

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

    def alias_to(self, name: SetName) -> None:
        """Makes the plain `val_` keys those of that set, whatever its place among the others."""
        self.names.sort(key=lambda other: other != name)

    def check_names(self, metrics: list[str]) -> None:
        """Refuses names that would collide if every set logs what training does."""
        self._keys(dict.fromkeys(self.names, metrics))

    def check_sets(self, trained: BatchSpec, engine: str) -> None:
        """Refuses a set that is known not to suit the model."""
        for inner in self.loops.values():
            with self._stopwatch.timing(VALIDATION):
                check_set(self._mixin, inner.feed, trained, engine)

    def without_aliases(self, logs: Logs) -> Logs:
        """Drops the plain `val_` keys, which repeat those of the first named set."""
        prefix = f"val_{self.names[0]}_" if self.names else "val_"
        aliases = {"val_" + key.removeprefix(prefix) for key in logs if key.startswith(prefix)}
        return {k: v for k, v in logs.items() if k not in aliases or k.startswith(prefix)}

    def state(self) -> dict[SetName, InnerLoopState]:
        return {name: self.loops[name].state() for name in self.names}

    def pass_limit(self, name: SetName) -> float:
        """Returns the most batches that are taken from one pass of a set."""
        one = next(one for one in self._sets if one.name == name)
        return one.steps if one.steps and self.loops[name].feed.source.restarts else math.inf

    def _evaluate(self, one: ValidationSet, must_stop: Callable[[], bool]) -> Logs | None:
        inner, feed = self.loops[one.name], self.loops[one.name].feed
        feed.begin_epoch(one.steps or math.inf, wraps=False)
        with self._stopwatch.timing(VALIDATION), self._mixin.testing(keeps_state=True):
            if feed.next(1, seconds=0) is not None:
                return self._evaluator.run(one, inner, "Validating", must_stop)[0]
        if one.name not in self._ran_out:
            self._ran_out.add(one.name)
            warn(
                f"No batch is left in {feed.source.name}, so it is no longer validated. "
                "Pass a function that returns a new iterator each time."
            )
        return None

    def _keys(self, metrics: dict[SetName, Any]) -> dict[str, tuple[SetName, str]]:
        def prefixes(name: SetName) -> list[str]:
            return ["val_"] * (name == self.names[0]) + [f"val_{name}_"] * (name is not None)

        return log_keys(metrics, prefixes)
