"""The functions of `base.py` on TensorFlow."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasloop import _keras, _tf
from kerasloop.backend.base import (
    Context,
    Objectives,
    Scalars,
    Scope,
    array_checksum,
    replica_states,
)
from kerasloop.utils.introspection import held_by
from kerasloop.utils.nest import flatten, unflatten
from kerasloop.utils.wrapping import attribute, wrapped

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
    structure, leaves = flatten(batch)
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
        found |= replica_states(model)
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


def as_plain(leaf: Any) -> Any:
    if isinstance(leaf, tf.SparseTensor):
        return "sparse", *map(as_plain, (leaf.indices, leaf.values, leaf.dense_shape))
    if isinstance(leaf, tf.RaggedTensor):
        return "ragged", as_plain(leaf.values), as_plain(leaf.row_splits), leaf.shape[1]
    return "dense", leaf.numpy(), leaf.dtype.name


def from_plain(plain: Any) -> Any:
    kind, *parts = plain
    if kind == "dense":
        return tf.constant(*parts)
    if kind == "sparse":
        return tf.SparseTensor(*map(from_plain, parts))
    values, splits, length = from_plain(parts[0]), from_plain(parts[1]), parts[2]
    if length is None:
        return tf.RaggedTensor.from_row_splits(values, splits)
    rows = tf.size(splits, splits.dtype) - 1
    return tf.RaggedTensor.from_uniform_row_length(values, tf.cast(length, splits.dtype), rows)


def rows_of(leaf: Any, start: int, stop: int) -> Any:
    if not isinstance(leaf, tf.SparseTensor):
        return leaf[start:stop]
    size = tf.concat([[stop - start], leaf.dense_shape[1:]], axis=0)
    part = tf.sparse.slice(leaf, [start] + [0] * (leaf.shape.rank - 1), size)
    part.set_shape([stop - start, *leaf.shape[1:]])
    return part


def as_pipeline(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """It stays outside the step, so that XLA can compile a step whose raw inputs are strings."""
    traced = tf.function(function, reduce_retracing=True)
    chosen: list[Callable[[Any], Any]] = []

    def run(batch: Any) -> Any:
        with tf.device("CPU"), _tf.outside_strategy():
            structure, leaves = flatten(batch)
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


def sum_over_replicas(value: tf.Tensor) -> tf.Tensor:
    return tf.distribute.get_replica_context().all_reduce("SUM", value)


def meeting_replicas(model: keras.Model) -> Context:
    meeting = functools.partial(_keeping_added_losses, model)
    return wrapped([tf.distribute.get_replica_context()], "merge_call", meeting)


def _keeping_added_losses(model: keras.Model, merge_call: Any, *args: Any, **kwargs: Any) -> Any:
    """The other replicas run while this one waits for them, and all share the layers' lists."""
    lists = list(map(_keras.added_losses, _keras.all_layers(model)))
    copies = list(map(list, lists))
    result = merge_call(*args, **kwargs)
    for losses, copy in zip(lists, copies, strict=True):
        losses[:] = copy
    return result
