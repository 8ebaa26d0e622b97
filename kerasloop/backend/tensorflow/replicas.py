"""Running a step's parts on the replicas of a `tf.distribute` strategy, and adding them up."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.data.parts import Parts, bounds
from kerasloop.data.source import Source
from kerasloop.mixin_state import MixinState
from kerasloop.updates.replicas import Shard
from kerasloop.updates.variables import metric_variables
from kerasloop.utils.scopes import Scope


@dataclasses.dataclass
class StrategyReplicas:
    """The replicas of a strategy. They only take gradients, and the optimizers see the sum."""

    _mixin: MixinState
    _strategy: tf.distribute.Strategy
    _source: Source

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        return self._totals(self._run(function, data))

    def run_custom_step(self, step: Callable[[Any], Any], data: Any) -> Any:
        """Runs the user's step in each replica, as Keras would, and averages what it returns."""
        return self.sum(lambda shard: shard.weigh_logs(step(shard.data) or {}), data)

    def on_first_device(self, totals: Any) -> Any:
        return self._strategy.experimental_local_results(totals)[0]

    def metric_results(self, model: keras.Model) -> dict[str, Any]:
        """TensorFlow would sum each variable by itself, at each read."""
        variables = list(filter(_is_summed, metric_variables(self._mixin.metrics()).values()))
        totals = self._totals(self._in_replicas(lambda _: list(map(tf.identity, variables))))
        with Scope(zip(variables, self.on_first_device(totals), strict=True)):
            return model.get_metrics_result()

    def _run(self, function: Callable[[Shard], Any], data: Any) -> Any:
        def in_replica(index: int) -> Any:
            shard = self._shard(data, index)
            is_empty = not max(_batch_sizes(shard.data, self._source))
            if not (is_empty or (shard.is_copy and index)):
                return function(shard)
            with self._uncounted():
                result = function(shard)
            # A mean of no rows is NaN, and so is its product with a share of 0.
            return tf.nest.map_structure(_zeros_like, result) if is_empty else result

        return self._in_replicas(in_replica)

    def _in_replicas(self, function: Callable[[int], Any]) -> Any:
        indices = self._strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        return self._strategy.run(tf.autograph.experimental.do_not_convert(function), (indices,))

    def _shard(self, data: Any, index: int) -> Shard:
        count = self._strategy.num_replicas_in_sync
        if isinstance(data, Parts):
            part = data.batches[index % len(data.batches)]
            (rows,) = _batch_sizes(part, self._source)
            return _SummedShard(part, count, rows / tf.cast(data.total_rows, tf.float64))
        rows, *others = sizes = sorted(_batch_sizes(data, self._source))
        # One weight for a replica's loss is right only if it has the same share of every member.
        if rows < count or (others and any(size % count for size in sizes)):
            return _SummedShard(data, count, 1 / count, is_copy=True)
        start, stop = bounds(rows, index, count)
        part = tf.nest.map_structure(lambda leaf: _rows_of(leaf, index, count), data)
        return _SummedShard(part, count, (stop - start) / rows)

    @contextlib.contextmanager
    def _uncounted(self) -> Iterator[None]:
        """Keeps a replica's rows out of its metrics, and a mean of none out of its moving means."""
        layers = _keras.all_layers(self._mixin.model)
        states = [w for layer in layers for w in _keras.never_trained_weights(layer)]
        states = [state for state in states if keras.backend.is_float_dtype(state.dtype)]
        held = [*states, *metric_variables(self._mixin.metrics()).values()]
        before = {id(variable): tf.identity(variable) for variable in held}
        yield
        for variable in metric_variables(self._mixin.metrics()).values():
            variable.assign(before.get(id(variable), tf.zeros(variable.shape, variable.dtype)))
        for state in states:
            state.assign(tf.where(tf.math.is_nan(state), before[id(state)], state))

    def _totals(self, values: Any) -> Any:
        """Returns the sums, with one batched reduction for each dtype. Each device has a copy."""
        strategy, leaves = self._strategy, tf.nest.flatten(values)
        by_dtype: dict[tf.DType, dict[int, Any]] = {}
        for place, leaf in enumerate(leaves):
            if leaf is not None:
                terms = self._on_devices(leaf)
                by_dtype.setdefault(terms.values[0].dtype, {})[place] = terms
        with strategy.scope():
            for group in by_dtype.values():
                pairs = [(terms, terms) for terms in group.values()]
                totals = strategy.extended.batch_reduce_to("SUM", pairs)
                for place, total in zip(group, totals, strict=True):
                    first = self.on_first_device(total)
                    # Keras knows a sparse gradient only by its class.
                    leaves[place] = first if isinstance(first, tf.IndexedSlices) else total
        return tf.nest.pack_sequence_as(values, leaves)

    def _on_devices(self, value: Any) -> Any:
        """`run` leaves a result bare if the worker has one replica, or all return one object."""
        devices = self._strategy.extended.worker_devices
        terms = self._strategy.experimental_local_results(value)

        def term(context: tf.distribute.experimental.ValueContext) -> Any:
            index = context.replica_id_in_sync_group % len(devices)
            with tf.device(devices[index]):
                return tf.identity(terms[index % len(terms)])

        return self._strategy.experimental_distribute_values_from_function(term)


class _SummedShard(Shard):
    """A shard whose logs are added to those of the others."""

    def weigh_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return tf.nest.map_structure(lambda log: self.weigh(tf.cast(log, "float32")), logs)


def _is_summed(variable: keras.Variable) -> bool:
    value = variable.value
    is_local = value.synchronization == tf.VariableSynchronization.ON_READ
    return is_local and value.aggregation == tf.VariableAggregation.SUM


def _zeros_like(value: Any) -> Any:
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(tf.zeros_like(value.values), value.indices, value.dense_shape)
    return None if value is None else tf.zeros_like(value)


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


def _rows_of(leaf: Any, index: int, count: int) -> Any:
    if leaf is None or not leaf.shape.rank:
        return leaf
    start, stop = bounds(leaf.shape[0], index, count)
    if isinstance(leaf, tf.SparseTensor):
        size = tf.concat([[stop - start], leaf.dense_shape[1:]], axis=0)
        part = tf.sparse.slice(leaf, [start] + [0] * (leaf.shape.rank - 1), size)
        part.set_shape([stop - start, *leaf.shape[1:]])
        return part
    return leaf[start:stop]
