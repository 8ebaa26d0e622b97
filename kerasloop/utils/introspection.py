"""Looking into the user's objects: which methods they override, and what they hold."""

import contextlib
import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

_DEPTH = 4
_MOST_ITEMS = 100  # A longer container holds data, not sources.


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


def is_task(model: Any) -> bool:
    return pipeline_class(type(model)) is not None


def attributes(layer: Any) -> dict[str, Any]:
    """Returns a layer's attributes. Torch keeps those that are layers in a dict of their own."""
    return vars(layer) | vars(layer).get("_modules", {})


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
