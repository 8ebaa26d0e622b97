"""Tracebacks that show the user's frames alone, as those of Keras do."""

import functools
import os
import re
import sys
import types
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import keras

from kerasloop.backend import ENGINES, backend
from kerasloop.utils.checks import LIBRARIES

P = ParamSpec("P")
T = TypeVar("T")

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# The message of a failed operation lists the frames that traced it.
_LISTED_FRAME = re.compile(rf'  File "{re.escape(_PACKAGE + os.sep)}.*\n\n?')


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
        if keras.config.backend() in ENGINES:
            backend().edit_error(error, functools.partial(_LISTED_FRAME.sub, ""))
        error = error.__cause__ or error.__context__


def _user_frames(entry: types.TracebackType | None) -> types.TracebackType | None:
    kept, is_hidden = [], False
    while entry is not None:
        package = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
        # A frame of `contextlib` or of a thread pool belongs to whoever called it.
        is_hidden = package in LIBRARIES or (is_hidden and package in sys.stdlib_module_names)
        if not is_hidden:
            kept.append(entry)
        entry = entry.tb_next
    for old in reversed(kept):
        entry = types.TracebackType(entry, old.tb_frame, old.tb_lasti, old.tb_lineno)
    return entry
