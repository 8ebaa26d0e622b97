"""Showing a callback one optimizer of several."""

from typing import Any

import keras

from kerasloop.callbacks.forwarding import Forwarder
from kerasloop.checks import listed, wrong

_RATE = "learning_rate"


class ForOptimizer(Forwarder):
    """Runs a callback as if the model had just one of its optimizers.

    The rate that the callback logs appears as `learning_rate_<name>`.

    Example:

    ```python
    ForOptimizer("head", keras.callbacks.ReduceLROnPlateau())
    ```

    Args:
        name: A key of the dict that was passed to `compile(optimizer=...)`.
        callback: The callback, which sees that optimizer as `model.optimizer`.
    """

    def __init__(self, name: str, callback: keras.callbacks.Callback) -> None:
        if not isinstance(callback, keras.callbacks.Callback):
            raise TypeError(wrong("callback", "a Keras callback", callback))
        super().__init__(callback)
        self.name = name

    def set_model(self, model: keras.Model) -> None:
        optimizers = getattr(model, "optimizers", {})
        if self.name not in optimizers:
            expected = f"one of the model's optimizers, {listed(optimizers)}"
            raise ValueError(wrong("name", expected, self.name))
        super().set_model(model)
        self.callback.set_model(_ModelView(model, self.name))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        logs = {} if logs is None else logs
        had_rate = _RATE in logs
        self.forward("on_epoch_end", epoch, logs)
        if _RATE in logs and not had_rate:
            logs[f"{_RATE}_{self.name}"] = logs.pop(_RATE)


class _ModelView:
    def __init__(self, model: keras.Model, name: str) -> None:
        vars(self).update(_viewed=model, _optimizer_name=name)

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            return self._viewed.optimizers[self._optimizer_name]
        return getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._viewed(*args, **kwargs)
