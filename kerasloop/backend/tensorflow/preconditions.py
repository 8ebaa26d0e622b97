"""The preconditions of operations that the graph refuses on bad data, and ranges to prove them.

XLA refuses none of them: it takes the nearest row, or makes up a number, and says nothing.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_DIVISIONS = {"Div", "FloorDiv", "FloorMod", "Mod", "RealDiv", "TruncateDiv", "TruncateMod"}
# These need more than a range of values: an order, a matrix that has an inverse, and so on.
_PARTICULAR = (
    *("Bincount", "CTC", "Cholesky", "CropAndResize", "DenseBincount", "Dynamic", "Eig"),
    *("HistogramFixedWidth", "InvertPermutation", "Lu", "MatrixInverse", "MatrixSolve"),
    *("MatrixTriangularSolve", "NonMaxSuppression", "ParallelDynamicStitch", "Ragged"),
    *("ResourceSparseApply", "ReverseSequence", "Segment", "SelfAdjointEig", "Sparse", "Svd"),
)


Range = tuple[float, float]

_UNKNOWN = -math.inf, math.inf
_REARRANGING = {"BroadcastTo", "ExpandDims", "GatherV2", "Identity", "Reshape", "Slice", "Squeeze"}
_REARRANGING |= {"StopGradient", "StridedSlice", "Tile", "Transpose", "Unpack"}


@dataclasses.dataclass(frozen=True)
class Precondition:
    """The range that an integer tensor must be in. It may differ along the last axis."""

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
    """The error for an operation that may refuse its input, where no range says when."""


def precondition_of(operation: tf.Operation, shape: tf.TensorShape) -> Precondition | None:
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
        return Precondition(inputs[1], high=int(_constant(inputs[2])) - 1)
    if kind in _DIVISIONS and inputs[1].dtype.is_integer:
        return Precondition(inputs[1], allows_zero=False)
    if kind == "Pow" and inputs[1].dtype.is_integer:
        return Precondition(inputs[1], low=0)
    if kind == "Slice" or (kind == "StridedSlice" and operation.get_attr("shrink_axis_mask")):
        _constant(inputs[1])
    elif kind.startswith(_PARTICULAR):
        raise Uncheckable
    return None


def _indices(tensor: tf.Tensor, shape: tf.TensorShape, axis: int) -> Precondition:
    if not shape.rank or shape[axis] is None:
        raise Uncheckable
    return Precondition(tensor, 0, shape[axis] - 1)


def _coordinates(tensor: tf.Tensor, shape: tf.TensorShape) -> Precondition:
    depth = tensor.shape[-1] if tensor.shape.rank else None
    if depth is None or not shape[:depth].is_fully_defined():
        raise Uncheckable
    return Precondition(tensor, 0, [length - 1 for length in shape[:depth]])


def _constant(tensor: tf.Tensor) -> np.ndarray:
    if (value := tf.get_static_value(tensor)) is None:
        raise Uncheckable
    return value


def range_of(tensor: tf.Tensor, of_input: Callable[[tf.Tensor], Range]) -> Range:
    """Returns the tensor's least and greatest value for any data, from those of its inputs."""
    low, high = _computed(tensor, of_input)
    if tensor.dtype.is_integer and not tensor.dtype.min <= low <= high <= tensor.dtype.max:
        return tensor.dtype.min, tensor.dtype.max  # It may have wrapped round.
    return (0, 1) if tensor.dtype.is_bool else (low, high)


def _computed(tensor: tf.Tensor, of_input: Callable[[tf.Tensor], Range]) -> Range:
    kind, inputs = tensor.op.type, tensor.op.inputs
    if kind == "Const":
        value = tf.get_static_value(tensor)
        return (float(value.min()), float(value.max())) if value.size else (0, 0)
    if kind in _REARRANGING:
        return of_input(inputs[0])
    if kind == "Cast":
        low, high = of_input(inputs[0])
        if inputs[0].dtype.is_floating and tensor.dtype.is_integer:  # NaN becomes the least.
            return tensor.dtype.min, max(high, 0)
        return low, high
    if kind in ("Pack", "ConcatV2", "SelectV2"):
        parts = {"Pack": inputs[:], "ConcatV2": inputs[:-1], "SelectV2": inputs[1:]}[kind]
        lows, highs = zip(*map(of_input, parts), strict=True)
        return min(lows), max(highs)
    if kind in ("ArgMax", "ArgMin"):
        return _positions(inputs[0], tf.get_static_value(inputs[1]))
    if kind == "TopKV2" and tensor.value_index == 1:
        return _positions(inputs[0], -1)
    if kind.startswith("StatelessRandomUniformInt"):
        return of_input(inputs[-2])[0], of_input(inputs[-1])[1] - 1
    if kind in ("Relu", "Ceil", "Floor"):
        low, high = of_input(inputs[0])
        if kind == "Relu":
            return max(low, 0), max(high, 0)
        return (low, -(-high // 1)) if kind == "Ceil" and high < math.inf else (low - 1, high + 1)
    if kind in ("AddV2", "Sub", "Mul", "Maximum", "Minimum", "FloorMod"):
        low, high = _of_pair(kind, *of_input(inputs[0]), *of_input(inputs[1]))
        return low, high - (kind == "FloorMod" and tensor.dtype.is_integer)
    return _UNKNOWN


def _of_pair(kind: str, low: float, high: float, other_low: float, other_high: float) -> Range:
    if kind == "AddV2":
        return low + other_low, high + other_high
    if kind == "Sub":
        return low - other_high, high - other_low
    if kind == "Maximum":
        return max(low, other_low), max(high, other_high)
    if kind == "Minimum":
        return min(low, other_low), min(high, other_high)
    if kind == "FloorMod":
        return (0, other_high) if other_low > 0 else _UNKNOWN
    corners = [a * b for a in (low, high) for b in (other_low, other_high)]
    return _UNKNOWN if any(map(math.isnan, corners)) else (min(corners), max(corners))


def _positions(tensor: tf.Tensor, axis: int | None) -> Range:
    length = tensor.shape[int(axis)] if tensor.shape.rank and axis is not None else None
    return (0, length - 1) if length else _UNKNOWN
