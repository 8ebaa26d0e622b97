"""The structure of a batch: taking it apart into its leaves, and putting it together again.

Every source and every engine uses these two functions, so a leaf has one place. `tf.nest` orders
an `OrderedDict` otherwise, so its order must never be paired with this one by position.
"""

import dataclasses
import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kerasloop.utils.wrapping import attribute

# The nesting of a batch, in a form that can be hashed: LEAF, None or (type, keys, children).
Structure = Any
LEAF = "array"
SCALARS = (int, float, str, bytes, np.generic)


class LazyDict(UserDict[Any, Any]):
    """A dict that passes each value through a function when it is read, and keeps no result."""

    def __init__(self, function: Callable[[Any], Any], items: Mapping[Any, Any]) -> None:
        super().__init__(items)
        self._function = function

    def __getitem__(self, key: Any) -> Any:
        return self._function(self.data[key])


class _SortedKeys(tuple[Any, ...]):
    """A plain dict's keys. Their order does not tell two batches apart, but a step can see it."""

    as_written: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _Record:
    """A class that holds arrays, and what it needs beside them to be made again."""

    kind: Any
    static: Any = dataclasses.field(default=None, hash=False)

    def __call__(self, *items: Any) -> Any:
        if hasattr(self.kind, "__tf_unflatten__"):
            return self.kind.__tf_unflatten__(self.static, items)
        if isinstance(self.static, tuple):
            return self.kind(**dict(zip(self.static, items, strict=True)))
        return sys.modules["tensorflow"].nest.pack_sequence_as(self.static, [*items], True)


def flatten(
    batch: Any, sequence: type | None = tuple, joins_scalars: bool = True
) -> tuple[Structure, list[Any]]:
    """Returns the structure and the leaves.

    Each plain list and tuple becomes a `sequence`, or with None stays as it is. If it
    `joins_scalars`, a list of numbers or strings is one leaf.
    """
    leaves: list[Any] = []
    return _flatten(batch, leaves, sequence, joins_scalars), leaves


def _flatten(value: Any, leaves: list[Any], sequence: Any, joins_scalars: bool) -> Structure:
    if type(value) is np.ndarray:
        leaves.append(value)
        return LEAF
    kind: Any
    keys: Any = None
    if isinstance(value, tuple):
        kind, items = type(value) if hasattr(value, "_fields") else sequence or tuple, value
    elif isinstance(value, list) and not (joins_scalars and _holds_scalars(value)):
        kind, items = sequence or list, tuple(value)
    elif value is None or _is_optional(value):  # `fit` does the same.
        return None
    elif isinstance(value, Mapping):
        kind = OrderedDict if isinstance(value, OrderedDict) else dict
        keys = sorted_keys(value) if kind is dict else tuple(value)
        items = tuple(value[key] for key in keys)
    elif record := _as_record(value):
        kind, items = record
    else:
        leaves.append(value)
        return LEAF
    return kind, keys, tuple([_flatten(item, leaves, sequence, joins_scalars) for item in items])


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return None
    if structure == LEAF:
        return next(leaves)
    kind, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    if keys is None:
        return kind(items) if kind in (tuple, list) else kind(*items)
    entries = dict(zip(keys, items, strict=True))
    return kind((key, entries[key]) for key in (keys.as_written if kind is dict else keys))


def leaves_of(batch: Any) -> list[Any]:
    return flatten(batch)[1]


def sorted_keys(mapping: Mapping[Any, Any]) -> _SortedKeys:
    try:
        keys = _SortedKeys(sorted(mapping))
    except TypeError:  # Such as names beside numbers.
        keys = _SortedKeys(sorted(mapping, key=repr))
    keys.as_written = tuple(mapping)
    return keys


def leaf_count(structure: Structure) -> int:
    if structure is None or structure == LEAF:
        return int(structure == LEAF)
    return sum(map(leaf_count, structure[2]))


def has_record(structure: Structure) -> bool:
    if not isinstance(structure, tuple):
        return False
    return isinstance(structure[0], _Record) or any(map(has_record, structure[2]))


def parts_of(structure: Structure) -> tuple[Structure, ...]:
    """Returns the inputs, targets and weights into which Keras would unpack such a batch."""
    kind = structure[0] if isinstance(structure, tuple) else None
    is_sequence = isinstance(kind, type) and issubclass(kind, tuple | list)
    return structure[2] if is_sequence else (structure,)


def leaf_names(structure: Structure) -> list[str]:
    """Returns how the user would write each leaf of a batch, such as `x['age']`."""

    def names(structure: Structure, name: str) -> list[str]:
        if structure is None or structure == LEAF:
            return [name] * leaf_count(structure)
        kind, keys, children = structure
        fields = [f".{field}" for field in getattr(kind, "_fields", ())]
        steps = fields or [f"[{key!r}]" for key in keys or range(len(children))]
        return [
            n for step, one in zip(steps, children, strict=True) for n in names(one, name + step)
        ]

    if len(parts := parts_of(structure)) <= 3:
        named = zip(parts, ("x", "y", "sample_weight"), strict=False)
        return [name for part in named for name in names(*part)]
    return names(structure, "x")


def _as_record(value: Any) -> tuple[_Record, Any] | None:
    kind, tf = type(value), sys.modules.get("tensorflow")
    if hasattr(value, "__array__") or kind.__module__.startswith("jax."):
        return None
    if hasattr(kind, "__tf_flatten__"):
        static, items = value.__tf_flatten__()
        return _Record(kind, static), items
    if tf and isinstance(value, tf.experimental.ExtensionType):
        spec = attribute(tf.type_spec_from_value(value), "_with_tensor_ranks_only")()
        return _Record(kind, spec), tf.nest.flatten(value, expand_composites=True)
    if dataclasses.is_dataclass(kind):
        names = {field.name: field.name for field in dataclasses.fields(kind) if field.init}
    elif hasattr(kind, "__attrs_attrs__"):
        names = {field.alias: field.name for field in kind.__attrs_attrs__ if field.init}
    else:
        return None
    return _Record(kind, tuple(names)), [getattr(value, name) for name in names.values()]


def _is_optional(value: Any) -> bool:
    return type(value).__module__.startswith("tensorflow.") and hasattr(type(value), "has_value")


def _holds_scalars(value: Any) -> bool:
    """Tells a list of numbers or strings, however nested, from a list of arrays."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, SCALARS)
