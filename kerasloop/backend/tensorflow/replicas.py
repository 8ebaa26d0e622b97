"""Running a step's parts on the replicas of a `tf.distribute` strategy, and adding them up."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasloop import _keras
from kerasloop.backend.tensorflow import _tf
from kerasloop.backend.tensorflow.shards import row_of_zeros, shard_of, with_unknown_rows
from kerasloop.data.source import Source
from kerasloop.mixin_state import MixinState
from kerasloop.updates.replicas import Shard
from kerasloop.updates.variables import metric_variables
from kerasloop.utils.scopes import Scope
from kerasloop.utils.wrapping import wrapped

_SEEDS_APART = 1_000_003  # Layers often have neighbouring seeds.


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
        """Some layers fail on no rows. So a replica without any gets one, if it `pads`."""
        layers = _keras.all_layers(self._mixin.model)
        local = [layer for layer in layers if not getattr(layer, "synchronized", False)]
        # Such a layer would count a made-up row. And all replicas must know as much of their
        # shapes, or their backward passes meet a different number of times.
        synchronizes = self._source.is_distributed and len(local) < len(layers)

        def in_replica(index: int) -> Any:
            shard = shard_of(data, index, self._strategy.num_replicas_in_sync, self._source)
            if synchronizes or shard.is_empty:
                adapt = row_of_zeros if pads and not synchronizes else with_unknown_rows
                shard.data = tf.nest.map_structure(adapt, shard.data)
            if shard.is_empty:
                return self._without_rows(function, shard, local)
            with self._uncounted([]) if shard.is_copy and index else contextlib.nullcontext():
                return function(shard)

        with wrapped([_tf.random_module.target], _tf.DRAW_SEED, _seed_of_replica):
            return self._totals(self._in_replicas(in_replica))

    def _in_replicas(self, function: Callable[[int], Any]) -> Any:
        indices = self._strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        return self._strategy.run(tf.autograph.experimental.do_not_convert(function), (indices,))

    def _without_rows(
        self, function: Callable[[Shard], Any], shard: Shard, layers: list[keras.Layer]
    ) -> Any:
        """Runs the replica, since others may wait for it. Returns zeros, and keeps these layers."""
        states = (state for layer in layers for state in _keras.never_trained_weights(layer))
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


def _seed_of_replica(draw_seed: Callable[[Any], Any], seed: Any) -> Any:
    """Every replica has a copy of a seed generator. An integer asks for fixed numbers."""
    drawn, context = draw_seed(seed), tf.distribute.get_replica_context()
    if context is None or isinstance(seed, int | np.integer):
        return drawn
    offset = tf.cast(context.replica_id_in_sync_group, drawn.dtype) * _SEEDS_APART
    return drawn + tf.stack([offset, 0])


def _is_summed(variable: keras.Variable) -> bool:
    value = variable.value
    is_local = value.synchronization == tf.VariableSynchronization.ON_READ
    return is_local and value.aggregation == tf.VariableAggregation.SUM


def _zeros_like(value: Any) -> Any:
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(tf.zeros_like(value.values), value.indices, value.dense_shape)
    return None if value is None else tf.zeros_like(value)
