"""The model's part of a checkpoint, apart from the file that Keras writes."""

from typing import Any

import keras
import numpy as np

from kerasloop import _keras
from kerasloop.updates.group import OptimizerGroup, build_for_indices, unwrapped, weight_indices
from kerasloop.variables import (
    GLOBAL_SEED,
    all_optimizers,
    attribute_optimizers,
    copies,
    unsaved_variables,
)


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Returns each optimizer that moves weights: a group stands for its members."""
    held = attribute_optimizers(model)
    groups = [optimizer for optimizer in held if isinstance(optimizer, OptimizerGroup)]
    members = [member for group in groups for member in group.by_name.values()]
    known = [*groups, *map(unwrapped, members)]
    return members + [optimizer for optimizer in held if unwrapped(optimizer) not in known]


def describe_model(model: keras.Model) -> dict[str, Any]:
    """Names are left out, since Keras numbers those of a model's layers across the process."""
    return {
        "model's weights": [_kind(weight) for weight in model.weights],
        "model's layers": [type(la).__name__ for la in _keras.sublayers(model) if la.weights],
        "frozen weights": [i for i, weight in enumerate(model.weights) if not weight.trainable],
        "optimizer names": list(getattr(model.optimizer, "updates", ())),
        "optimizers": [type(unwrapped(optimizer)).__name__ for optimizer in optimizers_of(model)],
        "number of replicas": model.distribute_strategy.num_replicas_in_sync,
    }


def describe_optimizer_state(model: keras.Model) -> dict[str, Any]:
    optimizers = optimizers_of(model)
    return {
        "optimizers' weights": [weight_indices(model, optimizer) for optimizer in optimizers],
        "optimizers' state": [_kind(v) for optimizer in optimizers for v in optimizer.variables],
    }


def build_optimizers(model: keras.Model, saved_description: dict[str, Any]) -> None:
    """Keras would skip an optimizer that is not built, with only a warning."""
    saved = saved_description["optimizers' weights"]
    for optimizer, indices in zip(optimizers_of(model), saved, strict=True):
        if indices:
            build_for_indices(model, optimizer, indices)


def read_altered_weights(model: keras.Model) -> dict[int, np.ndarray]:
    """Returns, by index, the weights that Keras's file does not hold as they are.

    A layer with LoRA, for one, saves its kernel with the factors merged in, and loads them as 0.
    """
    altered: set[int] = set()
    for layer in [model, *_keras.sublayers(model)]:
        if own := set(map(id, _keras.own_weights(layer))):
            written: dict[str, Any] = {}
            layer.save_own_variables(written)
            altered |= own - set(map(id, written.values()))
    return {i: weight.numpy() for i, weight in enumerate(model.weights) if id(weight) in altered}


def assign_weights(model: keras.Model, values: dict[int, np.ndarray]) -> None:
    weights = model.weights
    for index, value in values.items():
        weights[index].assign(value)


def known_handles(model: keras.Model) -> set[int]:
    """Returns the ids of the handles of all the variables that the model leads to."""
    of_optimizers = [v for optimizer in all_optimizers(model) for v in optimizer.variables]
    known = [*model.weights, *of_optimizers, *unsaved_variables(model).values()]
    return {id(copy.handle) for variable in known for copy in copies(variable)}


def read_variables(model: keras.Model, changed: list[Any]) -> dict[str, list[np.ndarray]]:
    variables = _variables(model, changed).items()
    return {key: [np.asarray(copy) for copy in copies(variable)] for key, variable in variables}


def assign_variables(
    model: keras.Model, changed: list[Any], saved: dict[str, list[np.ndarray]]
) -> None:
    if f"seed/{GLOBAL_SEED}" in saved:
        with _keras.scope_of(model):
            _keras.global_seed_generator()
    for key, variable in _variables(model, changed).items():
        for copy, value in zip(copies(variable), saved.get(key, ()), strict=False):
            copy.assign(value)


def _variables(model: keras.Model, changed: list[Any]) -> dict[str, Any]:
    """Adds those that the step has `changed` outside the model, as in a loss or a closure."""
    known = known_handles(model)
    outside = (variable for variable in changed if id(variable.handle) not in known)
    return unsaved_variables(model) | {f"outside/{i}": v for i, v in enumerate(outside)}


def _kind(variable: keras.Variable) -> str:
    return f"{variable.dtype}{list(variable.shape)}"
