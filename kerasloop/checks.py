"""Errors for wrong arguments: each names the argument, what was expected and what came."""

import datetime
import numbers
import reprlib
from typing import Any


def wrong(name: str, expected: str, value: Any) -> str:
    return f"`{name}` must be {expected}. Received: {name}={reprlib.repr(value)}"


def whole(name: str, value: Any, least: int = 1) -> int:
    message = wrong(name, f"an integer of at least {least}", value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    # Floats such as `np.ceil(rows / batch_size)` and `1e6` are whole numbers too.
    if not float(value).is_integer() or value < least:
        raise ValueError(message)
    return int(float(value))


def whole_or_none(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else whole(name, value, least)


def seconds_or_none(name: str, value: Any) -> float | None:
    if value is None:
        return None
    message = wrong(name, "a positive number of seconds or a `timedelta`", value)
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    if not float(value) > 0:
        raise ValueError(message)
    return float(value)


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(wrong(name, "one of " + ", ".join(map(repr, choices)), value))


def listed(names: Any, most: int = 20) -> str:
    """Returns names as text for a message."""
    names = [repr(name) for name in names]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "none") + rest
