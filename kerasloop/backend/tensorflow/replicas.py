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
        return self._run(function, data, pads=True)

    def run_custom_step(self, step: Callable[[Any], Any], data: Any) -> Any:
        """Runs the user's step in each replica, as Keras would, and averages what it returns."""
        # It sums its own gradients, so it must see no made-up row.
        return self._run(lambda shard: shard.weigh_logs(step(shard.data) or {}), data, pads=False)

    def on_first_device(self, totals: Any) -> Any:
        return self._strategy.experimental_local_results(totals)[0]

    def metric_results(self, model: keras.Model) -> dict[str, Any]:
        """TensorFlow would sum each variable by itself, at each read."""
        variables = list(filter(_is_summed, metric_variables(self._mixin.metrics()).values()))
        totals = self._totals(self._in_replicas(lambda _: list(map(tf.identity, variables))))
        with Scope(zip(variables, self.on_first_device(totals), strict=True)):
            return model.get_metrics_result()

    def _run(self, function: Callable[[Shard], Any], data: Any, pads: bool) -> Any:
        def in_replica(index: int) -> Any:
            if (shard := self._shard(data, index)).is_empty:
                return self._without_rows(function, shard, pads)
            with self._uncounted([]) if shard.is_copy and index else contextlib.nullcontext():
                return function(shard)

        return self._totals(self._in_replicas(in_replica))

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
            share = rows / tf.cast(data.total_rows, tf.float64)
            return _SummedShard(part, count, share, is_empty=not rows)
        rows, *others = sizes = sorted(_batch_sizes(data, self._source))
        # One weight for a replica's loss is right only if it has the same share of every member.
        if rows < count or (others and any(size % count for size in sizes)):
            return _SummedShard(data, count, 1 / count, is_copy=True)
        start, stop = bounds(rows, index, count)
        part = tf.nest.map_structure(lambda leaf: _rows_of(leaf, index, count), data)
        return _SummedShard(part, count, (stop - start) / rows)

    def _without_rows(self, function: Callable[[Shard], Any], shard: Shard, pads: bool) -> Any:
        """Runs a replica that has no rows, since the others wait for it, and returns zeros."""
        layers = _keras.all_layers(self._mixin.model)
        local = [layer for layer in layers if not getattr(layer, "synchronized", False)]
        # Some layers fail on no rows. But a synchronized one would count a made-up row.
        if pads and len(local) == len(layers):
            shard.data = tf.nest.map_structure(_row_of_zeros, shard.data)
        states = (state for layer in local for state in _keras.never_trained_weights(layer))
        with self._uncounted([s for s in states if keras.backend.is_float_dtype(s.dtype)]):
            return tf.nest.map_structure(_zeros_like, function(shard))

    @contextlib.contextmanager
    def _uncounted(self, states: list[keras.Variable]) -> Iterator[None]:
        """Puts back this replica's copy of the states and the metrics, even of a new metric."""

        def variables() -> list[keras.Variable]:
            return [*states, *metric_variables(self._mixin.metrics()).values()]

        before = {id(variable): tf.identity(variable) for variable in variables()}
        yield
        for variable in variables():
            variable.assign(before.get(id(variable), tf.zeros(variable.shape, variable.dtype)))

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


def _row_of_zeros(leaf: Any) -> Any:
    if leaf is None or not leaf.shape.rank:
        return leaf
    if isinstance(leaf, tf.RaggedTensor):
        return tf.RaggedTensor.from_row_splits(leaf.values, tf.pad(leaf.row_splits, [[0, 1]]))
    if isinstance(leaf, tf.SparseTensor):
        row = tf.sparse.reset_shape(leaf, tf.concat([[1], leaf.dense_shape[1:]], axis=0))
    else:
        row = tf.zeros(tf.concat([[1], tf.shape(leaf)[1:]], axis=0), leaf.dtype)
    row.set_shape([1, *leaf.shape[1:]])
    return row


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
