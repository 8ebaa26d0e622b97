"""What the trace of a step shows: the work in it, and whether XLA would miss bad data.

The graph raises an error for an index out of range, and the like. XLA takes the nearest row or
makes up a number. So an index that follows from the batch is computed again, apart from the step,
and checked. With any other, the automatic engine is the graph.
"""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasloop import _tf
from kerasloop.backend.tensorflow import is_probing
from kerasloop.updates.variables import all_optimizers
from kerasloop.utils.wrapping import wrapped

# XLA drops or refuses these, so the step would no longer do what it says.
_SIDE_EFFECTS = {"Assert", "CheckNumerics", "CheckNumericsV2", "Print", "PrintV2", "Timestamp"}
_PYTHON = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}
_SAMPLERS = ("Random", "TruncatedNormal", "Multinomial", "CandidateSampler", "SampleDistorted")
# With so many multiplications for each operation of the step, XLA's loop costs what it saves.
_MOST_CONVOLVED = 2_000
_FREE = {"Const", "Placeholder", "Identity", "NoOp"}

_DIVISIONS = {"Div", "FloorDiv", "FloorMod", "Mod", "RealDiv", "TruncateDiv", "TruncateMod"}
# These need more than a range of values: an order, a matrix that has an inverse, and so on.
_PARTICULAR = (
    *("Bincount", "CTC", "Cholesky", "CropAndResize", "DenseBincount", "Dynamic", "Eig"),
    *("HistogramFixedWidth", "InvertPermutation", "Lu", "MatrixInverse", "MatrixSolve"),
    *("MatrixTriangularSolve", "NonMaxSuppression", "ParallelDynamicStitch", "Ragged"),
    *("ResourceSparseApply", "ReverseSequence", "Segment", "SelfAdjointEig", "Sparse", "Svd"),
)

_LOOPS = {"While", "StatelessWhile"}
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_LIST_ACCESS = {"TensorListGetItem", "TensorListSetItem"}
# Name scopes. A gradient, and the update made of it, use the indices of a forward operation.
_MARK = "kerasloop_trusted"
_TRUSTED = re.compile(rf"(^|/)(gradient_tape|gradients|{_MARK})(_\d+)?/")


class Analysis:
    """A count of the work in a trace, and of what would keep it from XLA."""

    def __init__(self, graph: tf.Graph) -> None:
        self.obstacle: str | None = None  # Why XLA cannot run the step as it is.
        self.stateful_random: str | None = None
        self.is_xla_only = False  # Traced for XLA, it differs from a trace for the graph.
        self.operations = 0
        self.convolved = 0  # Multiplications in convolutions.
        self.strided = 0  # Those of them in convolutions with a stride.
        self.kinds: set[str] = set()
        self.recurrent = 0  # Multiplications in one turn of each loop over a sequence.
        for operation, is_recurrent in _operations(graph, False):
            self._add(operation, is_recurrent)
        # On a CPU, XLA has its fast convolutions only outside any loop or branch.
        is_light = self.convolved <= _MOST_CONVOLVED * self.operations
        self.suits_xla_loop = is_light or has_accelerator()

    def gains_by_fusing(self) -> bool:
        """Tells whether XLA saves more on normalizations than it loses on convolutions."""
        is_slow = any(kind.startswith(("MaxPool", "Depthwise", "Conv3D")) for kind in self.kinds)
        return "RsqrtGrad" in self.kinds and not is_slow and 2 * self.strided < self.convolved

    def _add(self, operation: tf.Operation, is_recurrent: bool) -> None:
        kind = operation.type
        self.operations += kind not in _FREE
        self.is_xla_only |= kind in _LOOPS | _BRANCHES or kind == "XlaOptimizationBarrier"
        self.kinds.add(kind)
        if kind == "MatMul" and is_recurrent:
            self.recurrent += _multiplications(operation)
        elif "Conv" in kind and "Convert" not in kind:
            self.convolved += (count := _convolved(operation))
            self.strided += count * (max(operation.node_def.attr["strides"].list.i, default=1) > 1)
        elif is_stateful_random(kind):
            self.stateful_random = kind
            self.obstacle = f"it draws from the stateful random op {kind}"
        elif kind in _SIDE_EFFECTS or kind in _PYTHON or "Summary" in kind:
            self.obstacle = f"it has a {kind} op"
        elif kind not in _FREE and any(tensor.dtype == tf.string for tensor in operation.inputs):
            self.obstacle = self.obstacle or f"its {kind} op works on strings"


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def is_stateful_random(kind: str) -> bool:
    return any(part in kind for part in _SAMPLERS) and _tf.is_stateful(kind)


def _operations(graph: tf.Graph, is_recurrent: bool) -> Iterator[tuple[tf.Operation, bool]]:
    """Yields the step's operations, at any depth, and whether each is in a loop over a sequence."""
    for operation in itertools.filterfalse(is_probing, graph.get_operations()):
        yield operation, is_recurrent
        has_lists = any(tensor.dtype == tf.variant for tensor in operation.inputs)
        for body in _tf.called_graphs(operation):
            yield from _operations(body, is_recurrent or (has_lists and "While" in operation.type))


def _multiplications(product: tf.Operation) -> int:
    shape = product.inputs[0].shape
    inner = shape[0 if product.get_attr("transpose_a") else 1] if shape.rank else None
    return _size(product.outputs[0]) * (inner or 1)


def _convolved(convolution: tf.Operation) -> int:
    """Every weight of the kernel is used once at each position of the result."""
    if convolution.type.endswith(("BackpropFilter", "BackpropFilterV2")):
        kernel, result = convolution.outputs[0], convolution.inputs[2]
    elif "BackpropInput" in convolution.type:
        kernel, result = convolution.inputs[1], convolution.inputs[2]
    else:
        kernel, result = convolution.inputs[1], convolution.outputs[0]
    channels = result.shape[-1] if result.shape.rank else None
    return _size(kernel) * _size(result) // (channels or 1)


def _size(tensor: tf.Tensor) -> int:
    """Counts a length that is not known as 1."""
    return math.prod(length or 1 for length in tensor.shape) if tensor.shape.rank else 1


# Bad data


@contextlib.contextmanager
def trusting_keras(model: keras.Model) -> Iterator[None]:
    """Marks in a trace the operations of optimizers, and the clipped buckets of some metrics."""

    def marked(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tf.name_scope(_MARK):
            return function(*args, **kwargs)

    with (
        wrapped(all_optimizers(model), "apply", marked),
        wrapped([_tf.metrics_module.target], _tf.FILL_BUCKETS, marked),
    ):
        yield


def checks_of(step: Any, batch: Sequence[tf.Tensor]) -> Iterator[tuple[str, tf.Tensor | None]]:
    """Yields the kind of each operation that could fail, and its check if there can be one."""
    copies = {inner.name: leaf for inner, leaf in zip(step.graph.inputs, batch, strict=False)}
    return _Call(step.graph, copies).checks()


class _Uncheckable(Exception):
    """The error for an operation that may refuse its input, where no range says when."""


@dataclasses.dataclass
class _Call:
    """The step's graph, or that of a loop, a branch or a function within it."""

    graph: tf.Graph
    copies: dict[str, tf.Tensor]  # Of its tensors, by name.
    caller: "_Call | None" = None
    arguments: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)  # The caller's.

    def checks(self) -> Iterator[tuple[str, tf.Tensor | None]]:
        for operation in self.graph.get_operations():
            is_trusted = is_probing(operation) or _TRUSTED.search(operation.name)
            if is_trusted or not operation.inputs:
                continue
            try:
                if (check := self._check(operation)) is not None:
                    yield operation.type, check
            except _Uncheckable:
                yield operation.type, None
            for graph, arguments in _inner_graphs(operation):
                yield from _Call(graph, {}, self, arguments).checks()

    def _check(self, operation: tf.Operation) -> tf.Tensor | None:
        first = operation.inputs[0]
        if operation.type in _LIST_ACCESS and not self._is_counter(operation.inputs[1]):
            raise _Uncheckable
        is_variable = first.dtype == tf.resource and operation.type.startswith("Resource")
        shape = self._variable_shape(first) if is_variable else first.shape
        if (precondition := _precondition(operation, shape)) is None:
            return None
        tensor, test = precondition
        if (known := tf.get_static_value(tensor)) is not None and np.all(test(known)):
            return None
        if (values := self._copy(tensor)) is None:
            raise _Uncheckable
        return tf.reduce_all(test(tf.cast(values, tf.int64)))

    def _is_counter(self, index: tf.Tensor) -> bool:
        """Tells a constant, or a variable of a loop over a sequence, which is trusted."""
        origin = _origin(index)
        is_carried = origin.op.type == "Placeholder" and origin.name not in self.arguments
        return origin.op.type == "Const" or (is_carried and self.caller is not None)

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
            yield body, {x.name: given for x, after, given in turns if _origin(after) is x}
    elif operation.type in _BRANCHES | _CALLS:
        inputs = operation.inputs[1:] if operation.type in _BRANCHES else operation.inputs
        for graph in _tf.called_graphs(operation):
            yield graph, {x.name: given for x, given in zip(graph.inputs, inputs, strict=True)}


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _precondition(operation: tf.Operation, shape: tf.TensorShape) -> tuple[Any, Any] | None:
    """Returns an integer tensor and a test of its values. `shape` is that of the first input."""
    kind, inputs = operation.type, operation.inputs
    if kind == "SparseSoftmaxCrossEntropyWithLogits":
        return inputs[1], _below(shape[-1:])
    if kind == "ScatterNd":
        return inputs[0], _below(operation.outputs[0].shape, inputs[0])
    if kind.endswith("GatherNd") or kind.startswith(("TensorScatter", "ResourceScatterNd")):
        return inputs[1], _below(shape, inputs[1])
    if kind == "Gather" or kind.startswith("ResourceScatter"):
        return inputs[1], _below(shape[:1])
    if kind in ("ResourceGather", "GatherV2"):
        axis = int(_constant(inputs[2])) if kind == "GatherV2" else operation.get_attr("batch_dims")
        return inputs[1], _below(shape[axis:][:1] if shape.rank else shape)
    if kind.startswith("UnsortedSegment"):  # It drops negative ids.
        count = int(_constant(inputs[2]))
        return inputs[1], lambda ids: ids < count
    if (kind in _DIVISIONS or kind == "Pow") and inputs[1].dtype.is_integer:
        return inputs[1], lambda values: values >= 0 if kind == "Pow" else values != 0
    if kind == "Slice" or (kind == "StridedSlice" and operation.get_attr("shrink_axis_mask")):
        _constant(inputs[1])
    elif kind.startswith(_PARTICULAR):
        raise _Uncheckable
    return None


def _below(shape: tf.TensorShape, coordinates: tf.Tensor | None = None) -> Callable[[Any], Any]:
    """Returns a test of indices into one axis, or of `coordinates` into the first few."""
    depth = 1 if coordinates is None else coordinates.shape.rank and coordinates.shape[-1]
    if not (depth and shape.rank and shape[:depth].is_fully_defined()):
        raise _Uncheckable
    lengths = np.array(shape[:depth].as_list() if depth > 1 else shape[0], np.int64)
    return lambda indices: (indices >= 0) & (indices < lengths)


def _constant(tensor: tf.Tensor) -> np.ndarray:
    if (value := tf.get_static_value(tensor)) is None:
        raise _Uncheckable
    return value
