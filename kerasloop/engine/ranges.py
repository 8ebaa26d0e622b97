"""The least and the greatest value that a tensor of a trace can have, whatever the data."""

import math
from collections.abc import Callable

import tensorflow as tf

Range = tuple[float, float]

_UNKNOWN = -math.inf, math.inf
_REARRANGING = {"BroadcastTo", "ExpandDims", "GatherV2", "Identity", "Reshape", "Slice", "Squeeze"}
_REARRANGING |= {"StopGradient", "StridedSlice", "Tile", "Transpose", "Unpack"}


def range_of(tensor: tf.Tensor, of_input: Callable[[tf.Tensor], Range]) -> Range:
    """Follows one operation back. `of_input` gives the range of each of its inputs."""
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
