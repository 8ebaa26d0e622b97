"""Messages between workers: how they travel as tensors, and how a block becomes one."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop.data.block import BatchSpec, Block, Leaders
from kerasloop.data.structure import flatten, has_record, unflatten

# The workers' CPUs form a group of their own. A strategy numbers its groups from 1.
_GROUP = 0x6B6C6F6F
_instances = itertools.count(1)  # Each operation in the group needs a new number.
_SHORT_BYTES = 112  # Such a message travels with its length, in one operation.


def all_gather(message: bytes, rank: int, size: int) -> list[bytes]:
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


def packed(block: Block) -> tuple[Any, ...]:
    """Returns a full block as plain data. Its nesting is a batch with 0 for each leaf."""
    if has_record(block.spec.structure):
        raise TypeError(
            "The chief can send the other workers only tuples and dicts of arrays, and a batch "
            "holds another class. Use those, or pass a distributed dataset."
        )
    columns = [c if isinstance(c, np.ndarray) else list(map(_plain, c)) for c in block.columns]
    nesting = unflatten(block.spec.structure, itertools.repeat(0))
    return nesting, columns, block.first, block.spec.leaders


def unpacked(nesting: Any, columns: list[Any], first: int, leaders: Leaders | None) -> Block:
    columns = [c if isinstance(c, np.ndarray) else list(map(_composite, c)) for c in columns]
    leaves = [c[0, ...] if isinstance(c, np.ndarray) else c[0] for c in columns]
    spec = dataclasses.replace(BatchSpec.of(flatten(nesting, []), leaves), leaders=leaders)
    return Block(spec, columns, len(columns[0]), first)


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
