"""Stateless scopes in which ordinary, stateful code can run."""

from collections.abc import Iterable
from typing import Any

import keras


class Scope(keras.StatelessScope):
    """A scope that starts from the present values, and keeps to itself what is assigned in it.

    Keras's own scope hides the values of one around it, gives a regularizer None for a variable
    that is not mapped, and by default drops what `add_loss` adds.
    """

    def __init__(self, mapping: Iterable[tuple[keras.Variable, Any]] = ()) -> None:
        super().__init__(list(mapping), collect_losses=True)
        self.assigned: dict[int, keras.Variable] = {}

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        super().add_update(update)
        self.assigned[id(update[0])] = update[0]

    def get_current_value(self, variable: keras.Variable) -> Any:
        value = super().get_current_value(variable)
        return self.inherited_value(variable) if value is None else value

    def inherited_value(self, variable: keras.Variable) -> Any:
        outer = self.original_scope
        if outer is not None and (value := outer.get_current_value(variable)) is not None:
            return value
        with keras.StatelessScope(initialize_variables=False):
            return variable.value

    def assigned_values(self) -> list[Any]:
        return list(map(self.get_current_value, self.assigned.values()))


class GradientScope(Scope):
    """A scope for code that is differentiated, where an assignment acts as it does on TensorFlow.

    No gradient flows into an assigned value. Whatever reads the variable afterwards sends its
    gradient to the variable itself.
    """

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        variable, value = update[0], keras.ops.stop_gradient(update[1])
        if variable.trainable and keras.backend.is_float_dtype(variable.dtype):
            before = self.get_current_value(variable)
            value = value + (before - keras.ops.stop_gradient(before))
        super().add_update((variable, value))
