"""Calling a loss, checking what it returns, and taking its gradients."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasloop import _keras
from kerasloop.backend import backend
from kerasloop.updates.regularizers import Regularizers
from kerasloop.updates.replicas import Shard
from kerasloop.utils.checks import listed, warn
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.wrapping import patched


@dataclasses.dataclass
class Member:
    """One update's optimizer, and the variables that it moves."""

    name: str
    optimizer: keras.Optimizer
    variables: list[keras.Variable]
    every: int = 1
    after: Callable[[], Any] | None = None


@dataclasses.dataclass
class SharedLoss:
    """Neighbouring updates that share one call of a loss."""

    members: list[Member]
    loss: Callable[..., Any] | None  # None is the compiled loss.
    identity: Any = None
    repeat: int = 1
    # The compiled loss holds its own.
    regularizers: Regularizers = dataclasses.field(default_factory=lambda: Regularizers({}))

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]


class Evaluation(NamedTuple):
    """The result of a loss on one replica's rows."""

    objectives: dict[str, Any]  # By update. Their sum over the replicas is the batch's loss.
    # What `record` needs of the loss's tensors. On JAX no closure can carry them out.
    outputs: Any
    record: Callable[[Any], dict[str, Any]]  # Updates the metrics, and returns any logs it has.


def compiled_evaluation(
    model: keras.Model, names: list[str], shard: Shard, training: bool
) -> Evaluation:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(shard.data)
    y_pred = _keras.forward(model, x, training)
    compute = functools.partial(_keras.compiled_loss, model, x, y, y_pred, sample_weight, training)
    loss = compute() if shard.replicas == 1 else _among_replicas(model, compute, shard)

    def record(outputs: Any) -> dict[str, Any]:
        loss, y_pred = outputs
        _keras.loss_tracker(model).update_state(loss, sample_weight=shard.rows)
        return model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    return Evaluation(dict.fromkeys(names, shard.weigh_compiled(loss)), (loss, y_pred), record)


def _among_replicas(model: keras.Model, compute: Callable[[], Any], shard: Shard) -> Any:
    """Returns the compiled loss as a mean over one replica's rows."""
    if not is_overridden(model, "compute_loss"):
        return compute()
    # One that was written for `fit` has divided by the number of replicas, and no trace shows that.
    warn(
        "Among replicas, your `compute_loss` follows the rule of `fit`: Keras's loss objects and "
        "`super().compute_loss` are right, but any other term must be divided by the number of "
        "replicas. A loss given as `kerasloop.Update(loss=...)` needs no such care."
    )
    with patched(shard, loss_scale=1 / shard.replicas):
        return compute() * shard.replicas


def measure(model: keras.Model, shard: Shard) -> dict[str, Any]:
    """Updates the compiled metrics of a model that has no compiled loss."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(shard.data)
    y_pred = _keras.forward(model, x, training=False)
    return shard.weigh_logs(model.compute_metrics(x, y, y_pred, sample_weight=sample_weight))


def custom_losses(
    result: Any, names: list[str], update_names: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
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
    scalars = {id(result[name]): _scalar(result[name], name) for name in names}
    return {name: scalars[id(result[name])] for name in names}, extras


def first_entry(result: Any, name: str) -> str | None:
    """Returns what is equal for two updates to which one loss gave the very same value."""
    if not isinstance(result, Mapping):
        return None
    return next(key for key, value in result.items() if value is result[name])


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
    return ops.mean(ops.cast(tensor, keras.config.floatx()))


def gradients(
    members: list[Member], evaluate: Callable[[], Evaluation]
) -> tuple[Callable[[], dict[str, Any]], dict[str, Any], dict[str, list[Any]]]:
    """Returns what records the evaluation, and by update its objective and the scaled gradients."""
    record: Any = None

    def scaled() -> tuple[dict[str, Any], Any]:
        nonlocal record
        objectives, outputs, record = evaluate()
        totals = {m.name: m.optimizer.scale_loss(objectives[m.name]) for m in members}
        return totals, (objectives, outputs)

    found, (objectives, outputs) = backend().gradients(
        scaled, {m.name: m.variables for m in members}
    )
    for member in members:
        if all(gradient is None for gradient in found[member.name]):
            raise ValueError(
                f"The loss of the update {member.name!r} gives no gradient to any of its "
                f"variables: {listed(variable.path for variable in member.variables)}."
            )
    return lambda: record(outputs), objectives, found
