"""The operations with which a step is measured."""

import contextlib
from typing import Any

import tensorflow as tf

_SCOPE = "kerasloop_probe"


def probing() -> contextlib.AbstractContextManager[Any]:
    return tf.name_scope(_SCOPE)


def is_probing(operation: tf.Operation) -> bool:
    return _SCOPE in operation.name


def current_trace() -> tf.Graph:
    return tf.compat.v1.get_default_graph()


def squared_norms(tensors: list[Any]) -> list[tf.Tensor]:
    dense = (_summed_rows(t) if isinstance(t, tf.IndexedSlices) else t for t in tensors)
    return [2 * tf.nn.l2_loss(tf.cast(tensor, tf.float32)) for tensor in dense]


def _summed_rows(gradient: tf.IndexedSlices) -> tf.Tensor:
    """Adds each row to the first one with its index. `tf.unique` would give XLA a varying shape."""
    indices, count = gradient.indices, tf.size(gradient.indices)
    firsts = tf.math.unsorted_segment_min(tf.range(count), indices, gradient.dense_shape[0])
    return tf.math.unsorted_segment_sum(gradient.values, tf.gather(firsts, indices), count)
