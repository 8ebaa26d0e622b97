"""The state that a checkpoint must hold: the model's variables, and those that a step uses."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.backend.protocol import MOST_READ_ONLY_NUMBERS, Effects
from kerasloop.backend.tensorflow import _tf
from kerasloop.backend.tensorflow.analysis import is_stateful_random
from kerasloop.utils.introspection import held_by

# Not a plain assignment, which also gives a new variable its first value.
_USES = {"AssignAddVariableOp", "AssignSubVariableOp", "ReadVariableOp", "ResourceGather"}


def copies(variable: Any) -> Sequence[tf.Variable]:
    variable = variable.value if isinstance(variable, keras.Variable) else variable
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def snapshot(variables: Iterable[Any]) -> Callable[[], None]:
    values = [(copy, copy.read_value()) for variable in variables for copy in copies(variable)]

    def restore() -> None:
        for copy, value in values:
            copy.assign(value, read_value=False)

    return restore


def generator_variables(model: keras.Model) -> list[tf.Variable]:
    return [generator.state for generator in held_by(_keras.all_layers(model), tf.random.Generator)]


def extra_variables(model: keras.Model) -> dict[str, Any]:
    layers = _keras.all_layers(model)
    found = {f"attribute/{index}": v for index, v in enumerate(held_by(layers, tf.Variable))}
    if model.distribute_strategy.num_replicas_in_sync > 1:
        # Each replica has its own moving means, and Keras saves only the first one's.
        states = (weight for layer in layers for weight in _keras.never_trained_weights(layer))
        found |= {f"replica/{index}": weight for index, weight in enumerate(states)}
    return found


def effects_of_trace(graph: tf.Graph, stateful_random: str | None, known: list[Any]) -> Effects:
    read_only, used = set(map(id, _tf.read_only_inputs(graph))), _by_handle(graph.variables)
    outside = used.keys() - _by_handle(known).keys()
    effects = Effects(stateful_random, [], [], [])
    # Captures are in the order of first use, in every process. `graph.variables` is a set.
    for outer, inner in (pair for pair in graph.captures if id(pair[0]) in outside):
        variable = used[id(outer)]
        if id(inner) not in read_only:
            effects.changed.append(variable)
        elif (variable.shape.num_elements() or 0) <= MOST_READ_ONLY_NUMBERS:
            effects.read_only.append(variable)
        else:
            effects.unsaved.append(_tf.variable_name(outer))
    return effects


class EagerEffects:
    """A record of the operations of one eager step. They show handles, which cannot be saved."""

    def __init__(self) -> None:
        self._stateful_random: str | None = None
        self._handles: dict[int, tf.Tensor] = {}

    def note(self, kind: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if is_stateful_random(kind):
            self._stateful_random = kind
        elif kind in _USES:
            handle = _outside_any_trace(inputs[0])
            self._handles[id(handle)] = handle

    def effects(self, known: list[Any]) -> Effects:
        held = _by_handle(known)
        names = [_tf.variable_name(h) for key, h in self._handles.items() if key not in held]
        return Effects(self._stateful_random, [], [], names)


def _by_handle(variables: Any) -> dict[int, tf.Variable]:
    return {id(copy.handle): copy for variable in variables for copy in copies(variable)}


def _outside_any_trace(handle: tf.Tensor) -> tf.Tensor:
    """Returns the variable's own handle, of which a trace shows only a placeholder.

    An eager step may trace too, as Keras does to build a layer.
    """
    if tf.is_symbolic_tensor(handle):
        for outer, inner in handle.graph.captures:
            if inner is handle:
                return _outside_any_trace(outer)
    return handle
