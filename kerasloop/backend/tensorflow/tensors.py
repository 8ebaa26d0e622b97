"""Conversions between blocks and TensorFlow's tensors, the ragged and sparse ones included."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop.data.block import BatchSpec, Block, Shape
from kerasloop.data.structure import unflatten


def is_composite(value: Any) -> bool:
    return isinstance(value, tf.RaggedTensor | tf.SparseTensor)


def composite_dtype(leaf: Any) -> tf.TypeSpec:
    return _type_spec((None,) * len(leaf.shape), tf.type_spec_from_value(leaf))


def sparse_tensor(indices: np.ndarray, values: np.ndarray, shape: Any) -> tf.SparseTensor:
    return tf.sparse.reorder(tf.SparseTensor(indices.astype(np.int64), values, shape))


def to_components(value: Any) -> list[Any]:
    return tf.nest.flatten(value, expand_composites=True)


def from_components(spec: Any, components: Sequence[Any]) -> Any:
    return tf.nest.pack_sequence_as(spec, list(components), expand_composites=True)


def type_specs(spec: BatchSpec) -> list[tf.TypeSpec]:
    return list(map(_type_spec, spec.shapes, spec.dtypes))


def leaves_at(block: Block, index: int) -> list[Any]:
    return [tf.constant(c[index]) if isinstance(c, np.ndarray) else c[index] for c in block.columns]


def batch_at(block: Block, index: int) -> Any:
    return unflatten(block.spec.structure, iter(leaves_at(block, index)))


def stacked(block: Block, padded: bool) -> list[tf.Tensor]:
    """Returns the block's columns, with the length of its capacity if they are `padded`."""
    if padded not in block.tensors:  # A block with batch hooks is run a step at a time.
        missing = block.spec.capacity - block.size if padded else 0
        block.tensors[padded] = [_padded(c[: block.size], missing) for c in block.columns]
    return block.tensors[padded]


def _padded(batches: np.ndarray, missing: int) -> tf.Tensor:
    if not missing:
        return tf.constant(batches)
    padded = np.zeros((len(batches) + missing, *batches.shape[1:]), batches.dtype)
    padded[: len(batches)] = batches
    return tf.constant(padded)


def _type_spec(shape: Shape, dtype: Any) -> tf.TypeSpec:
    if isinstance(dtype, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, dtype.dtype, dtype.ragged_rank, dtype.row_splits_dtype)
    if isinstance(dtype, tf.SparseTensorSpec):
        return tf.SparseTensorSpec(shape, dtype.dtype)
    return tf.TensorSpec(shape, tf.as_dtype(dtype))
