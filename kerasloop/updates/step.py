"""The step of a model with updates, written once for all backends."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasloop import _keras
from kerasloop.backend import backend
from kerasloop.updates import losses
from kerasloop.updates.building import forward_pass, mark_built, mark_built_if_without_call
from kerasloop.updates.group import has_group
from kerasloop.updates.logs import UpdateLogs
from kerasloop.updates.losses import Evaluation, Member, SharedLoss
from kerasloop.updates.ownership import DEFAULT, loss_function, loss_identity, owned_variables
from kerasloop.updates.replicas import Replicas, Shard, SingleReplica
from kerasloop.updates.update import Update
from kerasloop.updates.variables import preserved, step_variables
from kerasloop.utils.checks import warn
from kerasloop.utils.scopes import Scope

_SINGLE = SingleReplica()


class UpdateStep:
    """The `train_step` and `test_step` that run a model's updates in order.

    A single optimizer counts as one update, which runs here only among replicas.
    """

    def __init__(self, model: keras.Model) -> None:
        self.logs = UpdateLogs(model)
        self.optimizer = model.optimizer
        self._model = model
        self._group = model.optimizer if has_group(model) else None
        self._updates = self._group.updates if self._group else {DEFAULT: Update(model.optimizer)}
        self._optimizers = self._group.by_name if self._group else {DEFAULT: model.optimizer}
        self._identities = {name: loss_identity(model, u) for name, u in self._updates.items()}
        self.has_compiled_loss = None in self._identities.values()
        self._plan: list[SharedLoss] | None = None
        self._planned_for: list[int] = []  # The ids of the weights that were trainable.

    def check(self) -> None:
        """Raises now whatever is already known to be wrong."""
        self._losses()
        if self._is_built():
            owned_variables(self._model, self._updates)
            mark_built_if_without_call(self._model)

    def build(self, data: Any) -> list[SharedLoss]:
        """Plans again after a layer is frozen, as Keras's own step looks at each trace."""
        data = _without_trailing_none(data)
        if self._plan is None or self._planned_for != self._trainable_ids():
            if self._plan is None and not self._is_built():
                self._build_layers(data)
            mark_built_if_without_call(self._model)
            plan = self._make_plan()
            if len(plan) > 1 and backend().is_eager(self._model):
                self._dry_run(data, plan)
            self._plan, self._planned_for = plan, self._trainable_ids()
        return self._plan

    def train(self, data: Any, replicas: Replicas = _SINGLE) -> dict[str, Any]:
        data = _without_trailing_none(data)
        plan = self.build(data)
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
        return self._final_logs(logs, plan, replicas)

    def test(self, data: Any, replicas: Replicas = _SINGLE) -> dict[str, Any]:
        data = _without_trailing_none(data)
        plan = self.build(data)
        logs: dict[str, Any] = {}
        for identity, shared in {shared.identity: shared for shared in plan}.items():
            names = [name for p in plan if p.identity == identity for name in p.names]
            logs |= replicas.sum(functools.partial(self._test_shard, shared, names), data)
        return self._final_logs(logs, plan, replicas)

    def results(self, metric_results: dict[str, Any]) -> dict[str, Any]:
        return self.logs.added_to(metric_results, sums_losses=not self.has_compiled_loss)

    def idle_keys(self) -> set[str]:
        is_steady = not self.logs.trackers and all(u.every == 1 for u in self._updates.values())
        if self._plan is None or is_steady:
            return set()
        return self.logs.idle_keys(sums_losses=not self.has_compiled_loss)

    # Planning

    def _trainable_ids(self) -> list[int]:
        return list(map(id, self._model.trainable_weights))

    def _is_built(self) -> bool:
        waits_for_call = self.has_compiled_loss and not self._model.built
        return not waits_for_call and all(layer.built for layer in _keras.sublayers(self._model))

    def _losses(self) -> dict[str, Callable[..., Any] | None]:
        return {name: loss_function(self._model, name, u) for name, u in self._updates.items()}

    def _make_plan(self) -> list[SharedLoss]:
        plan: list[SharedLoss] = []
        owned, functions = owned_variables(self._model, self._updates), self._losses()
        for name, update in self._updates.items():
            if not owned[name]:
                continue
            shares = plan and (plan[-1].identity, plan[-1].repeat)
            if shares != (self._identities[name], update.repeat):
                plan.append(SharedLoss([], functions[name], self._identities[name], update.repeat))
            plan[-1].members.append(Member(name, self._optimizers[name], owned[name], update.every))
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
        distinct = {self._identities[name]: loss for name, loss in self._losses().items()}

        def call_each(batch: Any) -> None:
            for loss in distinct.values():
                if loss is None:
                    forward_pass(self._model, batch)
                else:
                    loss(batch, True)

        backend().build_by_calling(self._model, call_each, data)

    def _dry_run(self, data: Any, plan: list[SharedLoss]) -> None:
        """Finds a later update's faults before an earlier one has moved, as a trace would."""
        metrics = [*self._model.metrics, *self.logs.trackers.values()]
        with preserved(step_variables(self._model, metrics).values()), Scope():
            for shared in plan:
                self._train_shard(shared, True, Shard(data))
            self._model.get_metrics_result()

    # Running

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
                arguments = member.optimizer, found[member.name], member.variables
                apply = functools.partial(backend().apply, *arguments)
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
        if computed and replicas is _SINGLE and not any(shared.loss for shared in plan):
            return computed
        compiled = _keras.compiled_metrics(self._model)
        if compiled and not compiled.built:
            warn(
                "The compiled metrics are not logged, since no update uses the compiled loss and "
                "no loss calls `self.compute_metrics(x, y, y_pred)`."
            )
        return computed | self._model.get_metrics_result()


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
