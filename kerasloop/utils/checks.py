"""Checks of arguments, and the wording of errors and warnings."""

import datetime
import numbers
import reprlib
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

LIBRARIES = ("kerasloop", "keras", "tensorflow", "jax", "torch")


def warn(message: str) -> None:
    """Issues a `UserWarning` at the innermost line of the user's code."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in LIBRARIES and package not in sys.stdlib_module_names:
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
