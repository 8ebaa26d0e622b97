"""The objects that a callback can reach."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import keras

from kerasloop.callbacks.forwarding import HOOKS
from kerasloop.overrides import closed_over

_DEPTH = 4
_MOST_ITEMS = 100  # A longer container holds data, not sources.


def referenced_by(callback: keras.callbacks.Callback) -> Iterator[Any]:
    """Yields its attributes, what its hooks name, and what those hold in turn."""
    seen: dict[int, Any] = {}
    level = [*vars(callback).values(), *(getattr(callback, hook, None) for hook in HOOKS)]
    for _ in range(_DEPTH):
        new = {id(value): value for value in level if id(value) not in seen}
        seen |= new
        yield from new.values()
        level = [part for value in new.values() for part in _parts(value)]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        return [
            *itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        ]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.isfunction(function := value.__func__ if inspect.ismethod(value) else value):
        named = [function.__globals__.get(name) for name in function.__code__.co_names]
        return [*closed_over(function), *named, *(function.__defaults__ or ())]
    return []
