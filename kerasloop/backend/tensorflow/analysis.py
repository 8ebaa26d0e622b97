"""The analysis of a traced step, as far as the choice of an engine depends on it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import tensorflow as tf

from kerasloop.backend.tensorflow import _tf
from kerasloop.backend.tensorflow.probing import is_probing

# XLA drops or refuses these, so the step would no longer do what it says.
_SIDE_EFFECTS = {"Assert", "CheckNumerics", "CheckNumericsV2", "Print", "PrintV2", "Timestamp"}
_PYTHON = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}
_SAMPLERS = ("Random", "TruncatedNormal", "Multinomial", "CandidateSampler", "SampleDistorted")
# With so many multiplications for each operation of the step, XLA's loop costs what it saves.
_MOST_CONVOLVED = 2_000
_FREE = {"Const", "Placeholder", "Identity", "NoOp"}


@dataclasses.dataclass
class Analysis:
    """A count of the work in a trace, and of what would keep it from XLA."""

    obstacle: str | None = None  # Why XLA cannot run the step as it is.
    stateful_random: str | None = None
    draws_numbers: bool = False  # From a seed, which XLA and the graph use differently.
    has_control_flow: bool = False
    has_barrier: bool = False
    operations: int = 0
    convolved: int = 0  # Multiplications in convolutions.
    recurrent: int = 0  # Multiplications in one turn of each loop over a sequence.

    @property
    def suits_xla_loop(self) -> bool:
        """On a CPU, XLA has its fast convolutions only outside any loop or branch."""
        return self.convolved <= _MOST_CONVOLVED * self.operations or has_accelerator()


def analyse(graph: tf.Graph) -> Analysis:
    found = Analysis()
    for operation, is_recurrent in _operations(graph, False):
        kind = operation.type
        if kind in _FREE:
            continue
        found.operations += 1
        found.has_control_flow |= kind.removeprefix("Stateless") in ("While", "If", "Case")
        found.has_barrier |= kind == "XlaOptimizationBarrier"
        if kind == "MatMul" and is_recurrent:
            found.recurrent += _multiplications(operation)
        elif "Conv" in kind and "Convert" not in kind:
            found.convolved += _convolved(operation)
        elif _samples(kind) and kind.startswith("Stateless"):
            found.draws_numbers = True
        elif is_stateful_random(kind):
            found.stateful_random = kind
            found.obstacle = f"it draws from the stateful random op {kind}"
        elif kind in _SIDE_EFFECTS or kind in _PYTHON or "Summary" in kind:
            found.obstacle = f"it has a {kind} op"
        elif any(tensor.dtype == tf.string for tensor in operation.inputs):
            found.obstacle = found.obstacle or f"its {kind} op works on strings"
    return found


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def is_stateful_random(kind: str) -> bool:
    return _samples(kind) and _tf.is_stateful(kind)


def _samples(kind: str) -> bool:
    return any(part in kind for part in _SAMPLERS)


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
