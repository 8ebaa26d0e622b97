"""A model's optimizers: those inside them, what each was built for, and their loss scales."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.backend import backend
from kerasloop.utils.checks import warn
from kerasloop.utils.introspection import held_by
from kerasloop.utils.wrapping import wrapped

RATE = "learning_rate"


def attribute_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Returns the optimizers that the model or its layers hold, `model.optimizer` among them."""
    return held_by(_keras.all_layers(model), keras.Optimizer)


def all_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Returns those, and the members of a dict of optimizers, each once."""
    held = attribute_optimizers(model)
    members = [member for group in held for member in getattr(group, "by_name", {}).values()]
    return list(dict.fromkeys(held + members))


def weights_and_optimizer_state(model: keras.Model) -> list[keras.Variable]:
    return [*model.weights, *(v for one in attribute_optimizers(model) for v in one.variables)]


def untracked_variables(model: keras.Model) -> list[keras.Variable]:
    """Returns the variables that optimizers hold and do not list: Nadam's, inside a loss scaler."""
    inner = [member for optimizer in all_optimizers(model) for member in members(optimizer)]
    known = set(map(id, weights_and_optimizer_state(model)))
    held = (value for one in inner for _, value in sorted(vars(unwrapped(one)).items()))
    found = {id(value): value for value in held if isinstance(value, keras.Variable)}
    return [variable for key, variable in found.items() if key not in known]


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def has_members(optimizer: keras.Optimizer) -> bool:
    """Tells whether the optimizer holds several: a group, or Keras's `MultiOptimizer`."""
    return hasattr(unwrapped(optimizer), "optimizers")


def members(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers of a group, or the single one, without any loss scaler."""
    optimizer = unwrapped(optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def by_rate_key(optimizer: keras.Optimizer, key: str = RATE) -> dict[str, keras.Optimizer]:
    """Returns the members, each under the key that Keras's callbacks log its rate with."""
    is_group = has_members(optimizer)
    return {key + f"_{one.name}" * is_group: one for one in members(optimizer)}


def learning_rates(optimizer: keras.Optimizer) -> dict[str, float]:
    to_numpy = keras.ops.convert_to_numpy
    return {key: float(to_numpy(one.learning_rate)) for key, one in by_rate_key(optimizer).items()}


def weight_indices(model: keras.Model, optimizer: keras.Optimizer) -> list[int] | None:
    """Returns which weights the optimizer was built for, if they are all the model's."""
    indices = {id(weight): index for index, weight in enumerate(model.weights)}
    found = [indices.get(id(variable), -1) for variable in _keras.trained_variables(optimizer)]
    return found if found and -1 not in found else None


def build_for_indices(model: keras.Model, optimizer: keras.Optimizer, indices: Any) -> None:
    if not optimizer.built:
        weights = model.weights
        with backend().outside_step(model):
            optimizer.build([weights[index] for index in indices])


@contextlib.contextmanager
def warning_if_unscaled(optimizers: list[keras.Optimizer]) -> Iterator[None]:
    scalers = [one for one in optimizers if isinstance(one, keras.optimizers.LossScaleOptimizer)]
    called: list[Callable[..., Any]] = []

    def noted(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        called.append(method)
        return method(*args, **kwargs)

    apply_name = "stateless_apply" if backend().IS_STATELESS else "apply"
    methods = [(getattr(scaler, apply_name), scaler.scale_loss) for scaler in scalers]
    with wrapped(scalers, apply_name, noted), wrapped(scalers, "scale_loss", noted):
        yield
    if any(apply in called and scale_loss not in called for apply, scale_loss in methods):
        warn(
            "`train_step` applies gradients with a `LossScaleOptimizer`, but never calls its "
            "`scale_loss`. The optimizer divides the gradients by the scale all the same, so the "
            "model learns thousands of times too slowly. Take the gradients of "
            "`optimizer.scale_loss(loss)`, computed where the loss is."
        )
