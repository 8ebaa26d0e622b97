"""The step of a model with updates, written once for all backends."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasloop import _keras
from kerasloop.backend import backend
from kerasloop.updates import losses
from kerasloop.updates.building import (
    forward_pass,
    has_call,
    mark_built,
    mark_built_if_without_call,
)
from kerasloop.updates.group import has_group
from kerasloop.updates.logs import FedMetrics, UpdateLogs
from kerasloop.updates.losses import Evaluation, Member, SharedLoss
from kerasloop.updates.ownership import (
    DEFAULT,
    after_function,
    loss_function,
    loss_identity,
    owned_variables,
)
from kerasloop.updates.replicas import Replicas, Shard, SingleReplica
from kerasloop.updates.update import Update
from kerasloop.updates.variables import preserved, step_variables
from kerasloop.utils.checks import warn
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.scopes import Scope
from kerasloop.utils.wrapping import patched

_SINGLE = SingleReplica()


class UpdateStep:
    """The `train_step` and `test_step` that run a model's updates in order.

    A single optimizer counts as one update, which runs here only among replicas.

    If an update has `validate=False`, the two steps `differ`: each takes its own kind of batch,
    calls its own losses and logs only the metrics that it feeds.
    """

    def __init__(self, model: keras.Model) -> None:
        self.logs = UpdateLogs(model)
        self.optimizer = model.optimizer
        self._model = model
        self._group = model.optimizer if has_group(model) else None
        self._updates = self._group.updates if self._group else {DEFAULT: Update(model.optimizer)}
        self._optimizers = self._group.by_name if self._group else {DEFAULT: model.optimizer}
        self._identities = {name: loss_identity(model, u) for name, u in self._updates.items()}
        self._tested = [name for name, update in self._updates.items() if update.validate]
        self.differ = len(self._tested) < len(self._updates)
        self.is_testing = False  # Set only if the steps differ.
        self.built_for_fit: set[bool] = set()  # By `is_testing`, what Keras's `fit` has built.
        self._fed = {False: FedMetrics(), True: FedMetrics()}  # By `is_testing`.
        self._is_reading = False  # The model's metrics, for the logs.
        self._test_plan: list[tuple[SharedLoss, list[str]]] | None = None
        self._plan: list[SharedLoss] | None = None
        self._planned_for: list[int] = []  # The ids of the weights that were trainable.

    @property
    def has_compiled_loss(self) -> bool:
        """Whether the present kind of step calls the model, for its compiled loss or metrics."""
        return None in self._present_identities().values()

    def testing(self, is_testing: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Surrounds whatever builds for one kind of step, runs it or reads its logs."""
        return patched(self, is_testing=is_testing) if self.differ else contextlib.nullcontext()

    def check(self) -> None:
        """Raises now whatever is already known to be wrong."""
        for name, update in self._updates.items():
            loss_function(self._model, name, update)
            after_function(self._model, name, update)
        if self._is_built():
            owned_variables(self._model, self._updates)
            mark_built_if_without_call(self._model)

    def check_testable(self) -> None:
        model = self._model
        has_metrics = _keras.compiled_metrics(model) or is_overridden(model, "compute_metrics")
        if not (self._tested or (has_call(model) and (has_metrics or _has_loss(model)))):
            raise ValueError(
                "There is nothing to validate or evaluate: every update has `validate=False`. "
                "Give the model a `call`, and pass `loss` or `metrics` to `compile`."
            )

    def build(self, data: Any) -> None:
        """Builds the layers that the present kind of step calls."""
        (self._plan_test if self.is_testing else self._plan_training)(_without_trailing_none(data))

    def train(self, data: Any, replicas: Replicas = _SINGLE) -> dict[str, Any]:
        with self.testing(False):
            with self._watching():
                logs, plan = self._run_updates(_without_trailing_none(data), replicas)
            return self._final_logs(logs, plan, replicas)

    def test(self, data: Any, replicas: Replicas = _SINGLE) -> dict[str, Any]:
        data = _without_trailing_none(data)
        logs: dict[str, Any] = {}
        with self.testing():
            with self._watching():
                for shared, names in (plan := self._plan_test(data)):
                    logs |= replicas.sum(functools.partial(self._test_shard, shared, names), data)
            return self._final_logs(logs, [shared for shared, _ in plan], replicas)

    def listed_metrics(self, metrics: list[keras.Metric]) -> list[keras.Metric]:
        """Returns what `model.metrics` lists of those that Keras finds."""
        compiled = None if self.has_compiled_loss else _keras.compiled_metrics(self._model)
        if compiled and not compiled.built:
            metrics = [metric for metric in metrics if metric is not compiled]
        return self._fed[self.is_testing].among(metrics) if self._is_reading else metrics

    def results(self, read_metrics: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        with patched(self, _is_reading=True) if self.differ else contextlib.nullcontext():
            results = read_metrics()
        trackers = self._fed[self.is_testing].among(self.logs.trackers.values())
        return self.logs.added_to(results, trackers, sums_losses=not self.has_compiled_loss)

    def idle_keys(self) -> set[str]:
        is_steady = not self.logs.trackers and all(u.every == 1 for u in self._updates.values())
        if self._plan is None or is_steady or self.is_testing:
            return set()
        return self.logs.idle_keys(sums_losses=not self.has_compiled_loss)

    # Planning

    def _present_identities(self) -> dict[str, Any]:
        """Returns the loss of each update that takes part in the present kind of step."""
        if not self.is_testing:
            return self._identities
        return {name: self._identities[name] for name in self._tested} or {DEFAULT: None}

    def _plan_test(self, data: Any) -> list[tuple[SharedLoss, list[str]]]:
        """Returns each distinct loss, with the updates that log it."""
        if not self.differ:
            plan = self._plan_training(data)
            return [
                (shared, [name for p in plan if p.identity == identity for name in p.names])
                for identity, shared in {shared.identity: shared for shared in plan}.items()
            ]
        if self._test_plan is None:  # Without owners: training's layers may not be built yet.
            self.check_testable()
            if not self._is_built():
                self._build_layers(data)
            identities = self._present_identities()
            self._test_plan = [
                (
                    SharedLoss([], loss, identity),
                    [n for n in identities if identities[n] == identity],
                )
                for identity, loss in self._distinct_losses().items()
            ]
        return self._test_plan

    def _plan_training(self, data: Any) -> list[SharedLoss]:
        """Plans again after a layer is frozen, as Keras's own step looks at each trace."""
        if self._plan is None or self._planned_for != self._trainable_ids():
            if self._plan is None and not self._is_built():
                self._build_layers(data)
            mark_built_if_without_call(self._model)
            plan = self._make_plan()
            if len(plan) > 1 and backend().is_eager(self._model):
                self._dry_run(data, plan)
            self._plan, self._planned_for = plan, self._trainable_ids()
        return self._plan

    def _trainable_ids(self) -> list[int]:
        return list(map(id, self._model.trainable_weights))

    def _is_built(self) -> bool:
        waits_for_call = self.has_compiled_loss and not self._model.built
        return not waits_for_call and all(layer.built for layer in _keras.sublayers(self._model))

    def _distinct_losses(self) -> dict[Any, Callable[..., Any] | None]:
        """Returns those of the present kind of step, by identity."""
        return {
            identity: identity and loss_function(self._model, name, self._updates[name])
            for name, identity in self._present_identities().items()
        }

    def _make_plan(self) -> list[SharedLoss]:
        plan: list[SharedLoss] = []
        owned, functions = owned_variables(self._model, self._updates), self._distinct_losses()
        for name, update in self._updates.items():
            if not owned[name]:
                continue
            identity, after = self._identities[name], after_function(self._model, name, update)
            if (plan and (plan[-1].identity, plan[-1].repeat)) != (identity, update.repeat):
                plan.append(SharedLoss([], functions[identity], identity, update.repeat))
            member = Member(name, self._optimizers[name], owned[name], update.every, after)
            plan[-1].members.append(member)
        if not plan:
            if not self.has_compiled_loss:
                raise ValueError("Every update is frozen, so there is nothing to train or to log.")
            warn("The model does not have any trainable weights.")
        if self.has_compiled_loss and all(shared.loss for shared in plan):
            plan.append(SharedLoss([], None))  # It moves nothing, but the logs need it.
        return plan

    def _build_optimizers(self, plan: list[SharedLoss]) -> None:
        for member in (member for shared in plan for member in shared.members):
            if not member.optimizer.built:
                with backend().outside_step(self._model):
                    member.optimizer.build(member.variables)

    def _build_layers(self, data: Any) -> None:
        distinct, training = self._distinct_losses(), not self.is_testing

        def call_each(batch: Any) -> None:
            for loss in distinct.values():
                if loss is None:
                    forward_pass(self._model, batch)
                else:
                    loss(batch, training)

        backend().build_by_calling(self._model, call_each, data)

    def _dry_run(self, data: Any, plan: list[SharedLoss]) -> None:
        """Finds a later update's faults before an earlier one has moved, as a trace would."""
        with preserved(step_variables(self._model, self._metrics()).values()), Scope():
            with self._watching():
                for shared in plan:
                    self._train_shard(shared, True, Shard(data))
            self._model.get_metrics_result()

    # Running

    def _metrics(self) -> list[keras.Metric]:
        return [*self._model.metrics, *self.logs.trackers.values()]

    def _watching(self) -> contextlib.AbstractContextManager[Any]:
        fed = self._fed[self.is_testing]
        return fed.watching(self._metrics) if self.differ else contextlib.nullcontext()

    def _run_updates(
        self, data: Any, replicas: Replicas
    ) -> tuple[dict[str, Any], list[SharedLoss]]:
        plan = self._plan_training(data)
        self._build_optimizers(plan)
        logs: dict[str, Any] = {}
        recorded: Any = False  # Whether the compiled metrics have seen this step's batch.
        for shared in plan:
            due = {member.name: self._is_due(member) for member in shared.members}
            runs = _either(list(due.values())) if due else True
            records = True if shared.loss else _negated(recorded)
            run = functools.partial(self._run_shared, shared, data, replicas, due, records)
            with backend().lifting_variables(self._model):
                logs |= _when(runs, run) or {}
            if shared.loss is None:
                recorded = _either([recorded, runs] if recorded is not False else [runs])
        if self._group:
            self._group.iterations.assign_add(1)
        mark_built(self._model)
        return logs, plan

    def _is_due(self, member: Member) -> Any:
        if self._group is None or member.every == 1:
            return True
        return ops.equal(ops.convert_to_tensor(self._group.iterations) % member.every, 0)

    def _run_shared(
        self, shared: SharedLoss, data: Any, replicas: Replicas, due: dict[str, Any], records: Any
    ) -> dict[str, Any]:
        def once(records: Any) -> dict[str, Any]:
            found, logs = replicas.sum(functools.partial(self._train_shard, shared, records), data)
            for member in shared.members:
                apply = functools.partial(_apply, member, found[member.name])
                _when(len(due) == 1 or due[member.name], apply)
            return logs

        if shared.loss:
            _repeat(shared.repeat, lambda: once(True))
            return {}
        logs = once(records)
        _repeat(shared.repeat - 1, lambda: once(False))
        return logs

    def _train_shard(self, shared: SharedLoss, records: Any, shard: Shard) -> tuple[Any, Any]:
        evaluate = functools.partial(self._evaluate, shared, shared.names, shard, True)
        record, found = losses.gradients(shared.members, evaluate)
        return found, shard.weigh_logs(_when(records, record) or {})

    def _test_shard(self, shared: SharedLoss, names: list[str], shard: Shard) -> dict[str, Any]:
        if not (self._tested or _has_loss(self._model)):
            return losses.measure(self._model, shard)
        _, outputs, record = self._evaluate(shared, names, shard, False)
        return shard.weigh_logs(record(outputs))

    def _evaluate(
        self, shared: SharedLoss, names: list[str], shard: Shard, training: bool
    ) -> Evaluation:
        if shared.loss is None:
            return losses.compiled_evaluation(self._model, names, shard, training)
        result = shared.loss(shard.data, training)
        values, extras = losses.custom_losses(result, names, self._identities)
        terms = {name: (shared.identity, losses.first_entry(result, name)) for name in names}
        tracker = functools.partial(self.logs.tracker, writer=shared.identity)
        means = [tracker(f"{name}_loss", update=name, term=terms[name]) for name in values]
        means += [tracker(key, update=names[0]) for key in extras]

        def record(outputs: list[Any]) -> dict[str, Any]:
            for mean, value in zip(means, outputs, strict=True):
                mean.update_state(value, sample_weight=shard.rows)
            return {}

        weighed = {id(loss): shard.weigh_mean(loss) for loss in values.values()}
        objectives = {name: weighed[id(loss)] for name, loss in values.items()}
        return Evaluation(objectives, [*values.values(), *extras.values()], record)

    def _final_logs(
        self, computed: dict[str, Any], plan: list[SharedLoss], replicas: Replicas
    ) -> dict[str, Any]:
        """Returns what `compute_metrics` returned, unless that is partial or out of date."""
        is_plain = replicas is _SINGLE and not self.differ
        if computed and is_plain and not any(shared.loss for shared in plan):
            return computed
        compiled = _keras.compiled_metrics(self._model)
        if compiled and not compiled.built and not (self.is_testing or self._tests_compiled()):
            warn(
                "The compiled metrics are not logged, since no update uses the compiled loss and "
                "no loss calls `self.compute_metrics(x, y, y_pred)`."
            )
        return computed | self._model.get_metrics_result()

    def _tests_compiled(self) -> bool:
        with self.testing():
            return self.has_compiled_loss


def _apply(member: Member, gradients: list[Any]) -> None:
    backend().apply(member.optimizer, gradients, member.variables)
    if member.after:
        member.after()


def _has_loss(model: keras.Model) -> bool:
    return bool(model.loss) or is_overridden(model, "compute_loss")


def _without_trailing_none(data: Any) -> Any:
    """Gives `train_on_batch`'s `(x, None, None)` the form that the same arrays have in `fit`."""
    if type(data) is tuple and len(data) == 3 and data[2] is None:
        return keras.utils.pack_x_y_sample_weight(*data)
    return data


# A condition is a tensor, or a Python bool if it is the same at every step and needs no branch.


def _either(conditions: list[Any]) -> Any:
    is_certain = any(condition is True for condition in conditions)
    return is_certain or functools.reduce(ops.logical_or, conditions)


def _negated(condition: Any) -> Any:
    return not condition if isinstance(condition, bool) else ops.logical_not(condition)


def _when(condition: Any, action: Callable[[], Any]) -> Any:
    """Returns the action's result only if it runs at every step."""
    if isinstance(condition, bool):
        return action() if condition else None
    return backend().when(condition, action)


def _repeat(times: int, action: Callable[[], Any]) -> None:
    if times == 1:
        action()
    elif times:
        backend().repeat(times, action)
