"""Evaluating sets of data: as the validation of a training call, or for `evaluate_custom`."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kerasloop.arguments import ValidationSet
from kerasloop.callbacks.wrappers import innermost
from kerasloop.data.batch import Batches, BatchSpec, split_parts
from kerasloop.data.opening import open_set
from kerasloop.data.source import Reading, Source
from kerasloop.loop.steps import Call, Steps
from kerasloop.runners import runner_class
from kerasloop.runners.base import RECORDED
from kerasloop.updates.losses import Logs
from kerasloop.utils.checks import warn
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.nest import leaf_names

SetName = str | None


class EvaluatedSet:
    """One set, with its steps."""

    def __init__(
        self, call: Call, given: ValidationSet, is_validation: bool, source: Any = None
    ) -> None:
        reading = set_reading(call, given, is_validation)
        self.given = given
        self.steps = Steps(call, reading, source or open_set(reading, given.data))
        self._call = call

    def expected_steps(self) -> int | None:
        return min(filter(None, (self.given.steps, self.steps.feed.length)), default=None)

    def run(self, verb: str, save: Callable[[], None] = lambda: None) -> tuple[Logs, int]:
        """Returns the logs and the number of steps. The feed's epoch must have begun."""
        call, steps, name = self._call, self.steps, self.given.name
        call.model.stop_evaluating = False
        call.callbacks.begin_validation(name)
        call.model.reset_metrics()
        hooks, done = call.callbacks.batch_hooks("test"), 0
        call.display.begin(f"{verb} {name}" if name else verb, self.expected_steps())
        while count := steps.run_block(done, hooks):
            done += count
            call.display.update(count, steps.logs)
            if call.agree(call.model.stop_evaluating, save) and done % hooks.stride == 0:
                break
        steps.report()
        hooks.finish(done, steps.logs)
        steps.feed.end_epoch(ends_pass=True)
        if member := steps.feed.ending()[1]:
            warn(
                f"Only {done} batches were evaluated, since {member} ran out and cannot restart. "
                "Pass a function that returns a new iterator."
            )
        logs = steps.epoch_logs()
        call.callbacks.hooks.on_test_end(logs)
        return logs, done

    def check(self, trained: BatchSpec) -> None:
        """Tries the test step on a batch, if one is at hand and is unlike those of training."""
        mixin, source = self._call.mixin, self.steps.feed.source
        # Python may keep what it sees, and may refuse zeros where a trace would not.
        runs_python = self.steps.runner.runs_python
        if runs_python and (is_overridden(mixin.model, "test_step") or not mixin.model.built):
            return
        block = self.steps.feed.sample(zeros=None if runs_python else trained.rows)
        theirs = _form(trained)
        unweighted = {name: form for name, form in theirs.items() if name[0] in "xy"}
        if not block or block.spec in mixin.checked or _form(block.spec) in (theirs, unweighted):
            return
        with mixin.trying(), mixin.testing(keeps_state=True):  # Its trace is made when it is due.
            options: Any = {"cluster": self._call.cluster, "engine": self._call.arguments.engine}
            runner = runner_class(mixin, "test_step", source, **options)
            try:
                runner.build(block)
                runner.dry_run(block)
            except Exception as error:
                raise ValueError(
                    f"The model cannot take {source.name}, whose batches are {_text(block.spec)}. "
                    f"Those of the training data are {_text(trained)}.\n{error}"
                ) from error
        mixin.checked.add(block.spec)


class Validation:
    """All the validation sets of one call."""

    def __init__(self, call: Call, held_out: Source | None) -> None:
        """`held_out` is the source of a `validation_split`."""
        given = call.arguments.validation_sets()
        self.sets = {one.name: EvaluatedSet(call, one, True, held_out) for one in given}
        self.names = list(self.sets)  # The first also logs the plain `val_` keys.
        self._call = call
        self._ran_out: set[SetName] = set()
        if given:
            call.mixin.check_testable()

    def check(self, training: Steps, batches: Batches) -> None:
        """Refuses a set that is known not to suit the model. Call it before the first step.

        With a distributed dataset, the workers might not agree on which sets to try.
        """
        stopwatch, names = self._call.stopwatch, []
        with contextlib.suppress(Exception), stopwatch.timing("compiling"):  # The step raises too.
            names = training.runner.log_names(batches.block, batches.start) if self.sets else []
        self.check_names([name for name in names if not name.startswith(RECORDED)])
        for one in () if training.feed.source.is_distributed else self.sets.values():
            with stopwatch.timing("validation"):
                one.check(split_parts(batches.block)[0].spec)

    def check_names(self, names: Iterable[str]) -> None:
        """Refuses names that would collide if every set logs what training does."""
        self._named(dict.fromkeys(self.names, dict.fromkeys(names)))

    def run(self, epoch: int, save: Callable[[], None]) -> Logs:
        """Returns the logs of the sets that are due. A signal is let through after a `save`."""
        call, results = self._call, {}
        for name, one in self.sets.items():
            if not one.given.is_due(epoch):
                continue
            feed = one.steps.feed
            feed.begin_epoch(one.given.steps or math.inf, wraps=False)
            with call.stopwatch.timing("validation"), call.mixin.testing(keeps_state=True):
                if feed.next(1, seconds=0) is not None:
                    results[name] = one.run("Validating", save)[0]
            if name not in results and name not in self._ran_out:
                self._ran_out.add(name)
                warn(
                    f"No batch is left in {feed.source.name}, so it is no longer validated. "
                    "Pass a function that returns a new iterator each time."
                )
        return self._named(results)

    def _named(self, results: Mapping[SetName, Logs]) -> Logs:
        def prefixes(name: SetName) -> list[str]:
            return ["val_"] * (name == self.names[0]) + [f"val_{name}_"] * (name is not None)

        return _named(results, prefixes)

    def without_aliases(self, logs: Logs) -> Logs:
        """Drops the plain `val_` keys, which repeat those of the first named set."""
        prefix = f"val_{self.names[0]}_" if self.names else "val_"
        aliases = {"val_" + key.removeprefix(prefix) for key in logs if key.startswith(prefix)}
        return {k: v for k, v in logs.items() if k not in aliases or k.startswith(prefix)}

    def state_dict(self) -> dict[SetName, State]:
        return {name: self.sets[name].steps.state_dict() for name in self.names}

    def with_states(self, state: dict[SetName, State]) -> list[tuple[Steps, State]]:
        """Returns the steps of the sets that a saved run had too, each with its state."""
        return [(one.steps, state[name]) for name, one in self.sets.items() if name in state]

    def load_state_dict(self, state: dict[SetName, State]) -> None:
        for steps, own in self.with_states(state):
            steps.load_state_dict(own)

    def keep_alias(self, saved: list[SetName]) -> None:
        """A monitor has learned from the plain `val_` keys, so they must stay those of one set."""
        if saved and saved[0] in self.names:
            self.names.sort(key=lambda name: name != saved[0])
            return
        named = tuple(f"val_{name}_" for name in self.names if name)
        for callback in self._call.callbacks.given if saved and self.names else ():
            monitor = str(getattr(innermost(callback), "monitor", None))
            if monitor.startswith("val_") and not monitor.startswith(named):
                was = "that had no name" if saved[0] is None else repr(saved[0])
                raise ValueError(
                    f"A callback monitors {monitor!r}. In the checkpoint in '{self._call.folder}' "
                    f"that is of the validation set {was}, which this call lacks. Keep that set, "
                    "or monitor another by its name."
                )


def evaluate(call: Call, given: list[ValidationSet]) -> Logs:
    """Is one call of `evaluate_custom`."""
    mixin, results = call.mixin, {}
    mixin.warn_of_bypassed("evaluate_custom", ["evaluate", "make_test_function"], has_mlflow=False)
    sets = {one.name: EvaluatedSet(call, one, is_validation=False) for one in given}
    mixin.check_testable()
    for name, one in sets.items():
        started = time.monotonic()
        params = {"verbose": call.arguments.verbose, "epochs": 1, "steps": one.expected_steps()}
        with mixin.testing(keeps_state=mixin.is_training):
            one.steps.build()
            call.callbacks.set_model(call.model, params)
            one.steps.feed.begin_epoch(one.given.steps or math.inf, wraps=False)
            results[name], done = one.run("Evaluating")
        call.display.epoch_line(name or "Evaluation", done, started, results[name])
        call.cluster.barrier()
    return _named(results, lambda name: [f"{name}_" if name else ""])


def set_reading(call: Call, given: ValidationSet, is_validation: bool) -> Reading:
    kind, argument = ("validation", "validation_data") if is_validation else ("evaluation", "x")
    name = f"the {kind} data"
    if given.name is not None:
        name, argument = f"the {kind} set {given.name!r}", f"{argument}[{given.name!r}]"
    terms = {"batch_size": given.batch_size, "steps": given.steps, "is_validation": is_validation}
    return call.reading("test_step", name, argument, **terms)


def _named(results: Mapping[SetName, Logs], prefixes: Callable[[SetName], list[str]]) -> Logs:
    """Returns the logs of all sets in one dict, each under its set's prefixes."""
    keys: dict[str, tuple[SetName, str]] = {}
    for name, logs in results.items():
        for key, metric in ((prefix + m, m) for prefix in prefixes(name) for m in logs):
            other_name, other_metric = keys.setdefault(key, (name, metric))
            if (other_name, other_metric) != (name, metric):
                raise ValueError(
                    f"Log names collide: {key!r} would be both {metric!r} of the set {name!r} "
                    f"and {other_metric!r} of {other_name!r}. Rename a set."
                )
    return {key: results[name][metric] for key, (name, metric) in keys.items()}


def _form(spec: BatchSpec) -> dict[str, Any]:
    """The number of rows does not count, nor the size or the library of a dtype."""
    leaves = zip(leaf_names(spec.structure), spec.shapes, spec.dtypes, strict=True)
    return {name: (len(s), s[1:], re.sub(r"torch\.|\d", "", str(d))) for name, s, d in leaves}


def _text(spec: BatchSpec) -> str:
    leaves = zip(leaf_names(spec.structure), spec.shapes, spec.dtypes, strict=True)
    return ", ".join(f"{name}: {getattr(d, 'name', d)}{list(shape)}" for name, shape, d in leaves)
