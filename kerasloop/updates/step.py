"""The training step and the test step of a model with updates."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.updates.building import (
    build_by_calling,
    forward_pass,
    mark_built,
    mark_built_if_without_call,
    variables_outside_trace,
    without_effect,
)
from kerasloop.updates.group import OptimizerGroup
from kerasloop.updates.logs import UpdateLogs
from kerasloop.updates.ownership import DEFAULT, loss_function, loss_identity, owned_variables
from kerasloop.updates.passes import (
    Evaluation,
    Member,
    Pass,
    compiled_evaluation,
    either,
    first_entry,
    gradients,
    own_losses,
)
from kerasloop.updates.shards import Here, Replicas, Shard
from kerasloop.updates.update import Update
from kerasloop.variables import preserved, unsaved_variables

_HERE = Here()


class UpdateStep:
    """Made by `compile`. A single optimizer is one update, which matters only among replicas."""

    def __init__(self, model: keras.Model) -> None:
        self.logs = UpdateLogs(model)
        self.optimizer = model.optimizer
        self._model = model
        self._group = model.optimizer if isinstance(model.optimizer, OptimizerGroup) else None
        self._updates = self._group.updates if self._group else {DEFAULT: Update(model.optimizer)}
        self._optimizers = self._group.by_name if self._group else {DEFAULT: model.optimizer}
        self._identities = {name: loss_identity(model, u) for name, u in self._updates.items()}
        self.has_compiled_loss = None in self._identities.values()
        self._passes: list[Pass] | None = None
        self._planned_for: list[int] = []  # The ids of the weights that were trainable.

    def check(self) -> None:
        """Raises now whatever is already known to be wrong."""
        self._losses()
        if self._is_built():
            owned_variables(self._model, self._updates)
            mark_built_if_without_call(self._model)

    def build(self, data: Any) -> list[Pass]:
        """Plans again after a layer is frozen, as Keras's own step looks at each trace."""
        if self._passes is None or self._planned_for != self._trainable_ids():
            if self._passes is None and not self._is_built():
                self._build_layers(data)
            mark_built_if_without_call(self._model)
            passes = self._plan()
            if tf.executing_eagerly() and len(passes) > 1 and not _keras.strategy_of(self._model):
                self._rehearse(data, passes)
            self._passes, self._planned_for = passes, self._trainable_ids()
        return self._passes

    def train(self, data: Any, replicas: Replicas = _HERE) -> dict[str, Any]:
        data = _without_trailing_none(data)
        passes = self.build(data)
        self._build_optimizers(passes)
        logs: dict[str, Any] = {}
        recorded: Any = False  # Whether the compiled metrics have seen this step's batch.
        for shared in passes:
            due = {member.name: self._is_due(member) for member in shared.members}
            runs = either(list(due.values())) if due else True
            records = True if shared.loss else _negated(recorded)
            run = functools.partial(self._run_pass, shared, data, replicas, due, records)
            with variables_outside_trace(self._model):  # Not inside a branch or a loop either.
                logs |= _when(runs, run) or {}
            if shared.loss is None:
                recorded = either([recorded, runs] if recorded is not False else [runs])
        if self._group:
            self._group.iterations.assign_add(1)
        mark_built(self._model)
        return self._final_logs(logs, passes, replicas)

    def test(self, data: Any, replicas: Replicas = _HERE) -> dict[str, Any]:
        data = _without_trailing_none(data)
        passes = self.build(data)
        logs: dict[str, Any] = {}
        for identity, shared in {shared.identity: shared for shared in passes}.items():
            names = [name for p in passes if p.identity == identity for name in p.names]
            logs |= replicas.sum(functools.partial(self._test_shard, shared, names), data)
        return self._final_logs(logs, passes, replicas)

    def results(self, metric_results: dict[str, Any]) -> dict[str, Any]:
        return self.logs.added_to(metric_results, sums_losses=not self.has_compiled_loss)

    def idle_keys(self) -> set[str]:
        if self._passes is None or all(u.every == 1 for u in self._updates.values()):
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

    def _plan(self) -> list[Pass]:
        passes: list[Pass] = []
        owned, losses = owned_variables(self._model, self._updates), self._losses()
        for name, update in self._updates.items():
            if not owned[name]:
                continue
            shares = passes and (passes[-1].identity, passes[-1].repeat)
            if shares != (self._identities[name], update.repeat):
                passes.append(Pass([], losses[name], self._identities[name], update.repeat))
            passes[-1].members.append(
                Member(name, self._optimizers[name], owned[name], update.every)
            )
        if not passes:
            if not self.has_compiled_loss:
                raise ValueError("Every update is frozen, so there is nothing to train or to log.")
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        if self.has_compiled_loss and all(shared.loss for shared in passes):
            passes.append(Pass([], None))  # It moves nothing, but `loss` and the metrics need it.
        return passes

    def _build_optimizers(self, passes: list[Pass]) -> None:
        for member in (member for shared in passes for member in shared.members):
            if not member.optimizer.built:
                with tf.init_scope(), _keras.scope_of(self._model):
                    member.optimizer.build(member.variables)

    def _build_layers(self, data: Any) -> None:
        distinct = {self._identities[name]: loss for name, loss in self._losses().items()}

        def call_each(batch: Any) -> None:
            for loss in distinct.values():
                if loss is None:
                    forward_pass(self._model, batch)
                else:
                    loss(batch, True)

        build_by_calling(self._model, call_each, data)

    def _rehearse(self, data: Any, passes: list[Pass]) -> None:
        """Finds a later update's faults before an earlier one has moved, as a trace would."""
        with preserved(unsaved_variables(self._model).values()), without_effect():
            for shared in passes:
                evaluate = functools.partial(
                    self._evaluate, shared, shared.names, Shard(data), True
                )
                gradients(shared.members, evaluate)[0].record()
            self._model.get_metrics_result()

    # Running

    def _is_due(self, member: Member) -> Any:
        if self._group is None or member.every == 1:
            return True
        return tf.equal(tf.convert_to_tensor(self._group.iterations) % member.every, 0)

    def _run_pass(
        self, shared: Pass, data: Any, replicas: Replicas, due: dict[str, Any], records: Any
    ) -> dict[str, Any]:
        def once(records: Any) -> dict[str, Any]:
            found, logs = replicas.sum(functools.partial(self._train_shard, shared, records), data)
            for member in shared.members:
                apply = functools.partial(
                    member.optimizer.apply, found[member.name], member.variables
                )
                _when(len(due) == 1 or due[member.name], apply)
            return logs

        if shared.loss:
            _repeat(shared.repeat, lambda: once(True))
            return {}
        logs = once(records)
        _repeat(shared.repeat - 1, lambda: once(False))
        return logs

    def _train_shard(self, shared: Pass, records: Any, shard: Shard) -> tuple[Any, Any]:
        evaluate = functools.partial(self._evaluate, shared, shared.names, shard, True)
        evaluation, found = gradients(shared.members, evaluate)
        return found, _share_of(_when(records, evaluation.record) or {}, shard)

    def _test_shard(self, shared: Pass, names: list[str], shard: Shard) -> dict[str, Any]:
        return _share_of(self._evaluate(shared, names, shard, False).record(), shard)

    def _evaluate(self, shared: Pass, names: list[str], shard: Shard, training: bool) -> Evaluation:
        if shared.loss is None:
            return compiled_evaluation(self._model, names, shard, training)
        result = shared.loss(shard.data, training)
        losses, extras = own_losses(result, names, self._identities)
        terms = {name: (shared.identity, first_entry(result, name)) for name in names}
        tracker = functools.partial(self.logs.tracker, writer=shared.identity)
        entries = [(tracker(f"{n}_loss", update=n, term=terms[n]), v) for n, v in losses.items()]
        entries += [(tracker(k, update=names[0]), v) for k, v in extras.items()]

        def record() -> dict[str, Any]:
            for mean, value in entries:
                mean.update_state(value, sample_weight=shard.rows)
            return {}

        weighed = {id(loss): shard.weigh_mean(loss) for loss in losses.values()}
        return Evaluation({name: weighed[id(loss)] for name, loss in losses.items()}, record)

    def _final_logs(
        self, computed: dict[str, Any], passes: list[Pass], replicas: Replicas
    ) -> dict[str, Any]:
        """Returns what `compute_metrics` returned, unless that is partial or out of date."""
        if computed and replicas is _HERE and not any(shared.loss for shared in passes):
            return computed
        compiled = _keras.compiled_metrics(self._model)
        if compiled and not compiled.built:
            warnings.warn(
                "The compiled metrics are not logged, since no update uses the compiled loss and "
                "no loss calls `self.compute_metrics(x, y, y_pred)`.",
                stacklevel=2,
            )
        return computed | self._model.get_metrics_result()


def _without_trailing_none(data: Any) -> Any:
    """Gives `train_on_batch`'s `(x, None, None)` the form that the same arrays have in `fit`."""
    if type(data) is tuple and len(data) == 3 and data[2] is None:
        return keras.utils.pack_x_y_sample_weight(*data)
    return data


def _share_of(logs: dict[str, Any], shard: Shard) -> dict[str, Any]:
    if shard.share is None:
        return logs
    return {key: tf.cast(value, "float32") * shard.share for key, value in logs.items()}


def _negated(condition: Any) -> Any:
    return not condition if isinstance(condition, bool) else tf.logical_not(condition)


def _when(condition: Any, action: Callable[[], Any]) -> Any:
    """Returns the action's result only if it runs at every step."""
    if isinstance(condition, bool):
        return action() if condition else None

    def branch() -> None:
        action()

    tf.cond(condition, branch, lambda: None)
    return None


def _repeat(times: int, action: Callable[[], Any]) -> None:
    def body(done: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [done + 1]

    if times == 1:
        action()
    elif times:
        tf.while_loop(
            lambda done: done < times, body, [0], parallel_iterations=1, maximum_iterations=times
        )
