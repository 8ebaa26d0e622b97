"""The step of a model with updates, written once for all backends."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasloop import _keras, backend
from kerasloop.backend.base import Context, Shard
from kerasloop.data.batch import Leaders, Parts, first_part
from kerasloop.updates import compiled, losses
from kerasloop.updates.accumulation import Accumulation
from kerasloop.updates.group import has_group
from kerasloop.updates.losses import (
    COUNT,
    MAIN,
    Evaluation,
    FedMetrics,
    Logs,
    Member,
    SharedLoss,
    UpdateLogs,
)
from kerasloop.updates.meter import Measures, Meter
from kerasloop.updates.plan import Planner, wants
from kerasloop.updates.replicas import Replicas, losses_of
from kerasloop.updates.variables import (
    has_own_code,
    keeping_numbers,
    mark_built,
    preserved,
    refusing_changes,
    step_variables,
    unwrapped,
)
from kerasloop.utils.checks import warn
from kerasloop.utils.codec import State
from kerasloop.utils.wrapping import patched

_SINGLE = Replicas()


class UpdateStep:
    """The `train_step` and `test_step` that run a model's updates in order.

    A single optimizer counts as one update, which runs here only where Keras's step is wrong.
    If the two steps call different losses, each logs only the metrics that it feeds.
    """

    def __init__(self, model: keras.Model, meter: Meter) -> None:
        self.planner = Planner(model, self._dry_run)
        self.logs = UpdateLogs(model)
        self.accumulation = Accumulation(model)
        self.optimizer = model.optimizer
        self._model = model
        self._meter = meter
        self._group = model.optimizer if has_group(model) else None
        self._fed_by = {False: FedMetrics(), True: FedMetrics()}  # By `is_testing`.
        self._is_reading = False  # The model's metrics, for the logs.
        self._leaders: Leaders | None = None

    def led_by(self, leaders: Leaders) -> Context:
        """Surrounds a step on the batch of a `Zip`, whose logs weigh by those members' rows."""
        return patched(self, _leaders=leaders)

    def build(self, data: Any) -> None:
        """Builds the layers that the present kind of step calls."""
        planner = self.planner
        plan = planner.for_testing if planner.is_testing else planner.for_training
        plan(_without_trailing_none(data))

    def train(self, data: Any, replicas: Replicas = _SINGLE) -> Logs:
        with self.planner.testing(False):
            with self._watching(), self._meter.not_listening(), self._checking_numbers():
                logs, plan = self._run_updates(_without_trailing_none(data), replicas)
            return self._final_logs(logs, plan, replicas)

    def test(self, data: Any, replicas: Replicas = _SINGLE) -> Logs:
        data = _without_trailing_none(data)
        logs: Logs = {}
        with self.planner.testing():
            with self._watching(), self._checking_numbers():
                for shared in (plan := self.planner.for_testing(first_part(data))):
                    if asked := _asked(shared, data, replicas):
                        test = functools.partial(self._test_shared, asked, data, replicas)
                        logs |= _when(_either([m.is_wanted for m in asked.members]), test, {})
            return self._final_logs(logs, plan, replicas)

    def listed_metrics(self, metrics: list[keras.Metric]) -> list[keras.Metric]:
        """Returns what `model.metrics` lists of those that Keras finds."""
        unused = None if self.planner.has_compiled_loss else _keras.compiled_metrics(self._model)
        if unused and not unused.built:
            metrics = [metric for metric in metrics if metric is not unused]
        return self._fed.among(metrics) if self._is_reading else metrics

    def results(self, read_metrics: Callable[[], Logs]) -> Logs:
        with patched(self, _is_reading=True) if self.planner.differ else contextlib.nullcontext():
            results = read_metrics()
        trackers = self._fed.among(self.logs.trackers.values())
        return self.logs.added_to(results, trackers, sums_losses=not self.planner.has_compiled_loss)

    def idle_keys(self) -> set[str]:
        planner, idle = self.planner, compiled.unlabelled_keys(self._model)
        members = (member for shared in planner.plan or () for member in shared.members)
        may_skip = any(member.every > 1 or member.when for member in members)
        if planner.plan is None or not (self.logs.losses or may_skip):
            return idle
        if planner.is_testing and planner.has_compiled_loss:  # That always runs.
            return idle | self.logs.idle_keys(sums_losses=True) - {"loss"}
        return idle | self.logs.idle_keys(sums_losses=not planner.has_compiled_loss)

    def variables(self) -> list[keras.Variable]:
        """Returns those that the steps have made. A batch of a new kind may make more."""
        of_logs = (variable for mean in self.logs.trackers.values() for variable in mean.variables)
        return [*of_logs, *self.accumulation.variables.values()]

    def state_dict(self) -> State:
        """Returns what makes those variables again, and none of their values."""
        kinds = {key: (list(v.shape), v.dtype) for key, v in self.accumulation.variables.items()}
        logs = {key: self.logs.losses.get(key) for key in self.logs.trackers}
        return {"logs": logs, "accumulation": kinds}

    def load_state_dict(self, state: State) -> None:
        for key, term in state["logs"].items():
            self.logs.mean(key)
            if term:
                self.logs.losses.setdefault(key, term)
        for key, kind in state["accumulation"].items():
            self.accumulation.variable(key, *kind)

    # Preparing

    @property
    def _fed(self) -> FedMetrics:
        return self._fed_by[self.planner.is_testing]

    def _build_optimizers(self, plan: list[SharedLoss]) -> None:
        for member in (member for shared in plan for member in shared.members):
            if not member.optimizer.built:
                with backend.outside_step(self._model):
                    member.optimizer.build(member.variables)

    def _dry_run(self, data: Any, plan: list[SharedLoss]) -> None:
        """Finds a later update's faults before an earlier one has moved, as a trace would."""
        with preserved(step_variables(self._model, self._metrics()).values()), backend.Scope():
            with self._watching(), keeping_numbers(self._model):
                for shared in filter(None, (_asked(one, data, _SINGLE) for one in plan)):
                    self._train_shard(shared, True, Shard(data))
            self._model.get_metrics_result()

    # Running

    def _metrics(self) -> list[keras.Metric]:
        return [*self._model.metrics, *self.logs.trackers.values()]

    def _watching(self) -> Context:
        differ = self.planner.differ
        return self._fed.watching(self._metrics) if differ else contextlib.nullcontext()

    def _checking_numbers(self) -> Context:
        if backend.is_tracing() and has_own_code(self._model):
            return refusing_changes(self._model)
        return contextlib.nullcontext()

    def _run_updates(self, data: Any, replicas: Replicas) -> tuple[Logs, list[SharedLoss]]:
        plan = self.planner.for_training(first_part(data))
        if not any(shared.members for shared in plan):
            warn("The model does not have any trainable weights.")
        self._build_optimizers(plan)
        logs: Logs = {}
        recorded: Any = False  # Whether the compiled metrics have seen this step's batch.
        for planned in plan:
            shared = _asked(planned, data, replicas)
            skipped = (m for m in planned.members if not shared or m.name not in shared.names)
            self._meter.add(self._meter.filled(skipped, math.nan))
            if shared is None:
                continue
            due = {member.name: self._is_due(member) for member in shared.members}
            runs = _either(list(due.values()))
            records = True if shared.loss else _negated(recorded)
            kept = logs if runs is True else {}  # No tensor leaves a branch but as its result.
            run = functools.partial(self._run_shared, shared, data, replicas, due, records, kept)
            with backend.lifting_variables(self._model):
                self._meter.add(_when(runs, run, self._meter.filled(shared.members, math.nan)))
            if shared.loss is None:
                recorded = _either([recorded, runs] if recorded is not False else [runs])
        if self._group:
            self._group.iterations.assign_add(1)
        mark_built(self._model)
        return logs, plan

    def _is_due(self, member: Member) -> Any:
        if self._group is None or member.every == 1:
            return member.is_wanted
        is_turn = ops.equal(ops.convert_to_tensor(self._group.iterations) % member.every, 0)
        return ops.logical_and(is_turn, member.is_wanted)

    def _run_shared(
        self,
        shared: SharedLoss,
        data: Any,
        replicas: Replicas,
        due: Logs,
        records: Any,
        logs: Logs,
    ) -> Measures:
        """Adds to `logs`, and returns the measures as their means over the repeats."""
        meter, times = self._meter, shared.repeat

        def once(records: Any, logs: Logs) -> Measures:
            shard = functools.partial(self._train_shard, shared, records)
            with shared.regularizers.watching():
                objectives, gradients, counts, found = replicas.sum(shard, data)
            logs |= found
            measures: Measures = {}
            for member in shared.members:
                given = member, objectives.get(member.name), gradients[member.name], counts
                apply = functools.partial(self._apply, replicas, *given)
                is_due = len(due) == 1 or due[member.name]
                measures |= _when(is_due, apply, meter.filled([member], math.nan))
            return measures

        zeros = meter.filled(shared.members, 0)
        if shared.loss:
            return _repeat(times, lambda: once(True, {}), zeros)
        first = once(records, logs)
        if times == 1:
            return first
        rest = _repeat(times - 1, lambda: once(False, {}), zeros)
        with backend.probing():
            return {key: (value + rest[key] * (times - 1)) / times for key, value in first.items()}

    def _train_shard(self, shared: SharedLoss, records: Any, shard: Shard) -> tuple[Any, ...]:
        evaluate = functools.partial(self._evaluate, shared, shard, True)
        with losses_of(self._model, shard):
            record, objectives, counts, gradients = losses.gradients(shared.members, evaluate)
            logs = shard.weigh_logs(_when(records, record, {}) or {})
        if COUNT in counts:
            gradients = losses.finite_if_empty(gradients, counts.pop(COUNT))
        if not counts and self.accumulation.has_counted(shared.names):
            counts = {MAIN: ops.cast(losses.rows_of(shard.data, None), "float32")}
        counts = {term: shard.weigh(n) if shard.is_copy else n for term, n in counts.items()}
        return self._meter.losses(objectives), gradients, counts, logs

    def _apply(
        self, replicas: Replicas, member: Member, loss: Any, by_term: Logs, counts: Logs
    ) -> Measures:
        if not any(by_term.values()):  # It serves only outputs that have no labels.
            return self._meter.filled([member], math.nan)
        measured, by_term = replicas.gradients(member, by_term)
        measures = self._meter.measure(member, loss, measured)
        inner = unwrapped(member.optimizer)
        may_skip = inner is not member.optimizer or inner.gradient_accumulation_steps
        # It counts neither a gradient that it accumulates nor one that overflowed.
        count_if_moved = ops.add(inner.iterations, 1) if may_skip and member.after else None
        self.accumulation.apply(member, by_term, counts, replicas)
        if member.after:
            _when(not may_skip or ops.equal(inner.iterations, count_if_moved), member.after, {})
        return measures

    def _test_shared(self, shared: SharedLoss, data: Any, replicas: Replicas) -> Logs:
        with shared.regularizers.watching():
            return replicas.sum(functools.partial(self._test_shard, shared), data)

    def _test_shard(self, shared: SharedLoss, shard: Shard) -> Logs:
        with losses_of(self._model, shard):
            if self.planner.tests_only_metrics:
                x, y, weights = keras.utils.unpack_x_y_sample_weight(shard.data)
                y_pred = _keras.forward(self._model, x, training=False)
                with compiled.watching(self._model, shard, []):
                    logs = self._model.compute_metrics(x, y, y_pred, sample_weight=weights)
                return shard.weigh_logs(logs)
            made = self._evaluate(shared, shard, False)
            return shard.weigh_logs(made.record(made.outputs))

    def _evaluate(self, shared: SharedLoss, shard: Shard, training: bool) -> Evaluation:
        names, identities = shared.names, self.planner.identities
        if shared.loss is None:
            return compiled.evaluate(self.logs, names, shard, training)
        result = shared.loss(shard.data, training)
        values, extras = losses.custom_losses(result, names, identities)
        values, count = shared.regularizers.added_to(values), extras.pop(COUNT, None)
        entries, counts = losses.counted([*values.values(), *extras.values()], count, shard)
        first = next(name for name in identities if identities[name] == shared.identity)
        terms = {name: (first, losses.first_entry(result, name)) for name in names}
        tracker = functools.partial(self.logs.tracker, writer=shared.identity)
        means = [tracker(f"{name}_loss", update=name, term=terms[name]) for name in values]
        means += [tracker(key, update=names[0]) for key in extras]
        wanted = [member.is_wanted for member in shared.members] + [True] * len(extras)

        def record(outputs: Any) -> Logs:
            entries, counts = outputs
            weight = counts[MAIN] if counts else losses.rows_of(shard.data, self._leaders)
            for mean, value, is_wanted in zip(means, entries, wanted, strict=True):
                _when(is_wanted, functools.partial(mean.update_state, value, weight), {})
            return {}

        weighed = {id(loss): shard.weigh(loss) for loss in entries[: len(names)]}
        own = {name: weighed[id(loss)] for name, loss in zip(names, entries, strict=False)}
        return Evaluation(objectives=own, outputs=(entries, counts), record=record, counts=counts)

    def _final_logs(self, computed: Logs, plan: list[SharedLoss], replicas: Replicas) -> Logs:
        """Returns what `compute_metrics` returned, unless that is partial or out of date."""
        is_plain = replicas is _SINGLE and not self.planner.differ
        if computed and is_plain and not any(shared.loss for shared in plan):
            return computed
        return replicas.logs(self._model, computed)


def _asked(shared: SharedLoss, data: Any, replicas: Replicas) -> SharedLoss | None:
    """Returns it without the updates that surely do not want the batch, if any is left."""
    if not any(member.when for member in shared.members):
        return shared
    answers = ((m, replicas.holds(functools.partial(wants, m), data)) for m in shared.members)
    members = [dataclasses.replace(m, is_wanted=one) for m, one in answers if one is not False]
    return dataclasses.replace(shared, members=members) if members else None


def _without_trailing_none(data: Any) -> Any:
    """Gives `train_on_batch`'s `(x, None, None)` the form that the same arrays have in `fit`."""
    if isinstance(data, Parts):
        return Parts(data.total_rows, *map(_without_trailing_none, data.batches))
    if type(data) is tuple and len(data) == 3 and data[2] is None:
        return keras.utils.pack_x_y_sample_weight(*data)
    return data


# A condition is a tensor, or a Python bool if it is the same at every step and needs no branch.


def _either(conditions: list[Any]) -> Any:
    is_certain = not conditions or any(condition is True for condition in conditions)
    return is_certain or functools.reduce(ops.logical_or, conditions)


def _negated(condition: Any) -> Any:
    return not condition if isinstance(condition, bool) else ops.logical_not(condition)


def _when(condition: Any, action: Callable[[], Any], otherwise: Measures) -> Any:
    """Unless the action runs at every step, its result keeps only the keys of `otherwise`."""
    if isinstance(condition, bool):
        return action() if condition else otherwise

    def branch() -> Measures:
        result = action()
        return {key: result[key] for key in otherwise}

    return backend.when(condition, branch, otherwise)


def _repeat(times: int, action: Callable[[], Measures], zeros: Measures) -> Measures:
    return action() if times == 1 else backend.repeat(times, action, zeros)
