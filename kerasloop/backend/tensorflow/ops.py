"""The operations inside a step that `keras.ops` cannot do alike on every backend."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.backend.protocol import Objectives, Scalars
from kerasloop.backend.tensorflow import _tf
from kerasloop.backend.tensorflow.probing import probing
from kerasloop.utils.private import attribute


def gradients(function: Objectives, variables: Mapping[str, Any]) -> tuple[Any, Any]:
    """Takes one backward pass for each distinct objective."""
    with tf.GradientTape(persistent=len(variables) > 1) as tape:
        objectives, rest = function()
    found: dict[str, Any] = {}
    for objective in {id(value): value for value in objectives.values()}.values():
        sharing = {name: variables[name] for name in variables if objectives[name] is objective}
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


def apply(optimizer: keras.Optimizer, gradients: Any, variables: Any) -> None:
    optimizer.apply(gradients, variables)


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


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def is_eager(model: keras.Model) -> bool:
    return tf.executing_eagerly() and _tf.strategy_of(model) is None
