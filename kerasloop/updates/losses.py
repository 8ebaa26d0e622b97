"""Calling a loss, checking what it returns, taking its gradients, and logging its mean."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
from keras import ops

from kerasloop import _keras, backend
from kerasloop.backend.base import Shard
from kerasloop.data.batch import Leaders
from kerasloop.updates.replicas import count_in_batch
from kerasloop.updates.variables import members
from kerasloop.utils.checks import listed
from kerasloop.utils.wrapping import patched, wrapped

Logs = dict[str, Any]
Gradients = dict[int, Any]  # By a variable's place in its update. One that is idle has no entry.

MAIN = "main"  # The term of a loss that Keras's own mean and accumulators hold.
COUNT, LOSS = "count", "loss"  # Entries that a loss may return.
_TERM = "kerasloop/"  # The means of the other terms have names that begin so, and are not logged.


class Regularizers:
    """The penalties of some updates' variables, which each objective holds exactly once.

    The loss may add them itself, as by `sum(self.losses)`. It then gets their values without a
    gradient, so that its logs stay as it wrote them. The gradient always comes from `added_to`.
    """

    def __init__(self, variables: Mapping[str, list[keras.Variable]]) -> None:
        self._by_update = {
            name: [(v, v.regularizer) for v in owned if v.regularizer is not None]
            for name, owned in variables.items()
        }
        self._seen: set[int] = set()  # The ids of the variables whose penalty the loss has taken.

    def watching(self) -> contextlib.ExitStack:
        """Surrounds one call of the loss, on all replicas."""
        self._seen, stack = set(), contextlib.ExitStack()
        for variable, _ in (pair for pairs in self._by_update.values() for pair in pairs):
            note = functools.partial(self._without_gradient, id(variable))
            stack.enter_context(wrapped([variable], _keras.REGULARIZER, note))
        return stack

    def added_to(self, losses: Logs) -> Logs:
        """Updates that were given one value still share one, and so their backward pass."""
        totals = {id(loss): loss for loss in losses.values()}
        for name, loss in losses.items():
            for variable, regularizer in self._by_update.get(name, ()):
                penalty = ops.cast(ops.sum(regularizer(variable.value)), ops.dtype(loss))
                if id(variable) in self._seen:
                    penalty = penalty - ops.stop_gradient(penalty)
                totals[id(loss)] = totals[id(loss)] + penalty
        return {name: totals[id(loss)] for name, loss in losses.items()}

    def _without_gradient(self, key: int, regularizer: Callable[[Any], Any], value: Any) -> Any:
        self._seen.add(key)
        return ops.stop_gradient(regularizer(value))


@dataclasses.dataclass
class Member:
    """One update's optimizer, and the variables that it moves."""

    name: str
    optimizer: keras.Optimizer
    variables: list[keras.Variable]
    every: int = 1
    after: Callable[[], Any] | None = None
    _: dataclasses.KW_ONLY
    when: Callable[[Any], Any] | None = None
    is_wanted: Any = True  # What `when` has said of the present batch.


@dataclasses.dataclass
class SharedLoss:
    """Neighbouring updates that share one call of a loss."""

    members: list[Member]
    loss: Callable[..., Any] | None  # None is the compiled loss.
    identity: Any = None
    repeat: int = 1

    def __post_init__(self) -> None:
        self.names = [member.name for member in self.members]
        penalized = self.members if self.loss else []  # The compiled loss holds its own penalties.
        self.regularizers = Regularizers({member.name: member.variables for member in penalized})


@dataclasses.dataclass(kw_only=True)
class Evaluation:
    """The result of a loss on one replica's rows."""

    objectives: Logs  # By update. Their sum over the replicas is the batch's loss.
    # What `record` needs of the loss's tensors. On JAX no closure can carry them out.
    outputs: Any
    record: Callable[[Any], Logs]  # Updates the metrics, and returns any logs it has.
    counts: Logs  # What each term divides by. A plain mean over the rows has none.
    terms: Logs | None = None  # If there are several, their objectives.
    # If some outputs have no labels, the sums of the others' losses and of their predictions. An
    # empty list says that nothing else gives a gradient.
    sides: list[Any] | None = None


def custom_losses(
    result: Any, names: list[str], update_names: Mapping[str, Any]
) -> tuple[Logs, Logs]:
    """Splits what a loss returned into the losses of `names` and its other entries."""
    if not isinstance(result, Mapping):
        return dict.fromkeys(names, _scalar(result, names[0])), {}
    own = {name: _entry(result, name) for name in names}
    sharing = (name for name, loss in update_names.items() if loss == update_names[names[0]])
    extras, takes_plain_loss = {}, any(name not in result for name in sharing)
    for key, value in result.items():
        if key in update_names and update_names[key] != update_names[names[0]]:
            raise ValueError(
                f"The loss of the update {names[0]!r} returned the entry {key!r}, which collides "
                "with an update that has another loss."
            )
        if key not in update_names and not (key == LOSS and takes_plain_loss):
            extras[key] = _loggable(value, key, names[0])
    scalars = {id(value): _scalar(value, name) for name, value in own.items()}
    return {name: scalars[id(value)] for name, value in own.items()}, extras


def first_entry(result: Any, name: str) -> str | None:
    """Returns what is equal for two updates to which one loss gave the very same value."""
    if not isinstance(result, Mapping):
        return None
    return next(key for key, value in result.items() if value is _entry(result, name))


def _entry(result: Mapping[Any, Any], name: str) -> Any:
    if name not in result and LOSS not in result:
        raise ValueError(
            f"The loss of the update {name!r} returned a dict without the entry {name!r} or "
            f"{LOSS!r}. Its entries are {listed(result)}."
        )
    return result[name if name in result else LOSS]


def _scalar(value: Any, name: str) -> Any:
    if not (ops.is_tensor(value) and keras.backend.is_float_dtype(value.dtype)):
        found = f"a tensor of {value.dtype!r}" if ops.is_tensor(value) else type(value).__name__
    elif value.shape and any(length != 1 for length in value.shape):
        found = f"a tensor of shape {tuple(value.shape)}"
    else:
        scalar = ops.reshape(value, ())
        return ops.cast(scalar, "float32") if ops.dtype(scalar).endswith("16") else scalar
    raise TypeError(
        f"The loss of the update {name!r} must return the batch's mean loss as a float scalar "
        f"tensor, or a dict of them. It returned {found}."
    )


def _loggable(value: Any, key: Any, name: str) -> Any:
    try:
        tensor = ops.convert_to_tensor(value)
    except (TypeError, ValueError):
        tensor = None
    if not isinstance(key, str) or tensor is None or ops.dtype(tensor) == "string":
        raise TypeError(
            f"The loss of the update {name!r} returned the entry {key!r}, which cannot be logged. "
            f"Expected a string and a number, and received a {type(value).__name__}."
        )
    return (ops.sum if key == COUNT else ops.mean)(ops.cast(tensor, keras.config.floatx()))


def counted(means: list[Any], count: Any, shard: Shard) -> tuple[list[Any], Logs]:
    """Turns a replica's means over `count` values into its estimates of the batch's.

    A mean of nothing becomes 0. Also returns the counts, with the replica's own as `COUNT`.
    """
    if count is None:
        return means, {}
    count = ops.stop_gradient(ops.cast(count, "float32"))
    weight = count_in_batch(shard, count)
    # Among replicas, Keras's loss objects return such an estimate already.
    factor = ops.divide_no_nan(weight if shard.counts else count, weight)
    new = {id(one): ops.where(factor > 0, one * ops.cast(factor, one.dtype), 0) for one in means}
    return [new[id(one)] for one in means], {MAIN: weight, COUNT: count}


def finite_if_empty(gradients: Any, count: Any) -> Any:
    """A mean of nothing may have divided by 0."""

    def finite(gradient: Any) -> Any:
        dense = backend.dense_if_needed(gradient)
        return ops.where(ops.logical_or(count > 0, ops.isfinite(dense)), dense, 0)

    return keras.tree.map_structure(lambda one: None if one is None else finite(one), gradients)


def gradients(
    updates: list[Member], evaluate: Callable[[], Evaluation]
) -> tuple[Callable[[], Logs], Logs, Logs, dict[str, dict[str, Gradients]]]:
    """Returns what records the evaluation, its objectives, its counts, and the scaled gradients.

    Those are by update, and by term. Only an update that accumulates keeps the terms apart.
    """
    made: Any = None

    def scaled() -> tuple[Any, Any]:
        nonlocal made
        made, totals = evaluate(), dict[Any, Any]()
        for m in updates:
            terms = (accumulates(m.optimizer) and made.terms) or {MAIN: made.objectives[m.name]}
            totals |= {(m.name, key): m.optimizer.scale_loss(term) for key, term in terms.items()}
            totals |= {(m.name, index): side for index, side in enumerate(made.sides or ())}
        return totals, (made.objectives, made.outputs, made.counts)

    variables = {member.name: member.variables for member in updates}
    found, (objectives, outputs, counts) = backend.gradients(scaled, variables)
    by_update = {}
    for member in updates:
        own = {key[1]: dict(enumerate(found[key])) for key in found if key[0] == member.name}
        if made.sides is not None:
            own = _without_idle(own)
        elif all(gradient is None for one in own.values() for gradient in one.values()):
            raise ValueError(
                f"The loss of the update {member.name!r} gives no gradient to any of its "
                f"variables: {listed(variable.path for variable in member.variables)}."
            )
        by_update[member.name] = own
    return lambda: made.record(outputs), objectives, counts, by_update


def _without_idle(by_term: dict[Any, Gradients]) -> dict[str, Gradients]:
    """What serves only outputs without labels is idle, even if it has a regularizer."""
    labelled, unlabelled = by_term.pop(0, {}), by_term.pop(1, {})  # Of the evaluation's `sides`.
    idle = {at for at in labelled if labelled[at] is None and unlabelled[at] is not None}
    return {
        term: {at: one for at, one in found.items() if one is not None and at not in idle}
        for term, found in by_term.items()
    }


def accumulates(optimizer: keras.Optimizer) -> bool:
    return any(one.gradient_accumulation_steps for one in members(optimizer))


def summed(member: Member, by_term: dict[str, Gradients]) -> list[Any]:
    """Returns the gradient of the whole loss for each of the update's variables, or None."""
    each = ([one.get(at) for one in by_term.values()] for at in range(len(member.variables)))
    present = ([gradient for gradient in terms if gradient is not None] for terms in each)
    return [sum(map(backend.dense_if_needed, g)) if g[1:] else next(iter(g), None) for g in present]


class UpdateLogs:
    """The epoch means of each update's loss, and of the other entries that a loss returns."""

    def __init__(self, model: keras.Model) -> None:
        self.trackers: dict[str, keras.metrics.Mean] = {}
        self.model = model
        self.losses: Logs = {}  # The term of `loss` that each key logs.
        self._writers: Logs = {}

    def mean(self, key: str) -> keras.metrics.Mean:
        if key not in self.trackers:
            with backend.outside_step(self.model):
                self.trackers[key] = keras.metrics.Mean(name="mean")
            self.trackers[key].name = key  # Afterwards, since a scope's name cannot be any text.
        return self.trackers[key]

    def term_tracker(self, term: str) -> keras.metrics.Mean:
        """Returns the mean of one term of the compiled loss. `loss` is their sum."""
        return _keras.loss_tracker(self.model) if term == MAIN else self.mean(_TERM + term)

    def tracker(self, key: str, writer: Any, update: str, term: Any = None) -> keras.metrics.Mean:
        """Returns the mean called `key`, which only one loss, the `writer`, may feed.

        An update's loss has a `term`. Updates with the same term count once in `loss`.
        """
        is_loss = term is not None
        if self._writers.setdefault(key, (writer, is_loss)) != (writer, is_loss):
            raise ValueError(
                f"Log names collide: the update {update!r} logs {key!r}, and so does another "
                f"loss or entry. Names in use: {listed(self.trackers)}."
            )
        if is_loss:
            self.losses[key] = term
        return self.mean(key)

    def added_to(self, results: Logs, trackers: list[keras.Metric], sums_losses: bool) -> Logs:
        if clashes := [tracker.name for tracker in trackers if tracker.name in results]:
            raise ValueError(
                f"Log names collide: {listed(clashes)} is logged by an update and by a metric of "
                f"the model. The model's metrics: {listed(results)}."
            )
        means = {tracker.name: tracker.result() for tracker in trackers}
        for key in [key for key in means if key.startswith(_TERM)]:
            results["loss"] = results.get("loss", 0.0) + means.pop(key)
        if sums_losses and self.losses:
            results["loss"] = self._total()
        # A traced step has the same keys every time, so a mean of nothing has to be some number.
        return results | {
            key: ops.where(ops.greater(self.trackers[key].count, 0), mean, math.nan)
            for key, mean in means.items()
        }

    def _total(self) -> Any:
        terms: dict[Any, list[keras.metrics.Mean]] = {}
        for key, term in self.losses.items():
            terms.setdefault(term, []).append(self.trackers[key])
        return sum(
            ops.divide_no_nan(sum(m.total for m in means), sum(m.count for m in means))
            for means in terms.values()
        )

    def idle_keys(self, sums_losses: bool) -> set[str]:
        """Returns the logs that nothing has fed since the metrics were reset."""
        idle = {key for key, tracker in self.trackers.items() if not tracker.count.numpy()}
        if sums_losses:
            return idle | {"loss"} if idle >= self.losses.keys() else idle
        if not _keras.loss_tracker(self.model).count.numpy():
            compiled = _keras.compiled_metrics(self.model)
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


def rows_of(data: Any, leaders: Leaders | None) -> Any:
    """Returns the weight of a batch in the means of the logs."""
    # A step of the user's may pass on another batch than the one that it got.
    if leaders and isinstance(data, dict) and all(key in data for key, _, _ in leaders.members):
        each = [ops.divide(rows_of(data[key], inner), unit) for key, unit, inner in leaders.members]
        return functools.reduce(ops.minimum if leaders.is_shortest else ops.maximum, each)
    arrays = (leaf for leaf in keras.tree.flatten(data) if getattr(leaf, "shape", ()) != ())
    return next(map(backend.row_count, arrays), 1)  # A step may have no data.
