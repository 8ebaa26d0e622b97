"""Checks of arguments, the wording of errors and warnings, and tracebacks that users can read."""

import datetime
import functools
import numbers
import os
import re
import reprlib
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

import keras

P = ParamSpec("P")
T = TypeVar("T")

_LIBRARIES = ("kerasloop", "keras", "tensorflow", "jax", "torch")

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# The message of a failed operation lists the frames that traced it.
_LISTED_FRAME = re.compile(rf'  File "{re.escape(_PACKAGE + os.sep)}.*\n\n?')


def warn(message: str) -> None:
    """Issues a `UserWarning` at the innermost line of the user's code."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _LIBRARIES and package not in sys.stdlib_module_names:
            break
        level += 1
    warnings.warn(message, stacklevel=level)


def error_message(name: str, expected: str, value: Any) -> str:
    return f"`{name}` must be {expected}. Received: {name}={reprlib.repr(value)}"


def check_int(name: str, value: Any, least: int = 1) -> int:
    message = error_message(name, f"an integer of at least {least}", value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    # Floats such as `np.ceil(rows / batch_size)` and `1e6` are whole numbers too.
    if not float(value).is_integer() or value < least:
        raise ValueError(message)
    return int(float(value))


def check_optional_int(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else check_int(name, value, least)


def check_seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    message = error_message(name, "a positive number of seconds or a `timedelta`", value)
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    if not float(value) > 0:
        raise ValueError(message)
    return float(value)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(error_message(name, "one of " + ", ".join(map(repr, choices)), value))


def check_keys(argument: str, names: Iterable[Any]) -> None:
    if bad := [key for key in names if not (isinstance(key, str) and key and key.isprintable())]:
        raise ValueError(
            f"The names in `{argument}` must be printable strings. Received: {listed(bad)}"
        )


def by_name(
    argument: str, value: Any, names: Any, what: str, check: Callable[..., Any], default: Any = None
) -> dict[Any, Any]:
    """Returns a checked value for each name, from an argument that is one value or a dict."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, check(argument, value))
    if unknown := [name for name in value if name is None or name not in names]:
        raise ValueError(
            f"The keys of `{argument}` must name {what}: {listed(filter(None, names))}. "
            f"Received: {listed(unknown)}"
        )
    return {name: check(f"{argument}[{name!r}]", value.get(name, default)) for name in names}


def listed(names: Any, most: int = 20) -> str:
    """Returns names as text for a message."""
    names = [repr(name) for name in names]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "none") + rest


def filter_traceback(function: Callable[P, T]) -> Callable[P, T]:
    """Hides the libraries' frames in errors, until `keras.config.disable_traceback_filtering()`."""

    @functools.wraps(function)
    def filtered(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if keras.config.is_traceback_filtering_enabled():
                _filter_chain(error)
            raise

    return filtered


def _filter_chain(error: BaseException | None) -> None:
    """Keras drops an error's cause. Here it stays, since it is often the user's own error."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__ = _user_frames(error.__traceback__)
        if type(error).__module__.startswith("tensorflow.") and "_message" in vars(error):
            vars(error)["_message"] = _LISTED_FRAME.sub("", vars(error)["_message"])
        error = error.__cause__ or error.__context__


def _user_frames(entry: types.TracebackType | None) -> types.TracebackType | None:
    kept, is_hidden = [], False
    while entry is not None:
        package = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
        # A frame of `contextlib` or of a thread pool belongs to whoever called it.
        is_hidden = package in _LIBRARIES or (is_hidden and package in sys.stdlib_module_names)
        if not is_hidden:
            kept.append(entry)
        entry = entry.tb_next
    for old in reversed(kept):
        entry = types.TracebackType(entry, old.tb_frame, old.tb_lasti, old.tb_lineno)
    return entry
