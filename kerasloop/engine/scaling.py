"""Noticing a step of the user's own that forgets to scale its loss."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasloop.overrides import attributes_set
from kerasloop.variables import all_optimizers


@contextlib.contextmanager
def warning_if_unscaled(model: keras.Model) -> Iterator[None]:
    scalers = [
        o for o in all_optimizers(model) if isinstance(o, keras.optimizers.LossScaleOptimizer)
    ]
    calls: set[tuple[int, str]] = set()

    def noting(optimizer: keras.Optimizer, name: str) -> Callable[..., Any]:
        method = getattr(optimizer, name)

        def noted(*args: Any, **kwargs: Any) -> Any:
            calls.add((id(optimizer), name))
            return method(*args, **kwargs)

        return noted

    with contextlib.ExitStack() as stack:
        for scaler in scalers:
            spies = {name: noting(scaler, name) for name in ("apply", "scale_loss")}
            stack.enter_context(attributes_set(scaler, **spies))
        yield
    if any((id(s), "apply") in calls and (id(s), "scale_loss") not in calls for s in scalers):
        warnings.warn(
            "`train_step` applies gradients with a `LossScaleOptimizer`, but never calls its "
            "`scale_loss`. The optimizer divides the gradients by the scale all the same, so the "
            "model learns thousands of times too slowly. Take the gradients of "
            "`optimizer.scale_loss(loss)`, computed inside the tape.",
            stacklevel=2,
        )
