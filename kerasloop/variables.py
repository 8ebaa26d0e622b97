"""The variables of a model that are not weights, and so are in no file that Keras saves."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras

GLOBAL_SEED = "global"


def all_metrics(model: keras.Model) -> list[keras.Metric]:
    """Returns the model's metrics, and those inside the one that `compile` made."""
    compiled = _keras.compiled_metrics(model)
    return [*model.metrics, *(compiled.metrics if compiled else [])]


def metric_variables(model: keras.Model) -> dict[str, keras.Variable]:
    found: dict[str, keras.Variable] = {}
    for metric in [*model.metrics, *model._update_trackers()]:
        for index, variable in enumerate(metric.variables):
            key = f"{metric.name}/{index}"
            while found.setdefault(key, variable) is not variable:  # Names may repeat.
                key += "+"
    return found


def seed_variables(model: keras.Model) -> dict[str, Any]:
    weights = {id(weight) for weight in model.weights}
    seeds = [variable for variable in model.variables if id(variable) not in weights]
    seeds += [held.state for held in _attributes(model, tf.random.Generator)]
    found = {str(index): variable for index, variable in enumerate(seeds)}
    # A KerasHub task keeps this layer out of Keras's sight.
    if isinstance(preprocessor := vars(model).get("_preprocessor"), keras.Layer):
        known = {*weights, *map(id, [*seeds, *preprocessor.weights])}
        hidden = (variable for variable in preprocessor.variables if id(variable) not in known)
        found |= {f"preprocessor/{index}": variable for index, variable in enumerate(hidden)}
    if (generator := _keras.existing_global_seed_generator()) is not None:
        found[GLOBAL_SEED] = generator.state
    return found


def recurrent_states(model: keras.Model) -> list[keras.Variable]:
    stateful = (layer for layer in _keras.sublayers(model) if getattr(layer, "stateful", False))
    states = keras.tree.flatten([getattr(layer, "states", None) for layer in stateful])
    return [state for state in states if isinstance(state, keras.Variable)]


def unsaved_variables(model: keras.Model) -> dict[str, Any]:
    groups: dict[str, dict[Any, Any]] = {
        "metric": metric_variables(model),
        "seed": seed_variables(model),
        "recurrent": dict(enumerate(recurrent_states(model))),
        "attribute": dict(enumerate(_attributes(model, tf.Variable))),
    }
    if model.distribute_strategy.num_replicas_in_sync > 1:
        # Each replica has its own moving means, and Keras saves only the first one's.
        layers = [model, *_keras.sublayers(model)]
        states = (weight for layer in layers for weight in _keras.never_trained_weights(layer))
        groups["replica"] = dict(enumerate(states))
    return {f"{kind}/{key}": v for kind, group in groups.items() for key, v in group.items()}


def attribute_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Returns the optimizers that the model or its layers hold, `model.optimizer` among them."""
    return _attributes(model, keras.Optimizer)


def all_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Returns those, and the members of a dict of optimizers, each once."""
    held = attribute_optimizers(model)
    members = [member for group in held for member in getattr(group, "by_name", {}).values()]
    return list(dict.fromkeys(held + members))


def _attributes(model: keras.Model, kind: type) -> list[Any]:
    found: dict[int, Any] = {}

    def search(values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, kind):
                found[id(value)] = value
            elif isinstance(value, list | tuple | dict):
                search(value.values() if isinstance(value, dict) else value)

    for layer in [model, *_keras.sublayers(model)]:
        search(
            value for name, value in sorted(vars(layer).items()) if not name.startswith("_self_")
        )
    return list(found.values())


def copies(variable: Any) -> tuple[tf.Variable, ...]:
    """Returns the copy of each local replica. Metrics and RNN states differ among them."""
    variable = variable.value if isinstance(variable, keras.Variable) else variable
    distributed = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable.values) if distributed else (variable,)


def snapshot(variables: Iterable[Any]) -> list[tuple[tf.Variable, tf.Tensor]]:
    return [(copy, copy.read_value()) for variable in variables for copy in copies(variable)]


def restore(values: list[tuple[tf.Variable, tf.Tensor]]) -> None:
    for copy, value in values:
        copy.assign(value, read_value=False)


@contextlib.contextmanager
def preserved(variables: Iterable[Any]) -> Iterator[None]:
    before = snapshot(variables)
    try:
        yield
    finally:
        restore(before)


@contextlib.contextmanager
def training_undisturbed(model: keras.Model) -> Iterator[None]:
    """Lets an evaluation use the metrics and the seeds, and then gives them back."""
    with preserved([*metric_variables(model).values(), *seed_variables(model).values()]):
        try:
            yield
        finally:
            model.reset_metrics()  # For those that the evaluation made.
