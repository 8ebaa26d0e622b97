"""The plain attributes of callbacks and layers, and what a run changes among them."""

import collections
import contextlib
import copy
import dis
import functools
import inspect
import pathlib
import pickle
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kerasloop.utils import codec
from kerasloop.utils.notes import Notes

Place = tuple[Any, ...]  # An attribute's name, and then the keys of any dicts on the way.
Values = dict[Place, Any]

_SCALARS = (bool, int, float, str, type(None), np.bool_, np.number)
_MOST_ITEMS = 64  # A longer container on a layer holds data, such as a vocabulary.
_ABSENT = object()
# By folder, what an object held before the calls that changed it.
_originals: Notes[dict[pathlib.Path, Values]] = Notes()


def plain_numbers(layer: keras.Layer) -> Values:
    """Returns copies of a layer's numbers and strings, and of short containers of them."""
    found: Values = {}
    for name, value in _own_attributes(layer, keras.Model).items():
        if isinstance(value, _SCALARS):
            found[name,] = value
        elif isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
            kind = next(kind for kind in (list, tuple, dict) if isinstance(value, kind))
            items = value.values() if isinstance(value, dict) else value
            if all(isinstance(item, _SCALARS) for item in items):
                found[name,] = kind(value)
    return found


def plain_data(holder: Any, library_class: type) -> Values:
    """Returns whatever a checkpoint can hold of the attributes that `library_class` never sets."""

    def search(entries: dict[Any, Any], outer: Place) -> Iterator[tuple[Place, Any]]:
        for key, value in list(entries.items()):
            if codec.is_plain(value):
                yield (*outer, key), value
            elif isinstance(value, dict) and len(outer) < 3:  # A dict may hold itself.
                yield from search(value, (*outer, key))

    return dict(search(_own_attributes(holder, library_class), ()))


def assign(holder: Any, values: Values) -> None:
    """Fills containers and arrays in place, since others may hold them too."""
    for (*outer, key), value in values.items():
        entries = functools.reduce(lambda found, at: found.get(at, {}), outer, vars(holder))
        present = entries.get(key)
        if value is _ABSENT:
            entries.pop(key, None)
        elif isinstance(present, list | collections.deque) and isinstance(present, type(value)):
            present.clear()
            present.extend(value)
        elif isinstance(present, dict | set) and isinstance(present, type(value)):
            present.clear()
            present.update(value)
        elif _can_take(present, value):
            present[...] = value
        else:
            entries[key] = value


class Changes:
    """The plain attributes of one object that the run has changed since this was made.

    The others are left to the script, which may be edited between two calls.
    """

    def __init__(self, holder: Any, read: Callable[[Any], Values], folder: pathlib.Path) -> None:
        self._holder = holder
        self._read = read
        self._folder = folder
        values = read(holder)
        self._first = {place: _shallow_copy(value) for place, value in values.items()}
        self._checksums = {place: _checksum(value) for place, value in values.items()}
        self._changed: set[Place] = set()

    def state(self) -> dict[Place, bytes]:
        state = {}
        for place, value in self._changed_values().items():
            with contextlib.suppress(TypeError, RuntimeError):  # A tensor that NumPy cannot hold.
                codec.check_types(place, "place")
                state[place] = codec.to_bytes(value)
        return state

    def restore(self, state: dict[Place, bytes]) -> None:
        """Also undoes what an earlier call did to this very object after its last save."""
        originals = (_originals.get(self._holder) or {}).get(self._folder, {})
        values = {place: _shallow_copy(value) for place, value in originals.items()}
        assign(self._holder, values | {place: codec.from_bytes(v) for place, v in state.items()})
        self._changed |= state.keys()

    def close(self) -> None:
        notes = _originals.get(self._holder) or {}
        first = {place: self._first.get(place, _ABSENT) for place in self._changed_values()}
        _originals.put(self._holder, {self._folder: first | notes.get(self._folder, {})})

    def _changed_values(self) -> Values:
        values = self._read(self._holder)
        for place in values.keys() - self._changed:
            if _checksum(values[place]) != self._checksums.get(place):
                self._changed.add(place)
        return {place: value for place, value in values.items() if place in self._changed}


def _own_attributes(holder: Any, library_class: type) -> dict[str, Any]:
    taken = _names_set_by(library_class)
    # TensorFlow's tracking keeps its own under this prefix.
    return {k: v for k, v in vars(holder).items() if k not in taken and k[:6] != "_self_"}


@functools.cache
def _names_set_by(kind: type) -> frozenset[str]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = (inspect.unwrap(getattr(member, "fset", None) or member) for member in members)
    return frozenset(
        instruction.argval
        for function in filter(inspect.isfunction, functions)
        for instruction in dis.get_instructions(function)
        if instruction.opname == "STORE_ATTR"
    )


def _checksum(value: Any) -> list[int] | None:
    """Copies no array. The pickle is only measured, and never stored or loaded."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    except RuntimeError:  # JAX has deleted an array that a step was given.
        return None
    return [zlib.crc32(pickled), *(zlib.crc32(buffer.raw()) for buffer in buffers)]


def _shallow_copy(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | set | collections.deque) else value


def _can_take(present: Any, value: Any) -> bool:
    if not (isinstance(present, np.ndarray) and isinstance(value, np.ndarray)):
        return False
    return present.flags.writeable and (present.shape, present.dtype) == (value.shape, value.dtype)
