"""What a step reads and changes, as far as a checkpoint must know."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kerasloop import _keras
from kerasloop.engine.analysis import is_stateful_random
from kerasloop.variables import copies

# Not a plain assignment, which also gives a new variable its first value.
_USES = {"AssignAddVariableOp", "AssignSubVariableOp", "ReadVariableOp", "ResourceGather"}


@dataclasses.dataclass
class Effects:
    """The variables that one step uses, and any random operation with a state of its own."""

    stateful_random: str | None = None  # An operation that no checkpoint can rewind.
    variables: list[tf.Variable] = dataclasses.field(default_factory=list)  # Those it changes.
    read_only: list[tf.Variable] = dataclasses.field(default_factory=list)
    # An eager step shows only the handles of its variables. These are by their ids.
    handles: dict[int, tf.Tensor] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_trace(cls, graph: tf.Graph, stateful_random: str | None) -> "Effects":
        read_only = set(map(id, _keras.read_only_inputs(graph)))
        used = {id(copy.handle): copy for variable in graph.variables for copy in copies(variable)}
        # Captures are in the order of first use, in every process. `graph.variables` is a set.
        effects = cls(stateful_random)
        for outer, inner in graph.captures:
            if id(outer) in used:
                kind = effects.read_only if id(inner) in read_only else effects.variables
                kind.append(used[id(outer)])
        return effects

    def note(self, kind: str, inputs: Sequence[Any]) -> None:
        """Takes in one operation of an eager step."""
        if is_stateful_random(kind):
            self.stateful_random = kind
        elif kind in _USES:
            handle = _outside_any_trace(inputs[0])
            self.handles[id(handle)] = handle


def _outside_any_trace(handle: tf.Tensor) -> tf.Tensor:
    """Returns the variable's own handle, of which a trace shows only a placeholder.

    An eager step may trace too, as Keras does to build a layer.
    """
    if tf.is_symbolic_tensor(handle):
        for outer, inner in handle.graph.captures:
            if inner is handle:
                return _outside_any_trace(outer)
    return handle
