"""The regularizers of the variables that a custom loss trains."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops

from kerasloop import _keras
from kerasloop.utils.wrapping import wrapped


class Regularizers:
    """The penalties of some updates' variables, which each objective holds exactly once.

    The loss may add them itself, as by `sum(self.losses)`. It then gets their values without a
    gradient, so that its logs stay as it wrote them. The gradient always comes from `added_to`.
    """

    def __init__(self, variables: Mapping[str, list[keras.Variable]]) -> None:
        self._by_update = {
            name: [(v, v.regularizer) for v in owned if v.regularizer is not None]
            for name, owned in variables.items()
        }
        self._seen: set[int] = set()  # The ids of the variables whose penalty the loss has taken.

    def watching(self) -> contextlib.ExitStack:
        """Surrounds one call of the loss, on all replicas."""
        self._seen, stack = set(), contextlib.ExitStack()
        for variable, _ in (pair for pairs in self._by_update.values() for pair in pairs):
            note = functools.partial(self._without_gradient, id(variable))
            stack.enter_context(wrapped([variable], _keras.REGULARIZER, note))
        return stack

    def added_to(self, losses: dict[str, Any]) -> dict[str, Any]:
        """Updates that were given one value still share one, and so their backward pass."""
        totals = {id(loss): loss for loss in losses.values()}
        for name, loss in losses.items():
            for variable, regularizer in self._by_update.get(name, ()):
                penalty = ops.cast(ops.sum(regularizer(variable.value)), ops.dtype(loss))
                if id(variable) in self._seen:
                    penalty = penalty - ops.stop_gradient(penalty)
                totals[id(loss)] = totals[id(loss)] + penalty
        return {name: totals[id(loss)] for name, loss in losses.items()}

    def _without_gradient(self, key: int, regularizer: Callable[[Any], Any], value: Any) -> Any:
        self._seen.add(key)
        return ops.stop_gradient(regularizer(value))
