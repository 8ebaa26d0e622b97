"""The variables that a step changes and Keras does not save: metrics, seeds and RNN states."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.backend import backend

GLOBAL_SEED = "global"


def metric_variables(metrics: list[keras.Metric]) -> dict[str, keras.Variable]:
    found: dict[str, keras.Variable] = {}
    for metric in metrics:
        for index, variable in enumerate(metric.variables):
            key = f"{metric.name}/{index}"
            while found.setdefault(key, variable) is not variable:  # Names may repeat.
                key += "+"
    return found


def seed_variables(model: keras.Model) -> dict[str, Any]:
    weights = {id(weight) for weight in model.weights}
    seeds = [variable for variable in model.variables if id(variable) not in weights]
    seeds += backend().generator_variables(model)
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


def step_variables(model: keras.Model, metrics: list[keras.Metric]) -> dict[str, Any]:
    """Returns all of them, by their keys in a checkpoint."""
    groups: dict[str, dict[Any, Any]] = {
        "metric": metric_variables(metrics),
        "seed": seed_variables(model),
        "recurrent": dict(enumerate(recurrent_states(model))),
    }
    found = {f"{kind}/{key}": v for kind, group in groups.items() for key, v in group.items()}
    return found | backend().extra_variables(model)


@contextlib.contextmanager
def preserved(variables: Iterable[Any]) -> Iterator[None]:
    restore = backend().snapshot(variables)
    try:
        yield
    finally:
        restore()
