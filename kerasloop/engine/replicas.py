"""Sharing each global batch among the replicas of a `tf.distribute` strategy."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.updates.shards import Shard
from kerasloop.variables import metric_variables

_SUPPORTED = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)


def checked_strategy(model: keras.Model) -> tf.distribute.Strategy | None:
    strategy = _keras.strategy_of(model)
    if strategy is None and tf.distribute.has_strategy():
        raise ValueError("To train under a strategy, make and compile the model in its scope.")
    if strategy is not None and not isinstance(strategy, _SUPPORTED):
        raise ValueError(
            "`fit_custom` supports `MirroredStrategy` and `MultiWorkerMirroredStrategy`. The "
            f"model was made under `{type(strategy).__name__}`."
        )
    return strategy


class StrategyReplicas:
    """Only gradients are taken in the replicas. Optimizers see their sum, as on one device."""

    def __init__(self, model: keras.Model, strategy: tf.distribute.Strategy) -> None:
        self._model = model
        self._strategy = strategy

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        def total(value: Any) -> Any:
            return None if value is None else self._strategy.reduce("SUM", value, axis=None)

        return tf.nest.map_structure(total, self._run(function, data))

    def run_own_step(self, step: Callable[[Any], Any], data: Any) -> Any:
        """Runs the user's step in each replica, as Keras would, and averages what it returns."""

        def weighed_logs(shard: Shard) -> Any:
            def weighed(value: Any) -> Any:
                return tf.cast(value, "float32") * shard.share

            return tf.nest.map_structure(weighed, step(shard.data) or {})

        return self.sum(weighed_logs, data)

    def _run(self, function: Callable[[Shard], Any], data: Any) -> Any:
        rows = _batch_rows(data)
        count = self._strategy.num_replicas_in_sync

        def replica_index(context: tf.distribute.experimental.ValueContext) -> int:
            return context.replica_id_in_sync_group

        def in_replica(index: int) -> Any:
            if rows < count:
                return self._on_copy(function, Shard(data, 1 / count, is_copy=True), index)
            start, stop = (-(-rows * edge // count) for edge in (index, index + 1))
            part = tf.nest.map_structure(lambda leaf: _rows_of(leaf, start, stop), data)
            return function(Shard(part, (stop - start) / rows))

        indices = self._strategy.experimental_distribute_values_from_function(replica_index)
        return self._strategy.run(tf.autograph.experimental.do_not_convert(in_replica), (indices,))

    def _on_copy(self, function: Callable[[Shard], Any], shard: Shard, index: int) -> Any:
        """Counts the batch in the first replica's metrics only."""
        variables = list(metric_variables(self._model).values()) if index else []
        before = [tf.convert_to_tensor(variable) for variable in variables]
        result = function(shard)
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)
        return result


def _batch_rows(data: Any) -> int:
    leaves = [leaf for leaf in tf.nest.flatten(data) if leaf is not None and leaf.shape.rank]
    counts = {leaf.shape[0] for leaf in leaves}
    if len(counts) != 1:
        raise ValueError(
            "To be shared among replicas, all arrays of a batch need the same number of rows. "
            f"Received the shapes {[tuple(leaf.shape) for leaf in leaves]}."
        )
    return counts.pop()


def _rows_of(leaf: Any, start: int, stop: int) -> Any:
    if leaf is None or not leaf.shape.rank:
        return leaf
    if isinstance(leaf, tf.SparseTensor):
        size = tf.concat([[stop - start], leaf.dense_shape[1:]], axis=0)
        part = tf.sparse.slice(leaf, [start] + [0] * (leaf.shape.rank - 1), size)
        part.set_shape([stop - start, *leaf.shape[1:]])
        return part
    return leaf[start:stop]
