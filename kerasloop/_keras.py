"""Every private name of Keras and TensorFlow that kerasloop relies on.

None is looked up at import, so that saved models still load after a name has gone.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

TESTED_VERSIONS = "Keras 3.11 to 3.16 and TensorFlow 2.18 to 2.22"


class PrivateNameError(RuntimeError):
    """The installed Keras or TensorFlow lacks a private name."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"kerasloop needs `{name}`, which it cannot find with Keras {keras.__version__} and "
            f"TensorFlow {tf.__version__}. It is tested with {TESTED_VERSIONS}. Install one of "
            "those, or a newer kerasloop."
        )


class _Private:
    """A class or a function, found at its first use."""

    def __init__(self, path: str) -> None:
        self._path = path
        _REQUIRED.append(self)

    @functools.cached_property
    def target(self) -> Any:
        try:
            return pkgutil.resolve_name(self._path)
        except (ImportError, AttributeError):
            raise PrivateNameError(self._path.replace(":", ".")) from None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)


_REQUIRED: list[_Private] = []


def check_names() -> None:
    """Raises now, and not in the middle of a run, if a class or a function has gone."""
    for private in _REQUIRED:
        _ = private.target
    stand_in = object()
    previous = swap_global_seed_generator(stand_in)
    found = global_seed_generator()
    swap_global_seed_generator(previous)
    if found is not stand_in:
        raise PrivateNameError(_GLOBAL_SEED)


def attribute(owner: Any, name: str) -> Any:
    """Returns an attribute that Keras or TensorFlow does not promise."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise PrivateNameError(f"{type(owner).__name__}.{name}") from None


is_default = _Private("keras.src.utils.python_utils:is_default")
global_seed_generator = _Private("keras.src.random.seed_generator:global_seed_generator")
mask_of = _Private("keras.src.backend.common.masking:get_keras_mask")
open_file = _Private("keras.src.utils.file_utils:File")
print_msg = _Private("keras.src.utils.io_utils:print_msg")
pythonify_logs = _Private("keras.src.utils.python_utils:pythonify_logs")
sliceable = _Private("keras.src.trainers.data_adapters.array_slicing:convert_to_sliceable")
supports_xla = _Private("keras.src.trainers.trainer:model_supports_jit")

# Models

_CallSpec = _Private("keras.src.layers.layer:CallSpec")
_LossWrapper = _Private("keras.src.losses.losses:LossFunctionWrapper")
_WeightsStore = _Private("keras.src.saving.saving_lib:H5IOStore")
_save_state = _Private("keras.src.saving.saving_lib:_save_state")
_Private("keras:Model._get_metrics_result_or_logs")
_Private("keras:Model._symbolic_build")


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
    signature = attribute(model, "_call_signature"), attribute(model, "_call_context_args")
    attribute(model, "_maybe_build")(_CallSpec(*signature, (x,), {}))


def sublayers(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    return attribute(layer, "_flatten_layers")(include_self=False, recursive=recursive)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's weights without those of its sublayers."""
    return attribute(layer, "_trainable_variables") + never_trained_weights(layer)


def never_trained_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's own weights that are state, such as moving means, not merely frozen."""
    return attribute(layer, "_non_trainable_variables")


def reached_by_saving(model: keras.Model) -> set[int]:
    """Returns the ids of the layers and optimizers that `save_weights` comes to."""
    reached: set[int] = set()
    # Keras 3.11 insists on a store of its own kind. It writes nothing to one that is false.
    nowhere = type("Nowhere", (_WeightsStore.target,), {"__bool__": lambda _: False})
    _save_state(model, object.__new__(nowhere), None, "", reached)
    return reached


def forward(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if attribute(model, "_call_has_training_arg") else model(x)


def compiled_loss(
    model: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool
) -> tf.Tensor:
    return attribute(model, "_compute_loss")(x, y, y_pred, sample_weight, training=training)


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    return attribute(model, "_loss_tracker")


def compiled_metrics(model: keras.Model) -> keras.Metric | None:
    return attribute(model, "_compile_metrics")


def metrics_as_given(model: keras.Model) -> list[Any]:
    """Returns the names, functions and objects that `compile` received as metrics."""
    if (compiled := compiled_metrics(model)) is None:
        return []
    given = [attribute(compiled, name) for name in ("_user_metrics", "_user_weighted_metrics")]
    return keras.tree.flatten(given)


def compiled_metric_groups(model: keras.Model) -> list[tuple[str, list[keras.Metric]]]:
    """Returns the compiled metrics by output, the weighted ones apart."""
    compiled = compiled_metrics(model)
    kinds = {"plain": "_flat_metrics", "weighted": "_flat_weighted_metrics"}
    return [
        (f"{kind}-{output}", getattr(group, "metrics", [group]))
        for kind, name in (kinds.items() if compiled and compiled.built else ())
        for output, group in enumerate(attribute(compiled, name))
        if group is not None
    ]


def loss_as_given(model: keras.Model) -> tuple[Any, Any]:
    """Returns what `compile` received as `loss` and `loss_weights`."""
    if (compiled := attribute(model, "_compile_loss")) is None:
        return None, None
    return attribute(compiled, "_user_loss"), attribute(compiled, "_user_loss_weights")


def loss_arguments(loss: keras.Loss) -> dict[str, Any]:
    """Returns what a built-in loss passes to its function."""
    return attribute(loss, "_fn_kwargs") if isinstance(loss, _LossWrapper.target) else {}


def loss_reductions(model: keras.Model) -> set[str]:
    """Returns the reductions of the compiled losses, which must be built."""
    if (compiled := attribute(model, "_compile_loss")) is None:
        return set()
    return {entry.loss.reduction for entry in attribute(compiled, "_flat_losses")}


def automatic_jit_compile(model: keras.Model) -> bool:
    """Returns what `compile(jit_compile="auto")` would choose."""
    return attribute(model, "_resolve_auto_jit_compile")()


def strategy_of(model: keras.Model) -> tf.distribute.Strategy | None:
    """Returns the strategy in whose scope the model was made."""
    return attribute(model, "_distribute_strategy")


def scope_of(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """Returns the scope in which the model's variables must be made."""
    if tf.distribute.has_strategy() or model.distribute_strategy is tf.distribute.get_strategy():
        return contextlib.nullcontext()
    return model.distribute_strategy.scope()


def take_restored_epoch(model: keras.Model) -> int | None:
    """Returns and forgets the epoch from which `BackupAndRestore` wants to go on."""
    epoch = attribute(model, "_initial_epoch")
    vars(model)["_initial_epoch"] = None
    return epoch


def metric_direction(metric: keras.Metric) -> str | None:
    """Most metrics have none. Keras then decides, or refuses to."""
    return {"up": "max", "down": "min"}.get(getattr(metric, "_direction", ""))


def trained_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Returns the variables that the optimizer was built for."""
    variables = list(attribute(optimizer, "_trainable_variables"))
    # In Keras 3.11, a loss scaler leaves them to the optimizer inside it.
    inner = getattr(optimizer, "inner_optimizer", None)
    return variables if variables or inner is None else trained_variables(inner)


# Keras's global seed generator, which it makes at first use, one for each thread

_GLOBAL_SEED = "global_seed_generator"
_get_global = _Private("keras.src.backend.common.global_state:get_global_attribute")
_set_global = _Private("keras.src.backend.common.global_state:set_global_attribute")


def existing_global_seed_generator() -> keras.random.SeedGenerator | None:
    return _get_global(_GLOBAL_SEED)


def swap_global_seed_generator(generator: Any) -> keras.random.SeedGenerator | None:
    previous = existing_global_seed_generator()
    _set_global(_GLOBAL_SEED, generator)
    return previous


# Stock callbacks

_MonitorCallback = _Private("keras.src.callbacks.monitor_callback:MonitorCallback")
# Public since Keras 3.14. Before that, a class of which no callback is an instance.
OrbaxCheckpoint = getattr(keras.callbacks, "OrbaxCheckpoint", type("Absent", (), {}))

# The attributes in which stock callbacks keep what they have learned during a run.
_STEP_COUNTERS = ("_batches_seen_since_last_saving", "_last_batch_seen")
_CALLBACK_STATE: dict[type, tuple[str, ...]] = {
    keras.callbacks.EarlyStopping: ("best", "wait", "stopped_epoch", "best_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best", *_STEP_COUNTERS),
    OrbaxCheckpoint: ("best", "_total_batches_seen", *_STEP_COUNTERS),
    keras.callbacks.BackupAndRestore: ("_current_epoch", *_STEP_COUNTERS),
    keras.callbacks.TensorBoard: ("_global_train_batch", "_global_test_batch"),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}
# What a checkpoint calls the private ones.
_SAVED_AS = {
    "_batches_seen_since_last_saving": "steps_since_save",
    "_last_batch_seen": "last_step",
    "_total_batches_seen": "train_steps",
    "_current_epoch": "epoch",
    "_global_train_batch": "train_steps",
    "_global_test_batch": "test_steps",
    "_ema_weights_in_model": "is_swapped",
}

SAVE_DECISION = "_should_save_on_batch"
ORBAX_SAVE = "_save_checkpoint"
BOARD_RATES = "_collect_learning_rate"

# They have looked for `optimizer.optimizers` since this class came, in Keras 3.15.
CALLBACKS_KNOW_SEVERAL_OPTIMIZERS = hasattr(keras.optimizers, "MultiOptimizer")


def is_monitor(callback: keras.callbacks.Callback) -> bool:
    return isinstance(callback, _MonitorCallback.target)


def state_attributes(callback: keras.callbacks.Callback) -> dict[str, str]:
    """Returns where a stock callback keeps what it learns, by the keys of a checkpoint."""
    kinds = (names for kind, names in _CALLBACK_STATE.items() if isinstance(callback, kind))
    return {_SAVED_AS.get(name, name): name for names in kinds for name in names}


def steps_since_save(callback: keras.callbacks.Callback) -> int:
    return attribute(callback, "_batches_seen_since_last_saving")


def set_monitor_direction(callback: keras.callbacks.Callback) -> None:
    attribute(callback, "_set_monitor_op")()


def is_profiling(board: keras.callbacks.TensorBoard) -> bool:
    return attribute(board, "_should_trace")


def board_batches(board: keras.callbacks.TensorBoard) -> int:
    return attribute(board, "_global_train_batch")


def skip_board_batch(board: keras.callbacks.TensorBoard) -> None:
    board._global_train_batch = board_batches(board) + 1


def exact_ema_swap(swapper: keras.callbacks.SwapEMAWeights) -> dict[str, Any]:
    """Returns attributes that make a swap a copy, and put off overwriting the raw weights."""
    replacements = {
        "_tf_swap_variables": attribute(swapper, "_backend_swap_variables"),
        "_finalize_ema_values": lambda: None,
    }
    for name in replacements:
        attribute(swapper, name)
    return replacements


def keep_swapped_ema(swapper: keras.callbacks.SwapEMAWeights) -> None:
    if attribute(swapper, "_ema_weights_in_model"):
        type(swapper)._finalize_ema_values(swapper)


# TensorFlow

_FRAMEWORK = "tensorflow.python.framework"
_gradient_function = _Private(f"{_FRAMEWORK}.ops:get_gradient_function")
_op_definition = _Private(f"{_FRAMEWORK}.op_def_registry:get")
_add_op_callback = _Private(f"{_FRAMEWORK}.op_callbacks:add_op_callback")
_remove_op_callback = _Private(f"{_FRAMEWORK}.op_callbacks:remove_op_callback")
_read_only_indices = _Private(
    f"{_FRAMEWORK}.auto_control_deps_utils:get_read_only_resource_input_indices_graph"
)
_FuncGraph = _Private("tensorflow:__internal__.FuncGraph")
_CompositeTensor = _Private("tensorflow:__internal__.CompositeTensor")
_XlaContext = _Private("tensorflow.python.ops.control_flow_ops:XLAControlFlowContext")
_create_variable = _Private(
    "tensorflow.python.ops.resource_variable_ops:default_variable_creator_v2"
)
_eager_context = _Private("tensorflow.python.eager.context:context")
_Private("tensorflow.python.eager.polymorphic_function.atomic_function:AtomicFunction.graph")
_DISTRIBUTE = "tensorflow.python.distribute.distribute_lib"
_default_mode = _Private(f"{_DISTRIBUTE}:_get_default_replica_mode")
_push_mode = _Private(f"{_DISTRIBUTE}:_push_per_thread_mode")
_pop_mode = _Private(f"{_DISTRIBUTE}:_pop_per_thread_mode")


def is_composite(value: Any) -> bool:
    """Tells whether this is a ragged or sparse tensor, or an extension type."""
    return isinstance(value, _CompositeTensor.target) and not isinstance(value, tf.Variable)


def spec_without_sizes(composite: Any) -> tf.TypeSpec:
    return attribute(tf.type_spec_from_value(composite), "_with_tensor_ranks_only")()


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
    """Has `wrapper(stock_gradient, operation, *gradients)` differentiate this one operation."""
    attribute(operation, "_gradient_function")
    operation._gradient_function = functools.partial(wrapper, _gradient_function(operation))


def is_stateful(kind: str) -> bool:
    definition = _op_definition(kind)
    return definition is not None and definition.is_stateful


@contextlib.contextmanager
def watching_operations(note: Callable[[str, Sequence[Any]], None]) -> Iterator[None]:
    """Reports the kind and the inputs of each operation that this thread runs or traces."""

    def callback(kind: str | bytes, inputs: Sequence[Any], *_: Any, **__: Any) -> None:
        note(tf.compat.as_str(kind), inputs)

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


def call_flat(function: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Calls a concrete function without checking the arguments, which costs more than a step."""
    return attribute(function, "_call_flat")(list(tensors), function.captured_inputs)


def edit_op_error(error: BaseException, edit: Callable[[str], str]) -> None:
    if isinstance(error, tf.errors.OpError):
        error._message = edit(error.message)


def variable_name(handle: tf.Tensor) -> str:
    return attribute(handle, "_name").removesuffix(":0")


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return attribute(dataset, "_inputs")()


def plain_variable(**arguments: Any) -> tf.Variable:
    """Returns a variable that no trace defers and no strategy mirrors."""
    return _create_variable(None, **arguments)


def eager_seed_state() -> Any:
    """Returns the state from which `tf.random` seeds eager operations, if it has a seed."""
    context = _eager_context()
    return None if attribute(context, "_seed") is None else attribute(context, "_rng").getstate()


def device_scope() -> str:
    return attribute(_eager_context(), "device_name")


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Leaves `strategy.scope()` for a while, if the caller is in one."""
    _push_mode(_default_mode())
    try:
        yield
    finally:
        _pop_mode()
