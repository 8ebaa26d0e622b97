"""The functions of `base.py` on TensorFlow."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from kerasloop import _keras, _tf
from kerasloop.backend.base import Context, Objectives, Scalars, Scope, Shard, array_checksum
from kerasloop.utils.checks import warn
from kerasloop.utils.introspection import held_by
from kerasloop.utils.nest import flatten, unflatten
from kerasloop.utils.wrapping import attribute, wrapped, wrapped_in_thread

_PROBE = "kerasloop_probe"  # A name scope.


def gradients(function: Objectives, variables: Mapping[str, Any]) -> tuple[Any, Any]:
    """Takes one backward pass for each distinct objective."""
    with tf.GradientTape(persistent=True) as tape:
        objectives, rest = function()
    found: dict[Any, Any] = {}
    for objective in {id(value): value for value in objectives.values()}.values():
        sharing = {key: variables[key[0]] for key in objectives if objectives[key] is objective}
        found |= tape.gradient(objective, sharing)
    return found, rest


def input_gradients(function: Callable[[list[Any]], Any], inputs: list[Any]) -> list[Any]:
    # A tensor is a new node, since the function may also close over the original.
    inputs = [x if isinstance(x, keras.Variable) else tf.identity(x) for x in inputs]
    nodes = [attribute(x, _keras.STORAGE) if isinstance(x, keras.Variable) else x for x in inputs]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(nodes)
        total = function(inputs)
    found = tape.gradient(total, nodes, unconnected_gradients="zero")
    return list(map(tf.convert_to_tensor, found))


def when(condition: Any, action: Callable[[], Scalars], otherwise: Scalars) -> Scalars:
    return tf.cond(condition, action, lambda: otherwise)


def repeat(times: int, action: Callable[[], Scalars], zeros: Scalars) -> Scalars:
    def body(done: tf.Tensor, means: Scalars) -> list[Any]:
        found = action()
        with probing():
            means = {key: mean + found[key] / times for key, mean in means.items()}
        return [done + 1, means]

    return tf.while_loop(
        lambda n, _: n < times, body, [0, zeros], parallel_iterations=1, maximum_iterations=times
    )[1]


def row_count(leaf: Any) -> tf.Tensor:
    return tf.shape(leaf)[0]


def replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def is_eager(model: keras.Model) -> bool:
    return tf.executing_eagerly() and _tf.strategy_of(model) is None


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def probing() -> Context:
    return tf.name_scope(_PROBE)


def is_probing(operation: tf.Operation) -> bool:
    return _PROBE in operation.name


def current_trace() -> Any:
    return tf.compat.v1.get_default_graph()


def squared_norms(tensors: list[Any]) -> list[tf.Tensor]:
    dense = (_summed_rows(t) if isinstance(t, tf.IndexedSlices) else t for t in tensors)
    return [2 * tf.nn.l2_loss(tf.cast(tensor, tf.float32)) for tensor in dense]


def _summed_rows(gradient: tf.IndexedSlices) -> tf.Tensor:
    """Adds each row to the first one with its index. `tf.unique` would give XLA a varying shape."""
    indices, count = gradient.indices, tf.size(gradient.indices)
    firsts = tf.math.unsorted_segment_min(tf.range(count), indices, gradient.dense_shape[0])
    return tf.math.unsorted_segment_sum(gradient.values, tf.gather(firsts, indices), count)


def build_by_calling(model: keras.Model, function: Callable, batch: Any) -> None:
    # A trace builds as `fit` does; a stateless scope refuses variables made from values. But no
    # trace can follow Python's `if` on a tensor, nor update metrics outside the replicas.
    if _tf.strategy_of(model) is None:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            outside_trace(build_by_tracing, model, function, batch)
            return
    graph = contextlib.nullcontext() if tf.executing_eagerly() else _tf.scratch_graph()
    with strategy_scope(model), Scope(), graph:
        function(batch)


def build_by_tracing(model: keras.Model, function: Callable[[Any], Any], batch: Any) -> None:
    """Builds the layers that the function calls, in a trace that is thrown away."""
    leaves: list[Any] = []
    structure = flatten(batch, leaves)
    done = False

    def traced(*leaves: Any) -> None:
        nonlocal done
        if not done:  # `tf.function` asks again after it has seen new variables.
            with lifting_variables(model):
                function(unflatten(structure, iter(leaves)))
        done = True

    specs = map(tf.type_spec_from_value, leaves)
    tf.function(traced, autograph=False).get_concrete_function(*specs)


def outside_trace(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with tf.init_scope():
        return function(*args, **kwargs)


@contextlib.contextmanager
def outside_step(model: keras.Model) -> Iterator[None]:
    with tf.init_scope(), strategy_scope(model):
        yield


def lifting_variables(model: keras.Model) -> Context:
    def lift(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        is_lazy = callable(arguments.get("initial_value"))
        return outside_trace(create, **arguments) if is_lazy else create(**arguments)

    return contextlib.nullcontext() if _tf.strategy_of(model) else tf.variable_creator_scope(lift)


def strategy_scope(model: keras.Model) -> Context:
    if tf.distribute.has_strategy() or model.distribute_strategy is tf.distribute.get_strategy():
        return contextlib.nullcontext()
    return model.distribute_strategy.scope()


def copies(variable: Any) -> Sequence[tf.Variable]:
    variable = variable.value if isinstance(variable, keras.Variable) else variable
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def snapshot(variables: Iterable[Any]) -> Callable[[], None]:
    values = [(copy, copy.read_value()) for variable in variables for copy in copies(variable)]

    def restore() -> None:
        for copy, value in values:
            copy.assign(value, read_value=False)

    return restore


def host_view(variable: keras.Variable) -> np.ndarray:
    return np.asarray(copies(variable)[0].value())


def checksum(variable: keras.Variable) -> int:
    return array_checksum(host_view(variable))  # A GPU sums no 32-bit integers for TensorFlow.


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


def composite_dtype(value: Any) -> Any:
    if not isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        return None
    return type_spec((None,) * len(value.shape), tf.type_spec_from_value(value))


def type_spec(shape: Any, dtype: Any) -> tf.TypeSpec:
    if isinstance(dtype, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, dtype.dtype, dtype.ragged_rank, dtype.row_splits_dtype)
    if isinstance(dtype, tf.SparseTensorSpec):
        return tf.SparseTensorSpec(shape, dtype.dtype)
    return tf.TensorSpec(shape, tf.as_dtype(dtype))


def sparse_tensor(indices: np.ndarray, values: np.ndarray, shape: Any) -> tf.SparseTensor:
    return tf.sparse.reorder(tf.SparseTensor(indices.astype(np.int64), values, shape))


def dense_if_needed(value: Any) -> Any:
    return tf.convert_to_tensor(value) if isinstance(value, tf.IndexedSlices) else value


def to_components(value: Any) -> list[Any]:
    return tf.nest.flatten(value, expand_composites=True)


def as_pipeline(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """It stays outside the step, so that XLA can compile a step whose raw inputs are strings."""
    traced = tf.function(function, reduce_retracing=True)
    chosen: list[Callable[[Any], Any]] = []

    def run(batch: Any) -> Any:
        with tf.device("CPU"), _tf.outside_strategy():
            leaves: list[Any] = []
            structure = flatten(batch, leaves)
            batch = unflatten(structure, map(as_tensor, leaves))
            if not chosen:
                chosen.append(function)  # With Grain, `fit` also runs what cannot be traced.
                with contextlib.suppress(Exception):
                    traced.get_concrete_function(batch)
                    chosen.append(traced)
            return chosen[-1](batch)

    return run


def as_tensor(value: Any) -> Any:
    return value if value is None or composite_dtype(value) else tf.convert_to_tensor(value)


def random_state() -> Any:
    """Returns the state from which `tf.random` seeds eager operations, if it has a seed."""
    context = _tf.eager_context()
    return None if attribute(context, "_seed") is None else attribute(context, "_rng").getstate()


# Keras divides a mean by the number of replicas, which is right only if all count as many values.
# It leaves a sum or a single number as it is. Below, each becomes the replica's estimate of the
# batch's loss, so that the estimates add up to that loss when each is weighed by its fraction.


@contextlib.contextmanager
def losses_of(model: keras.Model, shard: Shard) -> Iterator[None]:
    if shard.replicas == 1:
        yield
        return
    _warn_of_differences(model)
    meeting = functools.partial(_keeping_added_losses, model)
    stand_ins: dict[str, Any] = {
        _keras.REDUCE_LOSS: functools.partial(_reduced, shard, current_trace()),
        _keras.SCALE_LOSS: lambda _, value: value * shard.loss_scale,
        _keras.UNSCALE_LOSS: lambda _, value: value / shard.loss_scale,
    }
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():  # Each replica has a thread of its own.
            stack.enter_context(wrapped_in_thread(_keras.losses_module.target, name, stand_in))
        stack.enter_context(wrapped([tf.distribute.get_replica_context()], "merge_call", meeting))
        yield


def count_in_batch(shard: Shard, count: tf.Tensor) -> tf.Tensor:
    if shard.replicas == 1 or shard.is_copy:
        return count
    own = tf.zeros_like(count) if shard.is_empty else count
    return shard.weigh(tf.distribute.get_replica_context().all_reduce("SUM", own))


def _keeping_added_losses(model: keras.Model, merge_call: Any, *args: Any, **kwargs: Any) -> Any:
    """The other replicas run while this one waits for them, and all share the layers' lists."""
    lists = list(map(_keras.added_losses, _keras.all_layers(model)))
    copies = list(map(list, lists))
    result = merge_call(*args, **kwargs)
    for losses, copy in zip(lists, copies, strict=True):
        losses[:] = copy
    return result


def _warn_of_differences(model: keras.Model) -> None:
    """Warns of the built-in losses that depend on how a batch is split, and do not show it."""
    for loss in keras.tree.flatten(_keras.loss_as_given(model)[0]):
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        if isinstance(loss, keras.losses.Circle) or loss is keras.losses.circle:
            warn(
                "The circle loss compares each row only with those of its own replica, so training "
                "differs from that on one device."
            )
    is_regularized = any(layer.activity_regularizer for layer in _keras.all_layers(model))
    if is_regularized and not _keras.AVERAGES_ACTIVITY:
        warn(
            "Before Keras 3.14, an activity regularizer is weaker among replicas than on one "
            "device, by their number. Upgrade Keras."
        )


def _reduced(
    shard: Shard,
    trace: tf.Graph,
    usual: Callable[..., Any],
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    loss = usual(values, sample_weight, mask, reduction, dtype)
    is_single = ops.convert_to_tensor(values).shape.rank == 0
    if is_single and not shard.is_copy:
        warn(
            "A loss gives one number for all its rows, so the batch's loss is the mean of the "
            "replicas'. Unless that number is itself a mean over the rows, training differs from "
            "that on one device. Return a value for each row: for Dice and Tversky, pass `axis`."
        )
    if reduction in (None, "none") or (is_single and sample_weight is None and mask is None):
        return loss * shard.loss_scale
    loss = ops.sum(loss)  # Keras does not reduce an empty vector.
    if reduction == "sum":
        fraction = ops.cast(1 if shard.is_copy else shard.fraction, loss.dtype)
        return shard.loss_scale * ops.divide_no_nan(loss, fraction)
    count = _keras.loss_count(values, sample_weight, mask, reduction)
    if count is None or current_trace() is not trace:  # Replicas cannot meet inside a branch.
        return loss
    shard.counts.append(count)
    return loss * ops.cast(ops.divide_no_nan(count, count_in_batch(shard, count)), loss.dtype)
