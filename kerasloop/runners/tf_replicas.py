"""The replicas and the workers of a `tf.distribute` strategy."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasloop import _keras, _tf
from kerasloop.backend.base import Scope, Shard
from kerasloop.data.batch import Parts
from kerasloop.data.cluster import Cluster, Workers
from kerasloop.data.source import Source
from kerasloop.mixin_state import MixinState
from kerasloop.updates.replicas import Replicas, SummedShard, cut_shard, own_seeds, uncounted
from kerasloop.updates.variables import metric_variables
from kerasloop.utils.nest import leaves_of

_STRATEGIES = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy
_PEER_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)

# The workers' CPUs form a group of their own. A strategy numbers its groups from 1.
_GROUP = 0x6B6C6F6F
_instances = itertools.count(1)  # Each operation in the group needs a new number.


@dataclasses.dataclass
class StrategyReplicas(Replicas):
    """The replicas of a strategy. They only take gradients, and the optimizers see the sum."""

    _mixin: MixinState
    _strategy: tf.distribute.Strategy
    _source: Source

    def sum(self, function: Callable[[Shard], Any], data: Any) -> Any:
        return self._run(function, data, pads=True)

    def holds(self, condition: Callable[[Any], Any], data: Any) -> Any:
        if not isinstance(data, Parts):
            return condition(data)
        answers = list[Any]()

        def vote(shard: Shard) -> Any:
            answers.append(condition(shard.data))
            return tf.cast(answers[-1], tf.float32)

        votes = self.on_first_device(self.sum(vote, data))
        is_static = isinstance(answers[0], bool) and not tf.executing_eagerly()
        return answers[0] if is_static else votes > 0

    def run_custom_step(self, step: Callable[[Any], Any], data: Any) -> Any:
        """Runs the user's step in each replica, as Keras would, and averages what it returns."""
        # It sums its own gradients, so it must see no made-up row.
        return self._run(lambda shard: shard.weigh_logs(step(shard.data) or {}), data, pads=False)

    def on_first_device(self, totals: Any) -> Any:
        return self._strategy.experimental_local_results(totals)[0]

    def logs(self, model: keras.Model, computed: dict[str, Any]) -> dict[str, Any]:
        """TensorFlow would sum each variable by itself, at each read."""
        variables = list(filter(_is_summed, metric_variables(self._mixin.metrics()).values()))
        totals = self._totals(self._in_replicas(lambda _: list(map(tf.identity, variables))))
        with Scope(zip(variables, self.on_first_device(totals), strict=True)):
            return computed | model.get_metrics_result()

    def _run(self, function: Callable[[Shard], Any], data: Any, pads: bool) -> Any:
        """Some layers fail on no rows. So a replica without any gets one, if it `pads`."""
        layers, metrics = _keras.all_layers(self._mixin.model), self._mixin.metrics
        local = [layer for layer in layers if not getattr(layer, "synchronized", False)]
        # Such a layer would count a made-up row. And all replicas must know as much of their
        # shapes, or their backward passes meet a different number of times.
        synchronizes = self._source.is_distributed and len(local) < len(layers)

        def in_replica(index: int) -> Any:
            shard = _shard_of(data, index, self._strategy.num_replicas_in_sync, self._source)
            if synchronizes or shard.is_empty:
                adapt = _row_of_zeros if pads and not synchronizes else _with_unknown_rows
                shard = dataclasses.replace(shard, data=tf.nest.map_structure(adapt, shard.data))
            if shard.is_empty:
                return self._without_rows(function, shard, local)
            with uncounted(metrics) if shard.is_copy and index else contextlib.nullcontext():
                return function(shard)

        with own_seeds(_running_replica):
            return self._totals(self._in_replicas(in_replica))

    def _in_replicas(self, function: Callable[[int], Any]) -> Any:
        indices = _replica_ids(self._strategy)
        return self._strategy.run(tf.autograph.experimental.do_not_convert(function), (indices,))

    def _without_rows(self, function: Callable, shard: Shard, layers: list[keras.Layer]) -> Any:
        """Runs the replica, since others may wait for it. Returns zeros, and keeps these layers."""
        with uncounted(self._mixin.metrics, layers):
            return tf.nest.map_structure(_zeros_like, function(shard))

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


def _replica_ids(strategy: tf.distribute.Strategy) -> Any:
    distribute = strategy.experimental_distribute_values_from_function
    return distribute(lambda context: context.replica_id_in_sync_group)


def _running_replica() -> Any:
    context = tf.distribute.get_replica_context()
    return 0 if context is None else context.replica_id_in_sync_group


def _is_summed(variable: keras.Variable) -> bool:
    value = variable.value
    is_local = value.synchronization == tf.VariableSynchronization.ON_READ
    return is_local and value.aggregation == tf.VariableAggregation.SUM


def _zeros_like(value: Any) -> Any:
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(tf.zeros_like(value.values), value.indices, value.dense_shape)
    return None if value is None else tf.zeros_like(value)


# Each replica's rows of a batch


def _shard_of(data: Any, index: int, count: int, source: Source) -> Shard:
    """Returns the part that came for a replica, or else cuts one from the whole batch."""
    if isinstance(data, Parts):
        part = data.batches[index % len(data.batches)]
        first = next(leaf for leaf in leaves_of(part) if leaf.shape.rank)
        fraction = tf.cast(tf.shape(first)[0], tf.int64) / data.total_rows
        return SummedShard(part, count, fraction, is_empty=first.shape[0] == 0)
    return cut_shard(data, index, count, source)


def _row_of_zeros(leaf: Any) -> Any:
    """Returns a stand-in for a leaf without rows."""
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


def _with_unknown_rows(leaf: Any) -> Any:
    """Keras does not reduce a loss that is known to have no rows. In `fit` it is never known."""
    if not (isinstance(leaf, tf.Tensor) and leaf.shape.rank):
        return leaf
    return tf.compat.v1.placeholder_with_default(leaf, [None, *leaf.shape[1:]])


# Workers


def make_cluster(model: keras.Model) -> Cluster:
    strategy = _tf.strategy_of(model)
    if strategy is None and tf.distribute.has_strategy():
        raise ValueError("To train under a strategy, make and compile the model in its scope.")
    if strategy is None:
        return Cluster(1)
    if not isinstance(strategy, _STRATEGIES):
        raise ValueError(
            "`fit_custom` supports `MirroredStrategy` and `MultiWorkerMirroredStrategy`. The "
            f"model was made under `{type(strategy).__name__}`."
        )
    if isinstance(strategy, tf.distribute.MirroredStrategy):
        _tf.give_own_collective_group(strategy)
    size = strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)
    return Cluster(strategy.num_replicas_in_sync) if size == 1 else _Workers(strategy, size)


class _Workers(Workers):
    """The workers of a `MultiWorkerMirroredStrategy`, if there are several."""

    def __init__(self, strategy: tf.distribute.Strategy, size: int) -> None:
        replicas = strategy.num_replicas_in_sync
        first = int(strategy.experimental_local_results(_replica_ids(strategy))[0])
        super().__init__(replicas, size, rank=first * size // replicas)

    def _is_of_transport(self, error: Exception) -> bool:
        is_collective = (
            isinstance(error, tf.errors.OpError) and "collective" in error.message.lower()
        )
        return is_collective or isinstance(error, _PEER_ERRORS)

    def _gather(self, data: np.ndarray) -> np.ndarray:
        gather = tf.raw_ops.CollectiveGatherV2
        return _collective(gather, self.size, input=data.view(np.int64)[None], ordering_token=[])

    def _broadcast(self, data: np.ndarray, sender: int) -> np.ndarray:
        words = data.view(np.int64)
        if sender == self.rank:
            return _collective(tf.raw_ops.CollectiveBcastSendV2, self.size, input=words)
        return _collective(
            tf.raw_ops.CollectiveBcastRecvV2, self.size, shape=words.shape, T=tf.int64
        )


def _collective(operation: Any, size: int, **arguments: Any) -> np.ndarray:
    keys = {"group_size": size, "group_key": _GROUP, "instance_key": next(_instances)}
    with tf.device("CPU:0"):
        return operation(**keys, **arguments).numpy()
