"""Every private name of Keras and TensorFlow that kerasloop relies on."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask as mask_of
from keras.src.callbacks.monitor_callback import MonitorCallback
from keras.src.layers.layer import CallSpec
from keras.src.random.seed_generator import global_seed_generator
from keras.src.trainers.data_adapters.array_slicing import convert_to_sliceable as sliceable
from keras.src.utils.file_utils import File as open_file
from keras.src.utils.io_utils import print_msg
from keras.src.utils.python_utils import is_default, pythonify_logs
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils, op_callbacks, op_def_registry
from tensorflow.python.framework.ops import get_gradient_function
from tensorflow.python.ops.control_flow_ops import XLAControlFlowContext
from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2

__all__ = [
    "MonitorCallback",
    "global_seed_generator",
    "is_default",
    "mask_of",
    "open_file",
    "print_msg",
    "pythonify_logs",
    "sliceable",
]

# Models


class TrainerHooks:
    """Gives names of our own to the two private methods of `fit` that the mixin overrides."""

    def _finish_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _build_updates(self, batch: Any) -> bool:
        raise NotImplementedError

    def _get_metrics_result_or_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return self._finish_logs(super()._get_metrics_result_or_logs(logs))  # type: ignore[misc]

    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        if data_batch is None or not self._build_updates(data_batch):
            super()._symbolic_build(iterator, data_batch)  # type: ignore[misc]


def epoch_logs(model: keras.Model, last_step_logs: dict[str, Any]) -> dict[str, Any]:
    """Returns what `fit` would report at the end of an epoch."""
    return pythonify_logs(model._get_metrics_result_or_logs(last_step_logs))


def build_with_loss_and_metrics(model: keras.Model, batch: Any) -> None:
    with scope_of(model):
        model._symbolic_build(data_batch=batch)


def build_as_a_call_would(model: keras.Model, x: Any) -> None:
    model._maybe_build(CallSpec(model._call_signature, model._call_context_args, (x,), {}))


def sublayers(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=recursive)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's weights without those of its sublayers."""
    return layer._trainable_variables + layer._non_trainable_variables


def never_trained_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's own weights that are state, such as moving means, not merely frozen."""
    return layer._non_trainable_variables


def forward(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def compiled_loss(
    model: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool
) -> tf.Tensor:
    return model._compute_loss(x, y, y_pred, sample_weight, training=training)


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    return model._loss_tracker


def compiled_metrics(model: keras.Model) -> keras.Metric | None:
    return model._compile_metrics


def loss_reductions(model: keras.Model) -> set[str]:
    """Returns the reductions of the compiled losses, which must be built."""
    if model._compile_loss is None:
        return set()
    return {entry.loss.reduction for entry in model._compile_loss._flat_losses}


def strategy_of(model: keras.Model) -> tf.distribute.Strategy | None:
    """Returns the strategy in whose scope the model was made."""
    return model._distribute_strategy


def scope_of(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """Returns the scope in which the model's variables must be made."""
    strategy = strategy_of(model)
    if strategy is None or tf.distribute.has_strategy():
        return contextlib.nullcontext()
    return strategy.scope()


def restored_epoch(model: keras.Model) -> int | None:
    """Returns the epoch from which `BackupAndRestore` wants to go on."""
    return model._initial_epoch


def metric_direction(metric: keras.Metric) -> str | None:
    return {"up": "max", "down": "min"}.get(getattr(metric, "_direction", ""))


def trained_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


# Keras's global seed generator, which it makes at first use, one for each thread

_GLOBAL_SEED = "global_seed_generator"


def existing_global_seed_generator() -> keras.random.SeedGenerator | None:
    return global_state.get_global_attribute(_GLOBAL_SEED)


def swap_global_seed_generator(generator: Any) -> keras.random.SeedGenerator | None:
    previous = existing_global_seed_generator()
    global_state.set_global_attribute(_GLOBAL_SEED, generator)
    return previous


# Stock callbacks

_STEP_COUNTERS = ("_batches_seen_since_last_saving", "_last_batch_seen")

# The attributes in which stock callbacks keep what they have learned during a run.
CALLBACK_STATE: dict[type, tuple[str, ...]] = {
    keras.callbacks.EarlyStopping: ("best", "wait", "stopped_epoch", "best_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best", *_STEP_COUNTERS),
    keras.callbacks.OrbaxCheckpoint: ("best", "_total_batches_seen", *_STEP_COUNTERS),
    keras.callbacks.BackupAndRestore: ("_current_epoch", *_STEP_COUNTERS),
    keras.callbacks.TensorBoard: ("_global_train_batch", "_global_test_batch"),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}

SAVE_DECISION = "_should_save_on_batch"


def steps_since_save(callback: keras.callbacks.Callback) -> int:
    return callback._batches_seen_since_last_saving


def set_monitor_direction(callback: MonitorCallback) -> None:
    callback._set_monitor_op()


def is_profiling(board: keras.callbacks.TensorBoard) -> bool:
    return board._should_trace


def board_batches(board: keras.callbacks.TensorBoard) -> int:
    return board._global_train_batch


def skip_board_batch(board: keras.callbacks.TensorBoard) -> None:
    board._global_train_batch += 1


def exact_ema_swap(swapper: keras.callbacks.SwapEMAWeights) -> dict[str, Any]:
    """Returns attributes that make a swap a copy, and put off overwriting the raw weights."""
    return {
        "_tf_swap_variables": swapper._backend_swap_variables,
        "_finalize_ema_values": lambda: None,
    }


def keep_swapped_ema(swapper: keras.callbacks.SwapEMAWeights) -> None:
    if swapper._ema_weights_in_model:
        type(swapper)._finalize_ema_values(swapper)


# TensorFlow


def called_graphs(operation: tf.Operation) -> list[tf.Graph]:
    """Returns the bodies of a loop, a branch or a call. Old-style ones, as in CTC, have none."""
    names = []
    for attribute in operation.op_def.attr:
        if attribute.type == "func":
            names.append(operation.get_attr(attribute.name).name)
        elif attribute.type == "list(func)":
            names.extend(function.name for function in operation.get_attr(attribute.name))
    functions = (operation.graph._get_function(name) for name in names)
    return [function.graph for function in functions if hasattr(function, "graph")]


def wrap_gradient(operation: tf.Operation, wrapper: Callable[..., Any]) -> None:
    """Has `wrapper(stock_gradient, operation, *gradients)` differentiate this one operation."""
    operation._gradient_function = functools.partial(wrapper, get_gradient_function(operation))


def is_stateful(kind: str) -> bool:
    definition = op_def_registry.get(kind)
    return definition is not None and definition.is_stateful


@contextlib.contextmanager
def watching_operations(note: Callable[[str, Sequence[Any]], None]) -> Iterator[None]:
    """Reports the kind and the inputs of each operation that this thread runs or traces."""

    def callback(kind: str | bytes, inputs: Sequence[Any], *_: Any, **__: Any) -> None:
        note(tf.compat.as_str(kind), inputs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def read_only_inputs(graph: tf.Graph) -> list[tf.Tensor]:
    """Returns the handles of the variables that a traced function never changes."""
    indices = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    return [graph.inputs[index] for index in indices]


def scratch_graph() -> contextlib.AbstractContextManager[tf.Graph]:
    return tf.__internal__.FuncGraph("scratch").as_default()


@contextlib.contextmanager
def xla_context() -> Iterator[None]:
    """Makes loops and branches, and their gradients, in the form that XLA can compile."""
    flow = XLAControlFlowContext()
    flow.Enter()
    try:
        yield
    finally:
        flow.Exit()


def call_flat(function: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Calls a concrete function without checking the arguments, which costs more than a step."""
    return function._call_flat(list(tensors), function.captured_inputs)


def plain_variable(**arguments: Any) -> tf.Variable:
    """Returns a variable that no trace defers and no strategy mirrors."""
    return default_variable_creator_v2(None, **arguments)


def device_scope() -> str:
    return context.context().device_name


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Leaves `strategy.scope()` for a while, if the caller is in one."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()
