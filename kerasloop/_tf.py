"""The private names of TensorFlow, and of Keras's trainer for it, that kerasloop relies on."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from kerasloop.utils.wrapping import Private, attribute, caller, getter, wrapped

_FRAMEWORK = "tensorflow.python.framework"
_gradient_function = Private(f"{_FRAMEWORK}.ops:get_gradient_function")
_op_definition = Private(f"{_FRAMEWORK}.op_def_registry:get")
_add_op_callback = Private(f"{_FRAMEWORK}.op_callbacks:add_op_callback")
_remove_op_callback = Private(f"{_FRAMEWORK}.op_callbacks:remove_op_callback")
_read_only_indices = Private(
    f"{_FRAMEWORK}.auto_control_deps_utils:get_read_only_resource_input_indices_graph"
)
_FuncGraph = Private("tensorflow:__internal__.FuncGraph")
_XlaContext = Private("tensorflow.python.ops.control_flow_ops:XLAControlFlowContext")
optimization_barrier = Private("tensorflow.compiler.tf2xla.python.xla:optimization_barrier")
uses_onednn = Private("tensorflow.python.util._pywrap_util_port:IsMklEnabled")
eager_context = Private("tensorflow.python.eager.context:context")
Private("tensorflow.python.eager.polymorphic_function.atomic_function:AtomicFunction.graph")
_new_variable = Private("tensorflow.python.ops.resource_variable_ops:default_variable_creator_v2")
# It sorts predictions into buckets for `AUC`, `Precision` and their like.
metrics_module = Private("keras.src.metrics.metrics_utils:")
FILL_BUCKETS = "_update_confusion_matrix_variables_optimized"
_DISTRIBUTE = "tensorflow.python.distribute.distribute_lib"
_default_mode = Private(f"{_DISTRIBUTE}:_get_default_replica_mode")
_push_mode = Private(f"{_DISTRIBUTE}:_push_per_thread_mode")
_pop_mode = Private(f"{_DISTRIBUTE}:_pop_per_thread_mode")

_group_keys = itertools.count(1 << 20)

call_flat = caller("_call_flat")  # Skips a check of the arguments that costs more than a step.
strategy_of = getter("_distribute_strategy")  # The one in whose scope a model was made, or None.


def plain_variable(value: tf.Tensor) -> tf.Variable:
    """Returns a variable on the host, which no trace defers and no strategy mirrors."""
    with tf.device("CPU"):
        return _new_variable(None, initial_value=value, trainable=False)


def called_graphs(operation: tf.Operation) -> list[tf.Graph]:
    """Returns the bodies of a loop, a branch or a call. Old-style ones, as in CTC, have none."""
    names = []
    for definition in operation.op_def.attr:
        if definition.type == "func":
            names.append(operation.get_attr(definition.name).name)
        elif definition.type == "list(func)":
            names.extend(function.name for function in operation.get_attr(definition.name))
    functions = map(attribute(operation.graph, "_get_function"), names)
    return [function.graph for function in functions if hasattr(function, "graph")]


def wrap_gradient(operation: tf.Operation, wrapper: Callable[..., Any]) -> None:
    """Has `wrapper(usual_gradient, operation, *gradients)` differentiate this one operation."""
    attribute(operation, "_gradient_function")
    operation._gradient_function = functools.partial(wrapper, _gradient_function(operation))


def is_stateful(kind: str) -> bool:
    definition = _op_definition(kind)
    return definition is not None and definition.is_stateful


@contextlib.contextmanager
def watching_operations(note: Callable[[str, Any, Any], Any]) -> Iterator[None]:
    """Reports the kind, inputs and outputs of each operation that this thread runs or traces.

    In a trace, tensors that `note` returns take the place of the outputs.
    """

    def callback(kind: str | bytes, inputs: Any, _: Any, outputs: Any, *__: Any, **___: Any) -> Any:
        return note(tf.compat.as_str(kind), inputs, outputs)

    _add_op_callback(callback)
    try:
        yield
    finally:
        _remove_op_callback(callback)


def read_only_inputs(graph: tf.Graph) -> list[tf.Tensor]:
    """Returns the handles of the variables that a traced function never changes."""
    return [graph.inputs[index] for index in _read_only_indices(graph)]


def scratch_graph() -> contextlib.AbstractContextManager[tf.Graph]:
    return _FuncGraph("scratch").as_default()


@contextlib.contextmanager
def xla_context() -> Iterator[None]:
    """Makes loops and branches, and their gradients, in the form that XLA can compile."""
    flow = _XlaContext()
    flow.Enter()
    try:
        yield
    finally:
        flow.Exit()


def give_own_collective_group(strategy: tf.distribute.MirroredStrategy) -> None:
    """All such strategies number their collective operations alike, so a second one would fail."""
    extended = strategy.extended
    if not attribute(extended, "_collective_key_base"):
        usual = attribute(extended, "_collective_ops")
        extended._collective_key_base = next(_group_keys)
        extended._collective_ops = attribute(extended, "_make_collective_ops_with_fallbacks")()
        if attribute(extended, "_cross_device_ops") is usual:
            extended._cross_device_ops = extended._collective_ops


def gradients_are_summed(optimizers: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """Skips their own sum, which would pass every device the first one's copy of a gradient."""
    for optimizer in optimizers:
        attribute(optimizer, "_all_reduce_sum_gradients")
    return wrapped(optimizers, "_all_reduce_sum_gradients", lambda _, pairs: pairs)


def variable_name(handle: tf.Tensor) -> str:
    return attribute(handle, "_name").removesuffix(":0")


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Leaves `strategy.scope()` for a while, if the caller is in one."""
    graph = tf.compat.v1.get_default_graph()
    creators = attribute(graph, "_variable_creator_stack")
    if tf.distribute.has_strategy() and tf.executing_eagerly():
        graph._variable_creator_stack = []  # Or entering the scope again would mirror twice.
    _push_mode(_default_mode())
    try:
        yield
    finally:
        _pop_mode()
        graph._variable_creator_stack = creators
