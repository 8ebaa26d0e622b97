"""Evaluating the validation sets, and naming their logs."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.callbacks.roster import Roster
from kerasloop.checkpoint.schema import StepperState
from kerasloop.progress import Display
from kerasloop.stepper import Stepper
from kerasloop.variables import training_undisturbed


@dataclasses.dataclass
class ValidationSet:
    """One set of data, and when and how much of it is evaluated."""

    name: str | None  # None for a single set that was passed as `fit` takes it.
    stepper: Stepper
    steps: int | None
    frequency: int | Collection[int]

    def is_due(self, epoch: int) -> bool:
        if isinstance(self.frequency, int):
            return (epoch + 1) % self.frequency == 0
        return epoch + 1 in self.frequency


class Validation:
    """All the validation sets of one call."""

    def __init__(
        self, model: keras.Model, sets: list[ValidationSet], callbacks: Roster, display: Display
    ) -> None:
        self.names = [one.name for one in sets]
        self.steppers = {one.name: one.stepper for one in sets}
        self._model = model
        self._sets = sets
        self._callbacks = callbacks
        self._display = display
        self._ran_out: set[str | None] = set()

    def run(
        self, epoch: int, between_blocks: Callable[[], bool]
    ) -> tuple[dict[str, Any], list[str | None]]:
        """Returns the logs of the sets that are due, and the names of the others."""
        due = (one for one in self._sets if one.is_due(epoch))
        found = {one.name: self._evaluate(one, between_blocks) for one in due}
        results = {name: logs for name, logs in found.items() if logs is not None}
        keys = self._keys(results)
        logs = {key: results[name][metric] for key, (name, metric) in keys.items()}
        return logs, [name for name in self.names if name not in results]

    def check_names(self, metrics: list[str]) -> None:
        """Refuses names that would collide if every set logs what training does."""
        self._keys(dict.fromkeys(self.names, metrics))

    def without_aliases(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Drops the plain `val_` keys, which repeat those of the first named set."""
        prefix = f"val_{self.names[0]}_" if self.names else "val_"
        aliases = {"val_" + key.removeprefix(prefix) for key in logs if key.startswith(prefix)}
        return {k: v for k, v in logs.items() if k not in aliases or k.startswith(prefix)}

    def state(self) -> dict[str | None, StepperState]:
        return {one.name: one.stepper.state() for one in self._sets}

    def pass_limit(self, name: str | None) -> float:
        """Returns the most batches that are taken from one pass of a set."""
        one = self._sets[self.names.index(name)]
        return one.steps if one.steps and one.stepper.feed.source.restarts else math.inf

    def _evaluate(
        self, one: ValidationSet, between_blocks: Callable[[], bool]
    ) -> dict[str, Any] | None:
        model, stepper, feed = self._model, one.stepper, one.stepper.feed
        feed.plan(one.steps or math.inf, wraps=False)
        with training_undisturbed(model):
            if feed.next(1, seconds=0) is None:
                self._warn_once(one)
                return None
            model.stop_evaluating = False
            self._callbacks.begin_validation(one.name)
            model.reset_metrics()
            hooks, done = self._callbacks.batch_hooks("test"), 0
            label = f"Validating {one.name}" if one.name else "Validating"
            self._display.begin(
                label, min(filter(None, (one.steps, feed.source.length)), default=None)
            )
            while steps := stepper.advance(done, hooks):
                done += steps
                self._display.update(steps, stepper.logs)
                if between_blocks() and done % hooks.stride == 0:
                    break
            hooks.finish(done, stepper.logs)
            feed.end_period(ends_pass=feed.source.restarts)
            logs = _keras.epoch_logs(model, stepper.logs)
            self._callbacks.hooks.on_test_end(logs)
        return logs

    def _warn_once(self, one: ValidationSet) -> None:
        if one.name not in self._ran_out:
            self._ran_out.add(one.name)
            warnings.warn(
                f"No batch is left in {one.stepper.feed.source.name}, so it is no longer "
                "validated. Pass a function that returns a new iterator each time.",
                stacklevel=2,
            )

    def _keys(
        self, metrics: Mapping[str | None, Iterable[str]]
    ) -> dict[str, tuple[str | None, str]]:
        keys: dict[str, tuple[str | None, str]] = {}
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
