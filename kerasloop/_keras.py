"""The private names of Keras that kerasloop relies on."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras
from keras import ops

from kerasloop.utils.wrapping import (
    Private,
    PrivateNameError,
    attribute,
    caller,
    getter,
    patched,
    wrapped_in_thread,
)

_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))

is_default = Private("keras.src.utils.python_utils:is_default")
global_seed_generator = Private("keras.src.random.seed_generator:global_seed_generator")
mask_of = Private("keras.src.backend.common.masking:get_keras_mask")
set_mask = Private("keras.src.backend.common.masking:set_keras_mask")
open_file = Private("keras.src.utils.file_utils:File")
print_msg = Private("keras.src.utils.io_utils:print_msg")
pythonify_logs = Private("keras.src.utils.python_utils:pythonify_logs")
sliceable = Private("keras.src.trainers.data_adapters.array_slicing:convert_to_sliceable")
supports_xla = Private("keras.src.trainers.trainer:model_supports_jit")

# Models

_CallSpec = Private("keras.src.layers.layer:CallSpec")
_LossWrapper = Private("keras.src.losses.losses:LossFunctionWrapper")
_WeightsStore = Private("keras.src.saving.saving_lib:H5IOStore")
_compile_module = Private("keras.src.trainers.compile_utils:")
_unsaved_attributes = Private("keras.src.saving.saving_lib:get_attr_skipset")
_save_state = Private("keras.src.saving.saving_lib:_save_state")
Private("keras:Model._get_metrics_result_or_logs")  # The mixin overrides this and the next.
Private("keras:Model._symbolic_build")
_METRIC_LISTS = {"plain": "_flat_metrics", "weighted": "_flat_weighted_metrics"}

symbolic_build = caller("_symbolic_build")  # Builds the loss and the metrics too.
compiled_loss = caller("_compute_loss")
automatic_jit_compile = caller("_resolve_auto_jit_compile")  # What "auto" would choose.
compile_config = getter("_compile_config")  # Its `config` has the arguments of `compile`.
loss_tracker = getter("_loss_tracker")
added_losses = getter("_losses")  # The list of what `add_loss` gave one layer in its last call.
compiled_metrics = getter("_compile_metrics")
loss_object = getter("_compile_loss")
# Of a layer without its sublayers: those that are state, such as moving means, not merely frozen.
never_trained_weights = getter("_non_trainable_variables")


def epoch_logs(model: keras.Model, last_step_logs: dict[str, Any]) -> dict[str, Any]:
    """Returns what `fit` would report at the end of an epoch."""
    return pythonify_logs(model._get_metrics_result_or_logs(last_step_logs))


def build_as_a_call_would(model: keras.Model, x: Any) -> None:
    signature = attribute(model, "_call_signature"), attribute(model, "_call_context_args")
    attribute(model, "_maybe_build")(_CallSpec(*signature, (x,), {}))


def sublayers(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    return attribute(layer, "_flatten_layers")(include_self=False, recursive=recursive)


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return [model, *sublayers(model)]


def direct_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's weights without those of its sublayers."""
    return attribute(layer, "_trainable_variables") + never_trained_weights(layer)


def switches(model: keras.Model) -> list[Any]:
    """Returns what can be frozen: the weights, and then the layers that have any."""
    return [*model.weights, *(layer for layer in all_layers(model) if layer.weights)]


def trainable_flags(model: keras.Model) -> list[bool]:
    return [bool(one.trainable) for one in switches(model)]


def with_trainable_flags(model: keras.Model, flags: list[bool] | None) -> ExitStack:
    """Sets any flags at once. The result is a context, at whose end they are put back."""
    undoing = ExitStack()
    for one, flag in zip(switches(model), flags or (), strict=False):
        # A layer's own setter would also set all that is inside it.
        name = "_trainable" if isinstance(one, keras.Layer) else "trainable"
        undoing.callback(setattr, one, name, one.trainable)
        setattr(one, name, flag)
    return undoing


def saved_groups(model: keras.Model) -> tuple[list[Any], set[int]]:
    """Returns each path that `save_weights` fills, with its metadata and its values by key.

    The second result has the ids of the layers and the optimizers that it comes to.
    """
    groups, reached = list[Any](), set[int]()

    def make(_: Any, path: str, metadata: Any = None) -> dict[str, Any]:
        groups.append((path, metadata or {}, {}))
        return groups[-1][2]

    # Keras insists on a store of its own kind.
    kind = type("Noting", (_WeightsStore.target,), {"make": make, "__bool__": lambda _: True})
    _save_state(model, object.__new__(kind), None, "", reached)
    return groups, reached


def prepare_saves() -> None:
    """Fills a cache that Keras reads and never fills. Otherwise each save makes an optimizer."""
    _set_global("saving_attr_skiplist_Optimizer", _unsaved_attributes("Optimizer"))


def forward(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if attribute(model, "_call_has_training_arg") else model(x)


def compiled_metric_groups(model: keras.Model) -> list[tuple[str, list[keras.Metric]]]:
    """Returns the compiled metrics by output, the weighted ones apart."""
    compiled = compiled_metrics(model)
    return [
        (f"{kind}-{output}", getattr(group, "metrics", [group]))
        for kind, name in (_METRIC_LISTS.items() if compiled and compiled.built else ())
        for output, group in enumerate(attribute(compiled, name))
        if group is not None
    ]


def loss_as_given(model: keras.Model) -> tuple[Any, Any]:
    """Returns what `compile` received as `loss` and `loss_weights`."""
    if (compiled := loss_object(model)) is None:
        return None, None
    return attribute(compiled, "_user_loss"), attribute(compiled, "_user_loss_weights")


def loss_arguments(loss: keras.Loss) -> dict[str, Any]:
    """Returns what a built-in loss passes to its function."""
    return attribute(loss, "_fn_kwargs") if isinstance(loss, _LossWrapper.target) else {}


# The module whose functions every loss object calls, to reduce its values and to scale them.
losses_module = Private("keras.src.losses.loss:")
_masked_weights = Private("keras.src.losses.loss:apply_mask")
REDUCE_LOSS = "reduce_weighted_values"
SCALE_LOSS, UNSCALE_LOSS = "scale_loss_for_distribution", "unscale_loss_for_distribution"
TRACES_GRADIENTS = _VERSION >= (3, 16)  # On PyTorch, `fit` then compiles its step as one graph.
# Before Keras 3.14, an activity regularizer gives a sum over the rows.
AVERAGES_ACTIVITY = _VERSION >= (3, 14)


def loss_count(values: Any, sample_weight: Any, mask: Any, reduction: Any, **_: Any) -> Any:
    """Returns what that reduction divides by, unless it is no mean, or a plain one."""
    if reduction == "mean_with_sample_weight":
        mask = _masked_weights(sample_weight, mask, "float32", reduction)
        mask = ops.ones_like(values) if mask is None and len(values.shape) > 1 else mask
    if mask is None or reduction in (None, "none", "sum"):
        return None
    return ops.stop_gradient(ops.sum(ops.cast(mask, "float32")))


def output_losses(compiled: keras.Loss) -> list[tuple[Any, Any]]:
    """Returns each output's record of its `loss` and `loss_weights`, and any mean that logs it."""
    return list(zip(attribute(compiled, "_flat_losses"), compiled.metrics or [None], strict=False))


def loss_with(compiled: keras.Loss, stand_ins: Callable[[Any, Any], list[Any]]) -> keras.Loss:
    """Returns a copy for one call, in which each output's loss and mean is a stand-in.

    `stand_ins` gets the labels once Keras has matched them to the predictions.
    """

    def build(y: Any, y_pred: Any) -> None:
        own = stand_ins(y, y_pred)
        pairs = zip(output_losses(compiled), own, strict=True)
        losses = [entry._replace(loss=one) for (entry, _), one in pairs]
        vars(copy).update(vars(compiled), _flat_losses=losses, _metrics=own)

    copy = object.__new__(type(compiled))
    vars(copy).update(vars(compiled), built=False, build=build)
    del vars(copy)["call"]
    return copy


def build_without_labels(compiled: Any, y: Any, y_pred: Any) -> None:
    """Builds the compiled loss or metrics. Whether "accuracy" is sparse may wait for the labels."""
    is_loss, module = isinstance(compiled, keras.Loss), _compile_module.target
    lookup, field = ("get_loss", "fn") if is_loss else ("get_metric", "_fn")

    def by_shape(usual: Callable[..., Any], y: Any, y_pred: Any, **options: Any) -> Any:
        if attribute(module, "is_binary_or_sparse_categorical")(y, y_pred) != (False, True):
            return usual(y, y_pred, **options)
        return getattr(keras.metrics, f"sparse_{usual.__name__}")(y, y_pred)

    def get(usual: Callable[..., Any], name: Any, labels: Any, y_pred: Any) -> Any:
        made = usual(name, y_pred if labels is None else labels, y_pred)
        if labels is None and str(name).lower() in ("accuracy", "acc", "crossentropy", "ce"):
            setattr(made, field, functools.partial(by_shape, attribute(made, field)))
        return made

    if not compiled.built:
        with wrapped_in_thread(module, lookup, get):
            compiled.build(y, y_pred)


def labelled_metrics(compiled: keras.Metric, y: Any) -> patched:
    """Returns a context in which the compiled metrics are only those of outputs with labels."""
    labels, kept = attribute(compiled, "_flatten_y")(y), {}
    for name in _METRIC_LISTS.values():
        pairs = zip(attribute(compiled, name), labels, strict=False)
        kept[name] = [None if label is None else metrics for metrics, label in pairs]
    return patched(compiled, **kept)


def take_restored_epoch(model: keras.Model) -> int | None:
    """Returns and forgets the epoch from which `BackupAndRestore` wants to go on."""
    epoch = attribute(model, "_initial_epoch")
    vars(model)["_initial_epoch"] = None
    return epoch


def metric_direction(metric: keras.Metric) -> str | None:
    """Most metrics have none. Keras then decides, or refuses to."""
    return {"up": "max", "down": "min"}.get(getattr(metric, "_direction", ""))


# A model's attributes with which Keras's step on PyTorch takes gradients as `torch.compile` can.
COMPILED = {"_jit_compile": True, "_run_eagerly": False}
REGULARIZER = "_regularizer"  # A variable's.
STORAGE = "_value"  # A variable's, which `value` may cast.
RATE = "_learning_rate"  # An optimizer's variable, schedule or function.
VARIABLES = "_variables"  # An optimizer's list.
DROP_MISSING, APPLY_GRADIENTS = "_filter_empty_gradients", "_backend_apply_gradients"
MOVING_METHODS = "_apply_weight_decay", "_backend_update_step"
application_counter = getter("_iterations")


def applications(optimizer: keras.Optimizer) -> int:
    """Returns how often it was applied. Its `iterations` leave out those that only accumulate."""
    return int(application_counter(optimizer).numpy())


def averages(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return getattr(optimizer, "_model_variables_moving_average", [])


def moved_by_step(optimizer: keras.Optimizer, index: int) -> list[keras.Variable]:
    """Returns one of the trained variables, and its entry in each list of momenta and the like."""
    count, others = len(trained_variables(optimizer)), ("_variables", "_accumulated_gradients")
    lists = (v for k, v in vars(optimizer).items() if isinstance(v, list) and k not in others)
    found = (one[index] for one in lists if len(one) == count and one is not averages(optimizer))
    return [one for one in found if isinstance(one, keras.Variable)]


def accumulators(optimizer: keras.Optimizer) -> tuple[int, list[keras.Variable]]:
    """Returns where among its variables they begin, or would, and those that it has."""
    earlier = [application_counter(optimizer), attribute(optimizer, RATE), *averages(optimizer)]
    start = sum(isinstance(one, keras.Variable) for one in earlier)
    return start, list(getattr(optimizer, "_accumulated_gradients", []))


def trained_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Returns the variables that the optimizer was built for."""
    variables = list(attribute(optimizer, "_trainable_variables"))
    # In Keras 3.11, a loss scaler leaves them to the optimizer inside it.
    inner = getattr(optimizer, "inner_optimizer", None)
    return variables if variables or inner is None else trained_variables(inner)


# Keras's global seed generator, which it makes at first use, one for each thread

_GLOBAL_SEED = "global_seed_generator"
_get_global = Private("keras.src.backend.common.global_state:get_global_attribute")
_set_global = Private("keras.src.backend.common.global_state:set_global_attribute")


# Keras asks this function for the first key at each call of a layer, and for the second at each
# read of a variable.
state_module = Private("keras.src.backend.common.global_state:")
READ_STATE = "get_global_attribute"
READ_BY_LAYERS_AND_VARIABLES = ("current_call_ctx", "stateless_scope")
random_module = Private(f"keras.src.backend.{keras.config.backend()}.random:")
DRAW_SEED = "draw_seed"  # Each of its functions calls this one.
SEEDED_GENERATOR = "torch_seed_generator"  # On PyTorch, each seeded one calls this.


def existing_global_seed_generator() -> keras.random.SeedGenerator | None:
    return _get_global(_GLOBAL_SEED)


def global_seed() -> int | None:
    """Returns what `keras.utils.set_random_seed` was last given, where Keras keeps that."""
    return _get_global("global_random_seed")


def swap_global_seed_generator(generator: Any) -> keras.random.SeedGenerator | None:
    previous = existing_global_seed_generator()
    _set_global(_GLOBAL_SEED, generator)
    return previous


@functools.cache
def check_global_seed_generator() -> None:
    """Raises if Keras no longer keeps the generator under that key."""
    previous = swap_global_seed_generator(stand_in := object())
    found = global_seed_generator()
    swap_global_seed_generator(previous)
    if found is not stand_in:
        raise PrivateNameError(_GLOBAL_SEED)


# The innermost `StatelessScope`, which Keras keeps in the same place

current_scope = Private("keras.src.backend.common.stateless_scope:get_stateless_scope")


def swap_scope(scope: keras.StatelessScope | None) -> keras.StatelessScope | None:
    previous = current_scope()
    _set_global("stateless_scope", scope)
    if current_scope() is not scope:
        raise PrivateNameError("stateless_scope")
    return previous


# Built-in callbacks

_MonitorCallback = Private("keras.src.callbacks.monitor_callback:MonitorCallback")
# Public since Keras 3.14. Before that, a class of which no callback is an instance.
OrbaxCheckpoint = getattr(keras.callbacks, "OrbaxCheckpoint", type("Absent", (), {}))

# The attributes in which built-in callbacks keep what they learn, by their keys in a checkpoint.
_SAVER = {"steps_since_save": "_batches_seen_since_last_saving", "last_step": "_last_batch_seen"}
_STOPPER = {name: name for name in ("best", "wait", "stopped_epoch", "best_epoch", "best_weights")}
_BOARD = {"train_steps": "_global_train_batch", "test_steps": "_global_test_batch"}
_CALLBACK_STATE: dict[type, dict[str, str]] = {
    keras.callbacks.EarlyStopping: _STOPPER,
    keras.callbacks.ReduceLROnPlateau: {n: n for n in ("best", "wait", "cooldown_counter")},
    keras.callbacks.ModelCheckpoint: {"best": "best", **_SAVER},
    OrbaxCheckpoint: {"best": "best", "train_steps": "_total_batches_seen", **_SAVER},
    keras.callbacks.BackupAndRestore: {"epoch": "_current_epoch", **_SAVER},
    keras.callbacks.TensorBoard: _BOARD,
    keras.callbacks.SwapEMAWeights: {"is_swapped": "_ema_weights_in_model"},
}

SAVE_MODEL = "_save_model"
SAVE_DECISION = "_should_save_on_batch"
ORBAX_SAVE = "_save_checkpoint"
BOARD_RATES = "_collect_learning_rate"
set_monitor_direction = caller("_set_monitor_op")
steps_since_save = getter("_batches_seen_since_last_saving")
is_profiling = getter("_should_trace")
board_batches = getter("_global_train_batch")
board_writer = getter("_train_writer")

# They have looked for `optimizer.optimizers` since this class came, in Keras 3.15.
CALLBACKS_KNOW_SEVERAL_OPTIMIZERS = hasattr(keras.optimizers, "MultiOptimizer")
# Before Keras 3.12, its step on JAX reads shardings that only `fit` records.
JAX_STEP_NEEDS_FIT = hasattr(keras.Model, "_enforce_jax_state_sharding")


def is_monitor(callback: keras.callbacks.Callback) -> bool:
    return isinstance(callback, _MonitorCallback.target)


def state_attributes(callback: keras.callbacks.Callback) -> dict[str, str]:
    """Returns where a built-in callback keeps what it learns, by the keys of a checkpoint."""
    kinds = (names for kind, names in _CALLBACK_STATE.items() if isinstance(callback, kind))
    return {key: name for names in kinds for key, name in names.items()}


def skip_board_batch(board: keras.callbacks.TensorBoard) -> None:
    board._global_train_batch = board_batches(board) + 1


def exact_ema_swap(swapper: keras.callbacks.SwapEMAWeights) -> dict[str, Any]:
    """Returns attributes that make a swap a copy, and put off overwriting the raw weights."""
    for name in ("_tf_swap_variables", "_finalize_ema_values"):
        attribute(swapper, name)
    swap = attribute(swapper, "_backend_swap_variables")
    return {"_tf_swap_variables": swap, "_finalize_ema_values": lambda: None}


def keep_swapped_ema(swapper: keras.callbacks.SwapEMAWeights) -> None:
    if attribute(swapper, "_ema_weights_in_model"):
        type(swapper)._finalize_ema_values(swapper)
