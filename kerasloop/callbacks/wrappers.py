"""Wrappers that stand in front of a callback, or of the model that a callback sees."""

from collections.abc import Callable
from typing import Any

import keras

HOOKS = tuple(name for name in vars(keras.callbacks.Callback) if name.startswith("on_"))


class Forwarder(keras.callbacks.Callback):
    """A callback that passes every hook on to the one that it wraps."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        super().__init__()
        self.callback = callback

    def __init_subclass__(cls) -> None:
        """Sends each hook that the subclass does not define through its `forward`."""
        for name in HOOKS:
            if getattr(cls, name) is getattr(keras.callbacks.Callback, name):
                setattr(cls, name, _forwarding(name))

    def forward(self, hook: str, *args: Any, **kwargs: Any) -> None:
        # Looked up at each call, since some callbacks rebind their hooks as they run.
        getattr(self.callback, hook)(*args, **kwargs)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        self.callback.set_params(params)

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self.callback.set_model(model)


def _forwarding(name: str) -> Any:
    def hook(self: Forwarder, *args: Any, **kwargs: Any) -> None:
        self.forward(name, *args, **kwargs)

    return hook


def innermost(callback: keras.callbacks.Callback) -> keras.callbacks.Callback:
    while isinstance(callback, Forwarder):
        callback = callback.callback
    return callback


class ModelView:
    """A model with some attributes replaced. Each of those is read from its function."""

    def __init__(self, model: keras.Model, **getters: Callable[[], Any]) -> None:
        vars(self).update(_viewed=model, _getters=getters)

    def __getattr__(self, name: str) -> Any:
        return self._getters[name]() if name in self._getters else getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._viewed(*args, **kwargs)
