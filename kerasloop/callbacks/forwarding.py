"""A callback that stands in front of another."""

from typing import Any

import keras

HOOKS = tuple(name for name in vars(keras.callbacks.Callback) if name.startswith("on_"))


class Forwarder(keras.callbacks.Callback):
    """Passes every hook on to the callback that it wraps."""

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
