"""Each replica's rows of a batch."""

from typing import Any

import tensorflow as tf

from kerasloop.data.parts import Parts, bounds
from kerasloop.data.source import Source
from kerasloop.data.structure import flatten
from kerasloop.updates.replicas import Shard


class _SummedShard(Shard):
    """A shard whose logs are added to those of the others."""

    def weigh_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return tf.nest.map_structure(lambda log: self.weigh(tf.cast(log, "float32")), logs)


def shard_of(data: Any, index: int, count: int, source: Source) -> Shard:
    """Returns the part that came for a replica, or else cuts one from the whole batch."""
    if isinstance(data, Parts):
        leaves: list[Any] = []
        flatten(part := data.batches[index % len(data.batches)], leaves)
        first = next(leaf for leaf in leaves if leaf.shape.rank)
        fraction = tf.cast(tf.shape(first)[0], tf.int64) / data.total_rows
        return _SummedShard(part, count, fraction, is_empty=first.shape[0] == 0)
    rows, *others = sizes = sorted(_batch_sizes(data, source))
    # One weight for a replica's loss is right only if it has the same fraction of every member.
    if rows < count or (others and any(size % count for size in sizes)):
        return _SummedShard(data, count, 1 / count, is_copy=True)
    start, stop = bounds(rows, index, count)
    part = tf.nest.map_structure(lambda leaf: _rows_of(leaf, index, count), data)
    return _SummedShard(part, count, (stop - start) / rows)


def row_of_zeros(leaf: Any) -> Any:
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


def with_unknown_rows(leaf: Any) -> Any:
    """Keras does not reduce a loss that is known to have no rows. In `fit` it is never known."""
    if not (isinstance(leaf, tf.Tensor) and leaf.shape.rank):
        return leaf
    return tf.compat.v1.placeholder_with_default(leaf, [None, *leaf.shape[1:]])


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
