"""Sharing each global batch among the replicas of a `tf.distribute` strategy."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.data.source import Source
from kerasloop.mixin_state import MixinState
from kerasloop.updates.replicas import Shard
from kerasloop.updates.variables import metric_variables
from kerasloop.utils.checks import warn


@dataclasses.dataclass
class StrategyReplicas:
    """The replicas of a strategy. They only take gradients, and the optimizers see the sum."""

    _mixin: MixinState
    _strategy: tf.distribute.Strategy
    _source: Source

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        def total(value: Any) -> Any:
            return None if value is None else self._strategy.reduce("SUM", value, axis=None)

        return tf.nest.map_structure(total, self._run(function, data))

    def run_custom_step(self, step: Callable[[Any], Any], data: Any) -> Any:
        """Runs the user's step in each replica, as Keras would, and averages what it returns."""
        return self.sum(lambda shard: shard.weigh_logs(step(shard.data) or {}), data)

    def _run(self, function: Callable[[Shard], Any], data: Any) -> Any:
        rows, *others = sizes = sorted(_batch_sizes(data, self._source))
        count = self._strategy.num_replicas_in_sync
        # One weight for a replica's loss is right only if it has the same share of every member.
        is_uneven = others and any(size % count for size in sizes)

        def replica_index(context: tf.distribute.experimental.ValueContext) -> int:
            return context.replica_id_in_sync_group

        def in_replica(index: int) -> Any:
            if rows < count or is_uneven:
                return self._on_copy(function, _UnevenShard(data, count, 1 / count, True), index)
            start, stop = _bounds(rows, index, count)
            part = tf.nest.map_structure(lambda leaf: _rows_of(leaf, index, count), data)
            return function(_UnevenShard(part, count, (stop - start) / rows))

        indices = self._strategy.experimental_distribute_values_from_function(replica_index)
        return self._strategy.run(tf.autograph.experimental.do_not_convert(in_replica), (indices,))

    def _on_copy(self, function: Callable[[Shard], Any], shard: Shard, index: int) -> Any:
        """Counts the batch in the first replica's metrics only."""
        variables = list(metric_variables(self._mixin.metrics()).values()) if index else []
        before = [tf.convert_to_tensor(variable) for variable in variables]
        result = function(shard)
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)
        return result


@dataclasses.dataclass
class _UnevenShard(Shard):
    """One replica's rows of a batch that may not divide evenly."""

    share: float = 1.0  # Of the batch's rows.
    is_copy: bool = False  # The batch could not be split, and every replica has all of it.

    def weigh_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return tf.nest.map_structure(lambda log: tf.cast(log, "float32") * self.share, logs)

    def weigh_compiled(self, model: keras.Model, loss: Any, y_pred: Any, weights: Any) -> Any:
        """Keras has divided the loss by the number of replicas, as if their parts were equal."""
        if (replicas := self.replicas) == 1:
            return loss, loss, self.rows
        reductions = _keras.loss_reductions(model)
        masks = [m for m in map(_keras.mask_of, keras.tree.flatten(y_pred)) if m is not None]
        if reductions == {"sum"} and not self.is_copy:
            return loss, loss * replicas, tf.cast(self.rows, loss.dtype) / self.share / replicas
        if reductions == {"sum"}:
            added = sum(map(keras.ops.sum, model.losses)) * (replicas - 1) / replicas
            return (loss + added) / replicas, loss + added, self.rows
        if self.is_copy:
            return loss, loss * replicas, self.rows
        share: Any = self.share
        weighted = "mean_with_sample_weight" in reductions and weights is not None
        if len(keras.tree.flatten(y_pred)) > 1:
            if masks or weighted or "sum" in reductions:
                warn(
                    "With several outputs, each replica averages masked and weighted losses over "
                    "its own rows, so the result differs a little from that of one device."
                )
        elif masks or weighted:
            share = tf.cast(_share_of_weight(masks, weights if weighted else None), loss.dtype)
        batch_rows = tf.cast(self.rows, loss.dtype) / self.share
        return loss * replicas * share, loss * replicas, batch_rows * share


def _share_of_weight(masks: list[tf.Tensor], sample_weight: Any) -> tf.Tensor:
    """Returns this replica's part of what the loss divides by: positions or sample weights."""
    weight = tf.cast(masks[0], "float32") if masks else tf.ones(())
    if sample_weight is not None:
        sample_weight = tf.cast(keras.tree.flatten(sample_weight)[0], "float32")
        missing = max(0, weight.shape.rank - sample_weight.shape.rank)
        weight = weight * sample_weight[(..., *[None] * missing)]
    local = tf.reduce_sum(weight)
    total = tf.distribute.get_replica_context().all_reduce("SUM", local)
    return tf.math.divide_no_nan(local, tf.stop_gradient(total))


def _batch_sizes(data: Any, source: Source) -> set[int]:
    """Returns the number of rows, or those of a `Zip`'s members."""
    if source.members:
        return set().union(*(_batch_sizes(data[k], m.source) for k, m in source.members.items()))
    leaves = [leaf for leaf in tf.nest.flatten(data) if leaf is not None and leaf.shape.rank]
    counts = {leaf.shape[0] for leaf in leaves}
    if len(counts) != 1:
        raise ValueError(
            "To be shared among replicas, all arrays of a batch need the same number of rows. "
            f"Received the shapes {[tuple(leaf.shape) for leaf in leaves]}."
        )
    return counts


def _bounds(rows: int, index: int, count: int) -> list[int]:
    return [-(-rows * edge // count) for edge in (index, index + 1)]


def _rows_of(leaf: Any, index: int, count: int) -> Any:
    if leaf is None or not leaf.shape.rank:
        return leaf
    start, stop = _bounds(leaf.shape[0], index, count)
    if isinstance(leaf, tf.SparseTensor):
        size = tf.concat([[stop - start], leaf.dense_shape[1:]], axis=0)
        part = tf.sparse.slice(leaf, [start] + [0] * (leaf.shape.rank - 1), size)
        part.set_shape([stop - start, *leaf.shape[1:]])
        return part
    return leaf[start:stop]
