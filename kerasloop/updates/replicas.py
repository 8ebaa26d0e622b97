"""How replicas that each take some rows of a batch make the step of one device."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerasloop import _keras, backend
from kerasloop.backend.base import Context, Shard
from kerasloop.data.batch import bounds
from kerasloop.data.source import Source
from kerasloop.updates.variables import metric_variables
from kerasloop.utils.checks import warn
from kerasloop.utils.wrapping import wrapped, wrapped_in_thread

_SEEDS_APART = 1_000_003  # Layers often have neighbouring seeds.


class Replicas:
    """The copies of the model that each take some rows of a batch.

    This base is the one in which the step already runs: the only device, or one under `fit`.
    """

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        """Calls `function` on each replica's rows of `data`, and adds up the results.

        Gradients may stay each replica's own until `gradients`, and logs until `logs`.
        """
        count = backend.replica_count()
        return function(Shard(data, count, 1 / count))

    def holds(self, condition: Callable[[Any], Any], data: Any) -> Any:
        """Tells whether the condition holds of the batch, or of any part that it came in."""
        return condition(data)

    def gradients(self, member: Any, by_term: Any) -> tuple[Any, Any]:
        """Returns those of an update that is due, as they are measured and as they are applied."""
        return by_term, by_term

    def apply(self, member: Any, gradients: list[Any]) -> None:
        backend.apply(member.optimizer, gradients, member.variables)

    def logs(self, model: keras.Model, computed: dict[str, Any]) -> dict[str, Any]:
        """Adds what the metrics say of all the rows so far."""
        return computed | model.get_metrics_result()


class SummedShard(Shard):
    """A shard whose logs are added to those of the others."""

    def weigh_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return tree.map_structure(lambda log: self.weigh(ops.cast(log, "float32")), logs)


def cut_shard(data: Any, index: int, count: int, source: Source) -> Shard:
    """Returns one replica's rows of a whole batch."""
    rows, *others = sizes = [0] if data is None else sorted(_batch_sizes(data, source))
    # One weight for a replica's loss is right only if it has the same fraction of every member.
    if rows < count or (others and any(size % count for size in sizes)):
        return SummedShard(data, count, 1 / count, is_copy=True)

    def cut(leaf: Any) -> Any:
        return (
            backend.rows_of(leaf, *bounds(leaf.shape[0], index, count)) if _has_rows(leaf) else leaf
        )

    start, stop = bounds(rows, index, count)
    return SummedShard(tree.map_structure(cut, data), count, (stop - start) / rows)


def _batch_sizes(data: Any, source: Source) -> set[int]:
    """Returns the number of rows, or those of a `Zip`'s members."""
    if source.members:
        return set().union(*(_batch_sizes(data[k], m) for k, m in source.members.items()))
    leaves = list(filter(_has_rows, tree.flatten(data)))
    counts = {leaf.shape[0] for leaf in leaves}
    if len(counts) != 1:
        raise ValueError(
            "To be shared among replicas, all arrays of a batch need the same number of rows. "
            f"Received the shapes {[tuple(leaf.shape) for leaf in leaves]}."
        )
    return counts


def _has_rows(leaf: Any) -> bool:
    return leaf is not None and len(leaf.shape) > 0


@contextlib.contextmanager
def uncounted(metrics: Callable[[], Any], layers: Iterable[keras.Layer] = ()) -> Iterator[Any]:
    """Puts back this replica's copy of the metrics, even of a new one, and of the layers' state."""
    weights = (weight for layer in layers for weight in _keras.never_trained_weights(layer))
    states = [weight for weight in weights if keras.backend.is_float_dtype(weight.dtype)]

    def variables() -> list[keras.Variable]:
        return [*states, *metric_variables(metrics()).values()]

    before = {id(variable): ops.copy(variable.value) for variable in variables()}

    def put_back() -> None:
        for variable in variables():
            variable.assign(before.get(id(variable), ops.zeros(variable.shape, variable.dtype)))

    yield put_back
    put_back()


def own_seeds(replica: Callable[[], Any]) -> Context:
    """Makes the replicas draw different numbers, though each has a copy of a seed generator."""

    def draw(draw_seed: Callable[[Any], Any], seed: Any) -> Any:
        drawn = draw_seed(seed)
        if isinstance(seed, int | np.integer):  # That asks for fixed numbers.
            return drawn
        return drawn + ops.cast(replica(), drawn.dtype) * ops.cast([_SEEDS_APART, 0], drawn.dtype)

    return wrapped([_keras.random_module.target], _keras.DRAW_SEED, draw)


# Keras gives each replica's mean the same weight, which is right only if all count as many values.
# It leaves a sum or a single number as it is. Below, each becomes the replica's estimate of the
# batch's loss, so that the estimates add up to that loss when each is weighed by its fraction.


def losses_of(model: keras.Model, shard: Shard) -> Context:
    """Makes Keras's losses in this replica add up, by its fraction, to those of one device."""
    return contextlib.nullcontext() if shard.replicas == 1 else _estimating(model, shard)


def count_in_batch(shard: Shard, count: Any) -> Any:
    """Returns the replica's fraction of what all count. A copy of the batch counts all of it."""
    if shard.replicas == 1 or shard.is_copy:
        return count
    return shard.weigh(
        backend.sum_over_replicas(ops.zeros_like(count) if shard.is_empty else count)
    )


@backend.untraceable
def _estimating(model: keras.Model, shard: Shard) -> Context:
    _warn_of_differences(model)
    stand_ins: dict[str, Any] = {
        _keras.REDUCE_LOSS: functools.partial(_reduced, shard, backend.current_trace()),
        _keras.SCALE_LOSS: lambda _, value: value * shard.loss_scale,
        _keras.UNSCALE_LOSS: lambda _, value: value / shard.loss_scale,
    }
    stack = contextlib.ExitStack()
    for name, stand_in in stand_ins.items():  # Each replica may have a thread of its own.
        stack.enter_context(wrapped_in_thread(_keras.losses_module.target, name, stand_in))
    stack.enter_context(backend.meeting_replicas(model))
    return stack


def _warn_of_differences(model: keras.Model) -> None:
    """Warns of the built-in losses that depend on how a batch is split, and do not show it."""
    for loss in keras.tree.flatten(_keras.loss_as_given(model)[0]):
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        if isinstance(loss, keras.losses.Circle) or loss is keras.losses.circle:
            warn(
                "The circle loss compares each row only with those of its own replica, so training "
                "differs from that on one device."
            )
    is_regularized = any(layer.activity_regularizer for layer in _keras.all_layers(model))
    if is_regularized and not _keras.AVERAGES_ACTIVITY:
        warn(
            "Before Keras 3.14, an activity regularizer is weaker among replicas than on one "
            "device, by their number. Upgrade Keras."
        )


def _reduced(
    shard: Shard,
    trace: Any,
    usual: Callable[..., Any],
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    loss = usual(values, sample_weight, mask, reduction, dtype)
    is_single = not len(ops.convert_to_tensor(values).shape)
    if is_single and not shard.is_copy:
        warn(
            "A loss gives one number for all its rows, so the batch's loss is the mean of the "
            "replicas'. Unless that number is itself a mean over the rows, training differs from "
            "that on one device. Return a value for each row: for Dice and Tversky, pass `axis`."
        )
    if reduction in (None, "none") or (is_single and sample_weight is None and mask is None):
        return loss * shard.loss_scale
    loss = ops.sum(loss)  # Keras does not reduce an empty vector.
    if reduction == "sum":
        fraction = ops.cast(1 if shard.is_copy else shard.fraction, loss.dtype)
        return shard.loss_scale * ops.divide_no_nan(loss, fraction)
    count = _keras.loss_count(values, sample_weight, mask, reduction)
    # Replicas cannot meet inside a branch.
    if count is None or backend.current_trace() is not trace:
        return loss
    shard.counts.append(count)
    return loss * ops.cast(ops.divide_no_nan(count, count_in_batch(shard, count)), loss.dtype)
