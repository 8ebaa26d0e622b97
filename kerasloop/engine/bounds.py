"""Finding an index that is out of range before XLA uses it.

The graph raises an error for a token past the end of an embedding, or a label past the last
class. XLA takes the nearest row instead, or gives NaN, and says nothing.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from kerasloop import _keras

_LOOPS = {"While", "StatelessWhile"}
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}


def indices_in_range(step: Any, batch: Sequence[tf.Tensor]) -> tf.Tensor:
    """Computes again, apart from the step, those of its indices that follow from the batch."""
    copies = {own.name: leaf for own, leaf in zip(step.graph.inputs, batch, strict=False)}
    in_range = tf.constant(True)
    for indices, length in _Call(step.graph, copies).lookups():
        found = tf.cast(indices, tf.int64)
        in_range &= tf.reduce_all((found >= 0) & (found < length))
    return in_range


@dataclasses.dataclass
class _Call:
    """The step's graph, or that of a loop, a branch or a function within it."""

    graph: tf.Graph
    copies: dict[str, tf.Tensor]  # Of its tensors, by name.
    caller: "_Call | None" = None
    arguments: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)  # The caller's.

    def lookups(self) -> Iterator[tuple[tf.Tensor, int]]:
        """Yields copies of indices, each with the length of what they point into."""
        for operation in self.graph.get_operations():
            length = self._indexed_length(operation)
            if length and (indices := self._copy(operation.inputs[1])) is not None:
                yield indices, length
            for graph, arguments in _inner_graphs(operation):
                yield from _Call(graph, {}, self, arguments).lookups()

    def _indexed_length(self, operation: tf.Operation) -> int | None:
        if operation.type == "ResourceGather" and not operation.get_attr("batch_dims"):
            shape = self._variable_shape(operation.inputs[0])
            return shape[0] if shape else None
        if operation.type == "GatherV2" and operation.inputs[0].shape.rank:
            axis = tf.get_static_value(operation.inputs[2])
            return None if axis is None else operation.inputs[0].shape[int(axis)]
        if operation.type == "SparseSoftmaxCrossEntropyWithLogits":
            return operation.inputs[0].shape[-1]
        return None

    def _variable_shape(self, handle: tf.Tensor) -> tf.TensorShape | None:
        if self.caller:
            outer = self.arguments.get(handle.name)
            return None if outer is None else self.caller._variable_shape(outer)
        handles = [outer for outer, inner in self.graph.captures if inner is handle]
        return next((v.shape for v in self.graph.variables for h in handles if v.handle is h), None)

    def _copy(self, tensor: tf.Tensor) -> tf.Tensor | None:
        """Returns the same value in the present graph, or None if it depends on state."""
        if (operations := self._recipe(tensor)) is None:
            return None
        for operation in operations:
            inputs = [self.copies[source.name] for source in operation.inputs]
            copy = tf.compat.v1.get_default_graph().create_op(
                operation.type, inputs, attrs=dict(operation.node_def.attr)
            )
            self.copies.update(zip((t.name for t in operation.outputs), copy.outputs, strict=True))
        return self.copies[tensor.name]

    def _recipe(self, tensor: tf.Tensor) -> list[tf.Operation] | None:
        """Returns the operations that make `tensor` of those that have copies."""
        needed: set[tf.Operation] = set()
        pending = [tensor]
        while pending:
            operation = (tensor := pending.pop()).op
            if operation in needed or self._has_copy(tensor):
                continue
            calls = any(a.type.endswith(("func", "func)")) for a in operation.op_def.attr)
            if operation.op_def.is_stateful or operation.type == "Placeholder" or calls:
                return None
            needed.add(operation)
            pending.extend(operation.inputs)
        return [operation for operation in self.graph.get_operations() if operation in needed]

    def _has_copy(self, tensor: tf.Tensor) -> bool:
        name = tensor.name
        is_new_argument = name in self.arguments and name not in self.copies
        if self.caller and is_new_argument:
            copy = self.caller._copy(self.arguments[name])
            if copy is not None:
                self.copies[name] = copy
        return name in self.copies


def _inner_graphs(operation: tf.Operation) -> Iterator[tuple[tf.Graph, dict[str, tf.Tensor]]]:
    """Yields what the operation runs, with those arguments that are the same at every turn."""
    if operation.type in _LOOPS:
        for body in _keras.called_graphs(operation)[1:]:  # The first is the condition.
            turns = zip(body.inputs, body.outputs, operation.inputs, strict=True)
            yield body, {own.name: given for own, after, given in turns if _origin(after) is own}
    elif operation.type in _BRANCHES | _CALLS:
        inputs = operation.inputs[1:] if operation.type in _BRANCHES else operation.inputs
        for graph in _keras.called_graphs(operation):
            yield graph, {own.name: given for own, given in zip(graph.inputs, inputs, strict=True)}


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor
