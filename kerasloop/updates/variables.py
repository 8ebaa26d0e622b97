"""The variables that a step changes and Keras does not save: metrics, seeds and RNN states."""

import collections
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


def weights_by_layer(model: keras.Model) -> dict[str, list[keras.Variable]]:
    """Looks into inner models, but not into layers. A name that repeats gets its models' names."""
    paths: dict[int, tuple[str, ...]] = {}  # By the id of a layer.
    owners: dict[int, tuple[int, keras.Variable]] = {}  # A shared weight counts once.

    def visit(layer: keras.Layer, path: tuple[str, ...]) -> None:
        is_model = isinstance(layer, keras.Model)
        for weight in _keras.direct_weights(layer) if is_model else layer.weights:
            owners.setdefault(id(weight), (id(layer), weight))
            paths.setdefault(id(layer), path or (layer.name,))
        for inner in _keras.sublayers(layer, recursive=False) if is_model else ():
            visit(inner, (*path, inner.name))

    visit(model, ())
    counts = collections.Counter(path[-1] for path in paths.values())
    names: dict[int, str] = {}
    found: dict[str, list[keras.Variable]] = {}
    for key, path in paths.items():
        name = path[-1] if counts[path[-1]] == 1 else "/".join(path)
        names[key] = f"{name} ({len(found)})" if name in found else name
        found[names[key]] = []
    for key, weight in owners.values():
        found[names[key]].append(weight)
    return found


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
