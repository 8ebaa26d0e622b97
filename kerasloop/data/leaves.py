"""Taking a batch apart into arrays, and putting it together again."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# The nesting of a batch, in a form that can be hashed: LEAF, None or (type, keys, children).
Skeleton = Any
LEAF = "array"
COMPOSITES = (tf.RaggedTensor, tf.SparseTensor)
_SCALARS = (int, float, str, bytes, np.generic)


def flatten(value: Any, leaves: list[Any]) -> Skeleton:
    """Appends the arrays in `value` to `leaves`. Lists become tuples, as in `fit`."""
    if isinstance(value, tuple) or (isinstance(value, list) and not _is_written_array(value)):
        kind = type(value) if hasattr(value, "_fields") else tuple
        return kind, None, tuple([flatten(item, leaves) for item in value])
    if value is None:
        return None
    if type(value) is not np.ndarray and isinstance(value, Mapping):
        ordered = isinstance(value, OrderedDict)
        keys = tuple(value if ordered else sorted(value))
        children = tuple([flatten(value[key], leaves) for key in keys])
        return OrderedDict if ordered else dict, keys, children
    leaves.append(value)
    return LEAF


def unflatten(skeleton: Skeleton, leaves: Iterator[Any]) -> Any:
    if skeleton is None:
        return None
    if skeleton == LEAF:
        return next(leaves)
    kind, keys, children = skeleton
    items = [unflatten(child, leaves) for child in children]
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    return tuple(items) if kind is tuple else kind(*items)


def describe(skeleton: Skeleton) -> str:
    return repr(unflatten(skeleton, iter(lambda: LEAF, None))).replace(repr(LEAF), LEAF)


def _is_written_array(value: Any) -> bool:
    """Tells a list of numbers or strings, however nested, from a list of arrays."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, _SCALARS)


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or isinstance(value, COMPOSITES) or is_scipy(value)


def is_scipy(value: Any) -> bool:
    return hasattr(value, "tocsr")


def as_leaf(value: Any) -> Any:
    """Returns a NumPy array, a ragged tensor or a sparse tensor. Copies only where it must."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if isinstance(value, COMPOSITES):
        return value
    if is_scipy(value):
        entries = value.tocoo()
        indices = np.stack([entries.row, entries.col], axis=1)
        return tf.sparse.reorder(tf.SparseTensor(indices, entries.data, entries.shape))
    if hasattr(value, "iloc"):
        array = value.to_numpy()
        array = array.reshape(len(array), 1) if array.ndim == 1 else array  # as `fit` has a Series
    elif hasattr(value, "detach"):
        array = value.detach().cpu().numpy()
    else:
        array = np.asarray(value)
    if array.dtype.kind in "US":
        return array.astype(object)
    if array.dtype.kind == "O":
        return _from_objects(array)
    if array.dtype.kind in "mM" or array.dtype.names:
        raise TypeError(f"expected numbers or strings, but an array has the type {array.dtype}")
    return array


def _from_objects(array: np.ndarray) -> np.ndarray:
    types = set(map(type, array.flat))
    if all(issubclass(kind, str | bytes) for kind in types):
        return array
    if all(issubclass(kind, int | float | np.number | np.bool_) for kind in types):
        return array.astype(keras.config.floatx())
    names = ", ".join(sorted(kind.__name__ for kind in types))
    raise TypeError(f"expected only numbers or only strings in one array, but found {names}")
