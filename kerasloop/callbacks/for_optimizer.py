"""The callback that shows another one optimizer of several. Pickles name this module."""

from typing import Any

import keras

from kerasloop.callbacks.wrappers import Forwarder, ModelView
from kerasloop.updates.variables import RATE
from kerasloop.utils.checks import error_message, listed


class ForOptimizer(Forwarder):
    """A callback that runs another as if the model had just one of its optimizers.

    The rate that the callback logs appears as `learning_rate_<name>`.

    Args:
        name: A key of the dict that was passed to `compile(optimizer=...)`.
        callback: The callback, which sees that optimizer as `model.optimizer`.

    Example:

    ```python
    model = kerasloop.mix_in(keras.Sequential([keras.layers.Dense(1, name="head")]))
    model.compile({"head": "adam"}, "mse")
    plateau = kerasloop.callbacks.ForOptimizer("head", keras.callbacks.ReduceLROnPlateau("loss"))
    model.fit_custom(np.ones((64, 4)), np.ones((64, 1)), callbacks=[plateau])
    ```
    """

    def __init__(self, name: str, callback: keras.callbacks.Callback) -> None:
        if not isinstance(callback, keras.callbacks.Callback):
            raise TypeError(error_message("callback", "a Keras callback", callback))
        super().__init__(callback)
        self.name = name

    def set_model(self, model: keras.Model) -> None:
        optimizers = getattr(model, "optimizers", {})
        if self.name not in optimizers:
            expected = f"one of the model's optimizers, {listed(optimizers)}"
            raise ValueError(error_message("name", expected, self.name))
        super().set_model(model)
        self.callback.set_model(ModelView(model, optimizer=lambda: model.optimizers[self.name]))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        logs = {} if logs is None else logs
        had_rate = RATE in logs
        self.forward("on_epoch_end", epoch, logs)
        if RATE in logs and not had_rate:
            logs[f"{RATE}_{self.name}"] = logs.pop(RATE)
