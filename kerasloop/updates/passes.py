"""One call of a loss, for the neighbouring updates that share it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.checks import listed
from kerasloop.updates.shards import Shard


@dataclasses.dataclass
class Member:
    """One update's optimizer, and the variables that it moves."""

    name: str
    optimizer: keras.Optimizer
    variables: list[keras.Variable]
    every: int = 1


@dataclasses.dataclass
class Pass:
    """Neighbouring updates that share one call of a loss."""

    members: list[Member]
    loss: Callable[..., Any] | None  # None is the compiled loss.
    identity: Any = None
    repeat: int = 1

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]


@dataclasses.dataclass
class Evaluation:
    """What a loss gave on one replica's rows."""

    objectives: dict[str, tf.Tensor]  # By update. Their sum over the replicas is the batch's loss.
    record: Callable[[], dict[str, Any]]  # Updates the metrics, and returns any logs it has.


def compiled_evaluation(
    model: keras.Model, names: list[str], shard: Shard, training: bool
) -> Evaluation:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(shard.data)
    y_pred = _keras.forward(model, x, training)
    loss = _keras.compiled_loss(model, x, y, y_pred, sample_weight, training)
    objective, value, weight = shard.weigh_compiled(model, loss, y_pred, sample_weight)

    def record() -> dict[str, Any]:
        _keras.loss_tracker(model).update_state(value, sample_weight=weight)
        return model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    return Evaluation(dict.fromkeys(names, objective), record)


def own_losses(
    result: Any, names: list[str], update_names: Mapping[str, Any]
) -> tuple[dict[str, tf.Tensor], dict[str, Any]]:
    """Splits what a loss returned into the losses of `names` and what is only logged."""
    if not isinstance(result, Mapping):
        return dict.fromkeys(names, _scalar(result, names[0])), {}
    for name in names:
        if name not in result:
            raise ValueError(
                f"The loss of the update {name!r} returned a dict without the entry {name!r}. "
                f"Its entries are {listed(result)}."
            )
    extras = {}
    for key, value in result.items():
        if key in update_names and update_names[key] != update_names[names[0]]:
            raise ValueError(
                f"The loss of the update {names[0]!r} returned the entry {key!r}, which collides "
                "with an update that has another loss."
            )
        if key not in update_names:
            extras[key] = _loggable(value, key, names[0])
    return {name: _scalar(result[name], name) for name in names}, extras


def first_entry(result: Any, name: str) -> str | None:
    """Returns what is equal for two updates to which one loss gave the very same value."""
    if not isinstance(result, Mapping):
        return None
    return next(key for key, value in result.items() if value is result[name])


def _scalar(value: Any, name: str) -> tf.Tensor:
    if not (tf.is_tensor(value) and tf.as_dtype(value.dtype).is_floating):
        found = f"a tensor of {value.dtype!r}" if tf.is_tensor(value) else type(value).__name__
    elif value.shape.rank and value.shape.num_elements() != 1:
        found = f"a tensor of shape {tuple(value.shape)}"
    else:
        scalar = tf.reshape(value, ())
        return tf.cast(scalar, "float32") if scalar.dtype.size < 4 else scalar
    raise TypeError(
        f"The loss of the update {name!r} must return the batch's mean loss as a float scalar "
        f"tensor, or a dict of them. It returned {found}."
    )


def _loggable(value: Any, key: Any, name: str) -> tf.Tensor:
    try:
        tensor = tf.convert_to_tensor(value)
    except (TypeError, ValueError):
        tensor = None
    if not isinstance(key, str) or tensor is None or tensor.dtype == tf.string:
        raise TypeError(
            f"The loss of the update {name!r} returned the entry {key!r}, which cannot be logged. "
            f"Expected a string and a number, and received a {type(value).__name__}."
        )
    return tf.reduce_mean(tf.cast(tensor, keras.config.floatx()))


def gradients(
    members: list[Member], evaluate: Callable[[], Evaluation]
) -> tuple[Evaluation, dict[str, list[Any]]]:
    """Takes one backward pass for each distinct objective."""
    sharing: dict[int, tuple[tf.Tensor, list[Member]]] = {}
    with tf.GradientTape(persistent=len(members) > 1) as tape:
        evaluation = evaluate()
        for member in members:
            scaled = member.optimizer.scale_loss(evaluation.objectives[member.name])
            sharing.setdefault(id(scaled), (scaled, []))[1].append(member)
    found: dict[str, list[Any]] = {}
    for objective, sharers in sharing.values():
        found |= tape.gradient(objective, {member.name: member.variables for member in sharers})
    for member in members:
        if all(gradient is None for gradient in found[member.name]):
            raise ValueError(
                f"The loss of the update {member.name!r} gives no gradient to any of its "
                f"variables: {listed(variable.path for variable in member.variables)}."
            )
    return evaluation, found


def either(conditions: list[Any]) -> Any:
    """Returns `True` itself if one condition always holds, so that no branch is traced."""
    if any(condition is True for condition in conditions):
        return True
    return functools.reduce(tf.logical_or, conditions) if conditions else False
