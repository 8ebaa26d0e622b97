"""`Update`: what one optimizer moves, on which loss, and how often. Pickles name this module."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from kerasloop.utils.checks import check_choice, check_int, error_message

# The fields of an update that hold a function, and its arguments after the model.
FUNCTIONS = {"loss": ("data", "training"), "after": (), "when": ("data",)}


@dataclasses.dataclass(eq=False)
class Update:
    """One optimizer's part in a training step.

    Pass one, or a dict of them, to `compile(optimizer=...)`. Updates run in the dict's order, and
    each sees the weights that the one before left. Neighbours with the same `loss` and `repeat`
    share one call of the loss, and all their gradients are taken before any is applied.

    Args:
        optimizer: A Keras optimizer, or its name.
        variables: A layer, a variable, the name of a layer or of an attribute, or a list of
            these. Defaults to the attribute or layer, at any depth, that is named like the key.
            The key `"default"` takes every trainable variable that no other key claims.
        loss: A method of the model, its name, or a function that takes the model first. It is
            called with `(data, training)` and returns the batch's mean loss, or a dict. There the
            update's loss is the entry of its name, or else `"loss"`. `"count"` is what the mean
            divides by, such as the tokens, and other entries are only logged. The regularizers
            of the update's variables are added, once. Defaults to the compiled loss.
        every: Run on steps 0, `every`, 2 * `every`, ..., counted from `compile`.
        repeat: Run so many times on the step's batch.
        after: A method of the model, its name, or a function of the model. It runs inside the
            step each time that this optimizer has moved its weights, and may assign to the
            model's variables: to move a teacher or a target network, or to clip weights.
        validate: Whether `test_step` calls the loss. If it calls none, it uses the compiled loss
            and metrics.
        when: A method of the model, its name, or a function `(model, data)`. The update runs, and
            its own loss is validated, only on batches for which it returns true.

    Example:

    ```python
    def error(model, data, training):
        return keras.ops.mean(abs(model(data[0], training=training) - data[1]))

    model = kerasloop.mix_in(keras.Sequential([keras.layers.Dense(1)]))
    model.compile(kerasloop.Update("adam", loss=error, repeat=2))
    model.fit_custom(np.ones((64, 4)), np.ones((64, 1)))
    ```
    """

    optimizer: keras.Optimizer | str
    variables: Any = None
    loss: Callable[..., Any] | str | None = None
    every: int = 1
    repeat: int = 1
    after: Callable[..., Any] | str | None = None
    validate: bool = True
    _: dataclasses.KW_ONLY
    when: Callable[..., Any] | str | None = None

    def __post_init__(self) -> None:
        message = error_message("optimizer", "a Keras optimizer or its name", self.optimizer)
        try:
            self.optimizer = keras.optimizers.get(self.optimizer)
        except ValueError:
            raise ValueError(message) from None
        if self.optimizer is None:
            raise TypeError(message)
        for field, arguments in FUNCTIONS.items():
            given = getattr(self, field)
            is_function = callable(given) and not isinstance(given, keras.Loss)
            if not (is_function or isinstance(given, str | None)):
                names = ", ".join(["model", *arguments])
                expected = f"a method of the model, its name, or a function `({names})`"
                raise TypeError(error_message(field, expected, given))
        check_choice("validate", self.validate, (True, False))
        self.validate = bool(self.validate)
        self.every = check_int("every", self.every)
        self.repeat = check_int("repeat", self.repeat)
