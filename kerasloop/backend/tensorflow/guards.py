"""Guards that find bad data before XLA uses it, so that the graph can raise its error.

An operation's precondition is proven from the trace, or checked on each batch. If neither can be
done, the automatic engine is the graph.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasloop.backend.tensorflow import _tf
from kerasloop.backend.tensorflow.preconditions import Range, Uncheckable, precondition_of, range_of
from kerasloop.backend.tensorflow.probing import is_probing
from kerasloop.updates.optimizers import all_optimizers
from kerasloop.utils.wrapping import wrapped

_LOOPS = {"While", "StatelessWhile"}
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_LIST_ACCESS = {"TensorListGetItem", "TensorListSetItem"}
# Name scopes. A gradient, and the update made of it, use the indices of a forward operation.
_UPDATE = "kerasloop_update"
_TRUSTED = {"gradient_tape", "gradients", _UPDATE}


def trusting_optimizers(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Marks the operations that optimizers add to a trace."""

    def marked(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tf.name_scope(_UPDATE):
            return apply(*args, **kwargs)

    return wrapped(all_optimizers(model), "apply", marked)


def is_good_batch(step: Any, batch: Sequence[tf.Tensor]) -> tf.Tensor:
    """Computes again, apart from the step, the values that follow from the batch, and checks."""
    good = tf.constant(True)
    for _, check in _checks(step, batch):
        good = good if check is None else good & check
    return good


def unchecked_operation(step: Any, specs: Sequence[tf.TensorSpec]) -> str | None:
    """Returns the kind of an operation whose bad input `is_good_batch` would miss."""
    with _tf.scratch_graph():
        batch = [tf.raw_ops.Placeholder(dtype=spec.dtype, shape=spec.shape) for spec in specs]
        return next((kind for kind, check in _checks(step, batch) if check is None), None)


def _checks(step: Any, batch: Sequence[tf.Tensor]) -> Iterator[tuple[str, tf.Tensor | None]]:
    copies = {inner.name: leaf for inner, leaf in zip(step.graph.inputs, batch, strict=False)}
    return _Call(step.graph, copies).checks()


@dataclasses.dataclass
class _Call:
    """The step's graph, or that of a loop, a branch or a function within it."""

    graph: tf.Graph
    copies: dict[str, tf.Tensor]  # Of its tensors, by name.
    caller: "_Call | None" = None
    arguments: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)  # The caller's.
    ranges: dict[str, Range] = dataclasses.field(default_factory=dict)

    def checks(self) -> Iterator[tuple[str, tf.Tensor | None]]:
        """Yields the kind of each operation that could fail, and its check if there can be one."""
        for operation in self.graph.get_operations():
            is_trusted = is_probing(operation) or _TRUSTED.intersection(operation.name.split("/"))
            if is_trusted or not operation.inputs:
                continue
            try:
                if (check := self._check(operation)) is not None:
                    yield operation.type, check
            except Uncheckable:
                yield operation.type, None
            for graph, arguments in _inner_graphs(operation):
                yield from _Call(graph, {}, self, arguments).checks()

    def _check(self, operation: tf.Operation) -> tf.Tensor | None:
        first = operation.inputs[0]
        if operation.type in _LIST_ACCESS and not self._is_counter(operation.inputs[1]):
            raise Uncheckable
        is_variable = first.dtype == tf.resource and operation.type.startswith("Resource")
        shape = self._variable_shape(first) if is_variable else first.shape
        precondition = precondition_of(operation, shape)
        if precondition is None or precondition.is_met_by_range(*self._range(precondition.tensor)):
            return None
        if (values := self._copy(precondition.tensor)) is None:
            raise Uncheckable
        return precondition.is_met_by(values)

    def _is_counter(self, index: tf.Tensor) -> bool:
        """Tells a constant, or a variable of a loop over a sequence, which is trusted."""
        origin = _origin(index)
        is_carried = origin.op.type == "Placeholder" and origin.name not in self.arguments
        return origin.op.type == "Const" or (is_carried and self.caller is not None)

    def _range(self, tensor: tf.Tensor) -> Range:
        if self.caller and tensor.name in self.arguments:
            return self.caller._range(self.arguments[tensor.name])
        if tensor.name not in self.ranges:
            self.ranges[tensor.name] = range_of(tensor, self._range)
        return self.ranges[tensor.name]

    def _variable_shape(self, handle: tf.Tensor) -> tf.TensorShape:
        unknown = tf.TensorShape(None)
        if self.caller:
            outer = self.arguments.get(handle.name)
            return unknown if outer is None else self.caller._variable_shape(outer)
        handles = [outer for outer, inner in self.graph.captures if inner is handle]
        shapes = (v.shape for v in self.graph.variables for h in handles if v.handle is h)
        return next(shapes, unknown)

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
        for body in _tf.called_graphs(operation)[1:]:  # The first is the condition.
            turns = zip(body.inputs, body.outputs, operation.inputs, strict=True)
            yield (
                body,
                {inner.name: given for inner, after, given in turns if _origin(after) is inner},
            )
    elif operation.type in _BRANCHES | _CALLS:
        inputs = operation.inputs[1:] if operation.type in _BRANCHES else operation.inputs
        for graph in _tf.called_graphs(operation):
            yield (
                graph,
                {inner.name: given for inner, given in zip(graph.inputs, inputs, strict=True)},
            )


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor
