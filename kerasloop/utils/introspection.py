"""Looking into the user's objects: their methods, what they hold, and their plain attributes."""

import collections
import contextlib
import dis
import functools
import inspect
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import keras
import numpy as np

from kerasloop.utils import codec

T = TypeVar("T")
Place = tuple[Any, ...]  # An attribute's name, and then the keys of any dicts on the way.
Values = dict[Place, Any]

_SCALARS = (bool, int, float, str, type(None), np.bool_, np.number)
_MOST_ITEMS = 64  # A longer container holds data, such as a vocabulary.
_DEPTH = 4
ABSENT = object()  # The value of an attribute that does not exist.
_uninterruptible: set[types.CodeType] = set()


def is_overridden(model: Any, method: str, below: type | None = None) -> bool:
    """Tells whether the method comes from outside Keras, kerasloop and torch's `Module`.

    With `below`, only the classes after that one in the method order count.
    """
    classes = type(model).__mro__
    if below is not None:
        classes = classes[classes.index(below) + 1 :]
    elif method in vars(model):
        return True
    return overrides_any(classes, method)


def overrides_any(classes: Iterable[type], *methods: str) -> bool:
    return any(
        vars(cls).keys() & methods
        and cls.__module__.partition(".")[0] not in ("keras", "kerasloop", "torch")
        for cls in classes
    )


def pipeline_class(model_class: type) -> type | None:
    """Returns KerasHub's base class whose `fit` preprocesses, if the model is a task."""
    for cls in reversed(model_class.__mro__):
        if cls.__module__.startswith("keras_hub.") and "preprocess_samples" in vars(cls):
            return cls
    return None


def packages_of(value: Any) -> set[str]:
    """Returns the packages that define the value's class and its bases."""
    return {cls.__module__.partition(".")[0] for cls in type(value).__mro__}


def updates_of(model: keras.Model) -> Mapping[str, Any]:
    """Returns the `Update`s by name. A model with a single optimizer has none."""
    return getattr(model.optimizer, "updates", {})


def held_by(layers: list[Any], kind: Any) -> list[Any]:
    """Returns the attributes of that kind, also within containers, in a stable order."""
    found: dict[int, Any] = {}

    def search(values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, kind):
                found[id(value)] = value
            elif isinstance(value, list | tuple | dict):
                search(value.values() if isinstance(value, dict) else value)

    for layer in layers:
        search(v for name, v in sorted(vars(layer).items()) if not name.startswith("_self_"))
    return list(found.values())


def closed_over(function: Any) -> Iterator[Any]:
    """Yields the values in a function's closure."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Its variable has no value yet.
            yield cell.cell_contents


def reachable(level: list[Any]) -> Iterator[Any]:
    """Yields these values, what those that are containers or code refer to, and so on."""
    seen: dict[int, Any] = {}
    for _ in range(_DEPTH):
        new = {id(value): value for value in level if id(value) not in seen}
        seen |= new
        yield from new.values()
        level = [part for value in new.values() for part in _parts(value)]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return list(itertools.islice(items, _MOST_ITEMS))
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__, *_parts(value.__func__)]
    if inspect.isfunction(value):
        named = _globals_of(value.__code__, value.__globals__)
        return [*closed_over(value), *named, *(value.__defaults__ or ())]
    if inspect.isgenerator(value) and (frame := value.gi_frame):
        return [*frame.f_locals.values(), *_globals_of(frame.f_code, frame.f_globals)]
    return []


def _globals_of(code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
    loads = (one for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL")
    return [namespace.get(load.argval) for load in loads]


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


def assign_plain(holder: Any, values: Values) -> None:
    """Fills containers and arrays in place, since others may hold them too."""
    for (*outer, key), value in values.items():
        entries = functools.reduce(lambda found, at: found.get(at, {}), outer, vars(holder))
        present = entries.get(key)
        if value is ABSENT:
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


def _can_take(present: Any, value: Any) -> bool:
    if not (isinstance(present, np.ndarray) and isinstance(value, np.ndarray)):
        return False
    return present.flags.writeable and (present.shape, present.dtype) == (value.shape, value.dtype)


class Notes(Generic[T]):
    """A note for each of some objects, found by identity, and dropped with its object."""

    def __init__(self) -> None:
        self._notes: dict[int, T] = {}
        self._held: dict[int, Any] = {}  # Those that allow no weak reference, such as a `map`.

    def get(self, subject: Any) -> T | None:
        return self._notes.get(id(subject))

    def pop(self, subject: Any) -> T | None:
        self._held.pop(id(subject), None)
        return self._notes.pop(id(subject), None)

    def put(self, subject: Any, note: T) -> None:
        """The note must not refer to its subject."""
        for key in list(self._held):
            if sys.getrefcount(self._held[key]) == 2:  # The dict's reference, and the argument.
                self.pop(self._held[key])
        if id(subject) not in self._notes:
            try:
                weakref.finalize(subject, self._notes.pop, id(subject), None)
            except TypeError:
                self._held[id(subject)] = subject
        self._notes[id(subject)] = note


def uninterruptible(function: Callable[..., T]) -> Callable[..., T]:
    """Marks a function that breaks the model, or loses steps, unless it runs to its end."""
    _uninterruptible.add(function.__code__)
    return function


def is_uninterruptible(frame: types.FrameType | None) -> bool:
    """Tells whether such a function is running, or a context is being entered or left."""
    while frame:
        if frame.f_code in _uninterruptible or frame.f_code.co_name in ("__enter__", "__exit__"):
            return True
        frame = frame.f_back
    return False
