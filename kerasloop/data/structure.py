"""The structure of a batch: taking it apart into its leaves, and putting it together again.

Every source and every engine goes through these two functions, so a leaf has one place.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kerasloop.backend import backend

# The nesting of a batch, in a form that can be hashed: LEAF, None or (type, keys, children).
Structure = Any
LEAF = "array"
SCALARS = (int, float, str, bytes, np.generic)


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
        return backend().from_components(self.static, items)


def flatten(value: Any, leaves: list[Any]) -> Structure:
    """Appends the arrays in `value` to `leaves`. Lists become tuples, as in `fit`."""
    if type(value) is np.ndarray:
        leaves.append(value)
        return LEAF
    kind: Any
    keys: Any = None
    if isinstance(value, tuple) or (isinstance(value, list) and not _is_written_array(value)):
        kind, items = type(value) if hasattr(value, "_fields") else tuple, value
    elif value is None or _is_optional(value):  # `fit` does the same.
        return None
    elif isinstance(value, Mapping):
        if isinstance(value, OrderedDict):
            kind, keys = OrderedDict, tuple(value)
        else:
            kind, keys = dict, _sorted_keys(value)
        items = [value[key] for key in keys]
    elif record := _as_record(value):
        kind, items = record
    else:
        leaves.append(value)
        return LEAF
    return kind, keys, tuple([flatten(item, leaves) for item in items])


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return None
    if structure == LEAF:
        return next(leaves)
    kind, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    if keys is None:
        return tuple(items) if kind is tuple else kind(*items)
    entries = dict(zip(keys, items, strict=True))
    return kind((key, entries[key]) for key in (keys.as_written if kind is dict else keys))


def dict_structure(children: Mapping[str, Structure]) -> Structure:
    """Returns the structure of a dict whose values have these. Its leaves go by sorted key."""
    keys = _sorted_keys(children)
    return dict, keys, tuple(children[key] for key in keys)


def leaf_count(structure: Structure) -> int:
    if structure is None or structure == LEAF:
        return int(structure == LEAF)
    return sum(map(leaf_count, structure[2]))


def has_record(structure: Structure) -> bool:
    if not isinstance(structure, tuple):
        return False
    return isinstance(structure[0], _Record) or any(map(has_record, structure[2]))


def is_tuple(structure: Structure) -> bool:
    """Tells whether Keras would unpack such a batch into inputs, targets and weights."""
    kind = structure[0] if isinstance(structure, tuple) else None
    return isinstance(kind, type) and issubclass(kind, tuple)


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

    if is_tuple(structure) and len(structure[2]) <= 3:
        parts = zip(structure[2], ("x", "y", "sample_weight"), strict=False)
        return [name for part in parts for name in names(*part)]
    return names(structure, "x")


def describe(structure: Structure, leaves: Iterator[str] | None = None) -> str:
    if structure is None or structure == LEAF:
        return next(leaves) if structure and leaves else str(structure)
    kind, keys, children = structure
    parts = [describe(child, leaves) for child in children]
    if keys is not None:
        entries = ", ".join(f"{key!r}: {part}" for key, part in zip(keys, parts, strict=True))
        return f"{{{entries}}}" if kind is dict else f"OrderedDict({entries})"
    if kind is tuple:
        return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
    return f"{getattr(kind, 'kind', kind).__name__}({', '.join(parts)})"


def _sorted_keys(mapping: Mapping[Any, Any]) -> _SortedKeys:
    keys = _SortedKeys(sorted(mapping))
    keys.as_written = tuple(mapping)
    return keys


def _as_record(value: Any) -> tuple[_Record, Any] | None:
    kind = type(value)
    if hasattr(value, "__array__") or backend().is_composite(value):
        return None
    if hasattr(kind, "__tf_flatten__"):
        static, items = value.__tf_flatten__()
        return _Record(kind, static), items
    if (spec := backend().extension_spec(value)) is not None:
        return _Record(kind, spec), backend().to_components(value)
    if dataclasses.is_dataclass(kind):
        names = {field.name: field.name for field in dataclasses.fields(kind) if field.init}
    elif hasattr(kind, "__attrs_attrs__"):
        names = {field.alias: field.name for field in kind.__attrs_attrs__ if field.init}
    else:
        return None
    return _Record(kind, tuple(names)), [getattr(value, name) for name in names.values()]


def _is_optional(value: Any) -> bool:
    return type(value).__module__.startswith("tensorflow.") and hasattr(type(value), "has_value")


def _is_written_array(value: Any) -> bool:
    """Tells a list of numbers or strings, however nested, from a list of arrays."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, SCALARS)
