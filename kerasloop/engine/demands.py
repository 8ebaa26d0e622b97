"""The operations that the graph refuses on bad data, and what each demands of its input.

XLA refuses none of them: it takes the nearest row, or makes up a number, and says nothing.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

_DIVISIONS = {"Div", "FloorDiv", "FloorMod", "Mod", "RealDiv", "TruncateDiv", "TruncateMod"}
# These demand more than a range of values: an order, a matrix that has an inverse, and so on.
_PARTICULAR = (
    *("Bincount", "CTC", "Cholesky", "CropAndResize", "DenseBincount", "Dynamic", "Eig"),
    *("HistogramFixedWidth", "InvertPermutation", "Lu", "MatrixInverse", "MatrixSolve"),
    *("MatrixTriangularSolve", "NonMaxSuppression", "ParallelDynamicStitch", "Ragged"),
    *("ResourceSparseApply", "ReverseSequence", "Segment", "SelfAdjointEig", "Sparse", "Svd"),
)


@dataclasses.dataclass(frozen=True)
class Demand:
    """Integers from `low` to `high`, which may differ along the tensor's last axis."""

    tensor: tf.Tensor
    low: Any = -math.inf
    high: Any = math.inf
    allows_zero: bool = True

    def is_met_by_range(self, low: float, high: float) -> bool:
        within = np.all(low >= np.array(self.low)) and np.all(high <= np.array(self.high))
        return bool(within) and (self.allows_zero or low > 0 or high < 0)

    def is_met_by(self, values: tf.Tensor) -> tf.Tensor:
        values = tf.cast(values, tf.int64)
        low, high = (np.clip(e, -(2**62), 2**62).astype(np.int64) for e in (self.low, self.high))
        met = (values >= low) & (values <= high)
        return tf.reduce_all(met if self.allows_zero else met & (values != 0))


class Uncheckable(Exception):
    """An operation may refuse its input, and no range says when."""


def demand_of(operation: tf.Operation, shape: tf.TensorShape) -> Demand | None:
    """`shape` is that of the first input, or of the variable that it stands for."""
    kind, inputs = operation.type, operation.inputs
    if kind == "SparseSoftmaxCrossEntropyWithLogits":
        return _indices(inputs[1], shape, -1)
    if kind == "ScatterNd":
        return _coordinates(inputs[0], operation.outputs[0].shape)
    if kind.endswith("GatherNd") or kind.startswith(("TensorScatter", "ResourceScatterNd")):
        return _coordinates(inputs[1], shape)
    if kind == "Gather" or kind.startswith("ResourceScatter"):
        return _indices(inputs[1], shape, 0)
    if kind == "ResourceGather":
        return _indices(inputs[1], shape, operation.get_attr("batch_dims"))
    if kind == "GatherV2":
        return _indices(inputs[1], shape, int(_constant(inputs[2])))
    if kind.startswith("UnsortedSegment"):  # It drops negative ids.
        return Demand(inputs[1], high=int(_constant(inputs[2])) - 1)
    if kind in _DIVISIONS and inputs[1].dtype.is_integer:
        return Demand(inputs[1], allows_zero=False)
    if kind == "Pow" and inputs[1].dtype.is_integer:
        return Demand(inputs[1], low=0)
    if kind == "Slice" or (kind == "StridedSlice" and operation.get_attr("shrink_axis_mask")):
        _constant(inputs[1])
    elif kind.startswith(_PARTICULAR):
        raise Uncheckable
    return None


def _indices(tensor: tf.Tensor, shape: tf.TensorShape, axis: int) -> Demand:
    if not shape.rank or shape[axis] is None:
        raise Uncheckable
    return Demand(tensor, 0, shape[axis] - 1)


def _coordinates(tensor: tf.Tensor, shape: tf.TensorShape) -> Demand:
    depth = tensor.shape[-1] if tensor.shape.rank else None
    if depth is None or not shape[:depth].is_fully_defined():
        raise Uncheckable
    return Demand(tensor, 0, [length - 1 for length in shape[:depth]])


def _constant(tensor: tf.Tensor) -> np.ndarray:
    if (value := tf.get_static_value(tensor)) is None:
        raise Uncheckable
    return value
