"""The code that no signal may break into."""

import types
from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable)

_marked: set[types.CodeType] = set()


def uninterruptible(function: F) -> F:
    """Marks a function that breaks the model, or loses steps, unless it runs to its end."""
    _marked.add(function.__code__)
    return function


def is_uninterruptible(frame: types.FrameType | None) -> bool:
    """Tells whether such a function is running, or a context is being entered or left."""
    while frame:
        if frame.f_code in _marked or frame.f_code.co_name in ("__enter__", "__exit__"):
            return True
        frame = frame.f_back
    return False
