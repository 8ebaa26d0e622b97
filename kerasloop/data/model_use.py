"""Noticing that a source uses the model, so that it gets the weights of its own step."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.utils.introspection import reachable
from kerasloop.utils.wrapping import wrapped

_READING_METHODS = ("__call__", "__getitem__", "__iter__", "__next__")


def noting_use(model: keras.Model, note: Callable[[], None]) -> contextlib.ExitStack:
    """Returns a context that reports any call of a layer or of `predict`, and any variable read."""

    def reading_state(read: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        if name in _keras.READ_BY_LAYERS_AND_VARIABLES:
            note()
        return read(name, *args, **kwargs)

    def making(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note()
        return make(*args, **kwargs)

    stack = contextlib.ExitStack()
    stack.enter_context(wrapped([_keras.state_module.target], _keras.READ_STATE, reading_state))
    for method in ("make_predict_function", "make_test_function"):  # Their traces run no layer.
        stack.enter_context(wrapped([model], method, making))
    return stack


def refers_to_model(data: Any) -> bool:
    """Tells whether a source names a layer, a variable or an optimizer, which it may use later."""
    methods = [getattr(type(data), name, None) for name in _READING_METHODS]
    found = reachable([data, *getattr(data, "__dict__", {}).values(), *methods])
    return any(isinstance(one, keras.Layer | keras.Variable | keras.Optimizer) for one in found)
