"""The callback that resets stateful recurrent layers. Pickles name this module."""

from collections.abc import Callable
from typing import Any

import keras

from kerasloop import backend
from kerasloop.updates.variables import recurrent_states


class ResetStates(keras.callbacks.Callback):
    """A callback that resets stateful RNNs at the start of each epoch.

    Each validation set starts from the zero state, and leaves training's state as it was.

    Example:

    ```python
    layers = [keras.Input((5, 4), batch_size=32), keras.layers.SimpleRNN(1, stateful=True)]
    model = kerasloop.mix_in(keras.Sequential(layers))
    model.compile("adam", "mse")
    x, y = np.ones((64, 5, 4)), np.ones((64, 1))
    model.fit_custom(x, y, shuffle=False, callbacks=[kerasloop.callbacks.ResetStates()])
    ```
    """

    def __init__(self) -> None:
        super().__init__()
        self._restore: Callable[[], None] | None = None  # Training's state, during a validation.

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._reset()

    def on_test_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._restore = backend.snapshot(recurrent_states(self.model))
        self._reset()

    def on_test_end(self, logs: dict[str, Any] | None = None) -> None:
        restore, self._restore = self._restore, None
        if restore:
            restore()

    def _reset(self) -> None:
        for state in recurrent_states(self.model):
            state.assign(keras.ops.zeros(state.shape, state.dtype))
