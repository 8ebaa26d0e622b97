"""The replicas and the workers of a `tf.distribute` strategy."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasloop import _keras, _tf
from kerasloop.backend.base import Scope, Shard
from kerasloop.data.batch import BatchSpec, Block, Leaders, Parts, bounds
from kerasloop.data.feed import Cluster
from kerasloop.data.source import Source
from kerasloop.mixin_state import MixinState
from kerasloop.updates.step import Replicas
from kerasloop.updates.variables import metric_variables
from kerasloop.utils import codec
from kerasloop.utils.nest import flatten, has_record, leaves_of, unflatten
from kerasloop.utils.wrapping import wrapped

_SEEDS_APART = 1_000_003  # Layers often have neighbouring seeds.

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
_SHORT_BYTES = 112  # Such a message travels with its length, in one operation.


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
            shard = _shard_of(data, index, self._strategy.num_replicas_in_sync, self._source)
            if synchronizes or shard.is_empty:
                adapt = _row_of_zeros if pads and not synchronizes else _with_unknown_rows
                shard = dataclasses.replace(shard, data=tf.nest.map_structure(adapt, shard.data))
            if shard.is_empty:
                return self._without_rows(function, shard, local)
            with self._uncounted([]) if shard.is_copy and index else contextlib.nullcontext():
                return function(shard)

        with wrapped([_tf.random_module.target], _tf.DRAW_SEED, _seed_of_replica):
            return self._totals(self._in_replicas(in_replica))

    def _in_replicas(self, function: Callable[[int], Any]) -> Any:
        indices = _replica_ids(self._strategy)
        return self._strategy.run(tf.autograph.experimental.do_not_convert(function), (indices,))

    def _without_rows(self, function: Callable, shard: Shard, layers: list[keras.Layer]) -> Any:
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


def _replica_ids(strategy: tf.distribute.Strategy) -> Any:
    distribute = strategy.experimental_distribute_values_from_function
    return distribute(lambda context: context.replica_id_in_sync_group)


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


# Each replica's rows of a batch


class _SummedShard(Shard):
    """A shard whose logs are added to those of the others."""

    def weigh_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return tf.nest.map_structure(lambda log: self.weigh(tf.cast(log, "float32")), logs)


def _shard_of(data: Any, index: int, count: int, source: Source) -> Shard:
    """Returns the part that came for a replica, or else cuts one from the whole batch."""
    if isinstance(data, Parts):
        part = data.batches[index % len(data.batches)]
        first = next(leaf for leaf in leaves_of(part) if leaf.shape.rank)
        fraction = tf.cast(tf.shape(first)[0], tf.int64) / data.total_rows
        return _SummedShard(part, count, fraction, is_empty=first.shape[0] == 0)
    rows, *others = sizes = [0] if data is None else sorted(_batch_sizes(data, source))
    # One weight for a replica's loss is right only if it has the same fraction of every member.
    if rows < count or (others and any(size % count for size in sizes)):
        return _SummedShard(data, count, 1 / count, is_copy=True)
    start, stop = bounds(rows, index, count)
    part = tf.nest.map_structure(lambda leaf: _rows_of(leaf, index, count), data)
    return _SummedShard(part, count, (stop - start) / rows)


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


def _batch_sizes(data: Any, source: Source) -> set[int]:
    """Returns the number of rows, or those of a `Zip`'s members."""
    if source.members:
        return set().union(*(_batch_sizes(data[k], m) for k, m in source.members.items()))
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


class _Workers(Cluster):
    """The workers of a `MultiWorkerMirroredStrategy`, if there are several."""

    def __init__(self, strategy: tf.distribute.Strategy, size: int) -> None:
        super().__init__(strategy.num_replicas_in_sync)
        ids = _replica_ids(strategy)
        self.size = size
        self.rank = int(strategy.experimental_local_results(ids)[0]) * size // self.replicas

    def broadcast_block(self, read: Callable[[], Block | None]) -> Block | None:
        packed = self.broadcast(lambda: (block := read()) and _packed(block))
        return packed and _unpacked(*packed)

    def barrier(self) -> None:
        # A call can return here before its last message has left the socket. So the last message
        # must be one whose loss does no harm.
        with contextlib.suppress(tf.errors.OpError):
            self.all_gather(None)

    def explain(self, error: BaseException | None) -> None:
        if not isinstance(error, tf.errors.OpError):
            return
        if isinstance(error, _PEER_ERRORS) or "collective" in error.message.lower():
            raise ConnectionError(
                "Training stopped because another worker died or cannot be reached. Start all "
                "workers again; with `checkpoint=`, they go on from the last save."
            ) from error

    def _encoded(self, value: Any) -> bytes:
        return codec.to_bytes(value)

    def _exchange(self, encoded: bytes) -> list[Any]:
        return list(map(codec.from_bytes, _all_gather(encoded, self.rank, self.size)))


def _all_gather(message: bytes, rank: int, size: int) -> list[bytes]:
    """Returns every worker's message. A long one is broadcast, so that no other is padded."""
    header = np.concatenate([[rank, len(message)], _words(message[:_SHORT_BYTES], _SHORT_BYTES)])
    headers = _collective(
        tf.raw_ops.CollectiveGatherV2, size, input=header[None], ordering_token=[]
    )
    messages = []
    for sender, length, *words in sorted(headers.tolist()):
        if length > _SHORT_BYTES:
            words = _broadcast(message if sender == rank else None, length, size)
        messages.append(np.asarray(words, np.int64).view(np.uint8)[:length].tobytes())
    return messages


def _broadcast(message: bytes | None, length: int, size: int) -> np.ndarray:
    if message is not None:
        return _collective(tf.raw_ops.CollectiveBcastSendV2, size, input=_words(message, length))
    return _collective(tf.raw_ops.CollectiveBcastRecvV2, size, shape=[-(-length // 8)], T=tf.int64)


def _words(message: bytes, length: int) -> np.ndarray:
    """The collective operations take no tensor of bytes."""
    return np.frombuffer(message.ljust(length + -length % 8, b"\0"), np.int64)


def _collective(operation: Any, size: int, **arguments: Any) -> np.ndarray:
    keys = {"group_size": size, "group_key": _GROUP, "instance_key": next(_instances)}
    with tf.device("CPU:0"):
        return operation(**keys, **arguments).numpy()


def _packed(block: Block) -> tuple[Any, ...]:
    """Returns a block as plain data. Its nesting is a batch with 0 for each leaf."""
    if has_record(block.spec.structure):
        raise TypeError(
            "The chief can send the other workers only tuples and dicts of arrays, and a batch "
            "holds another class. Use those, or pass a distributed dataset."
        )
    used = (column[: block.size] for column in block.columns)
    columns = [c if isinstance(c, np.ndarray) else list(map(_plain, c)) for c in used]
    nesting = unflatten(block.spec.structure, itertools.repeat(0))
    return nesting, columns, block.spec.leaders, block.size


def _unpacked(nesting: Any, columns: list[Any], leaders: Leaders | None, size: int) -> Block:
    columns = [c if isinstance(c, np.ndarray) else list(map(_composite, c)) for c in columns]
    leaves = [c[0, ...] if isinstance(c, np.ndarray) else c[0] for c in columns]
    spec = dataclasses.replace(BatchSpec.of(flatten(nesting, []), leaves), leaders=leaders)
    return Block(spec, columns, size)


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, tf.SparseTensor):
        return "sparse", *map(_plain, (leaf.indices, leaf.values, leaf.dense_shape))
    if isinstance(leaf, tf.RaggedTensor):
        return "ragged", _plain(leaf.values), _plain(leaf.row_splits), leaf.shape[1]
    return "dense", leaf.numpy(), leaf.dtype.name


def _composite(plain: Any) -> Any:
    kind, *parts = plain
    if kind == "dense":
        return tf.constant(*parts)
    if kind == "sparse":
        return tf.SparseTensor(*map(_composite, parts))
    values, splits, length = _composite(parts[0]), _composite(parts[1]), parts[2]
    if length is None:
        return tf.RaggedTensor.from_row_splits(values, splits)
    rows = tf.size(splits, splits.dtype) - 1
    return tf.RaggedTensor.from_uniform_row_length(values, tf.cast(length, splits.dtype), rows)
