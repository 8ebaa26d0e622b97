"""Sparing recurrent layers two copies that XLA would make at each position of a sequence.

Either can cost more than all the arithmetic, and leaving them out changes no number.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.backend.tensorflow import _tf
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.wrapping import wrapped

_BUILTIN_CELLS = keras.layers.GRUCell, keras.layers.LSTMCell, keras.layers.SimpleRNNCell


def lean_loops(layers: list[keras.Layer]) -> contextlib.AbstractContextManager[None]:
    return wrapped(filter(_has_builtin_loop, layers), "inner_loop", _lean_loop)


def _lean_loop(inner_loop: Any, *args: Any, **kwargs: Any) -> Any:
    layer = inner_loop.__self__
    with contextlib.ExitStack() as stack:
        # A user's code might assign to a variable, which `StatelessScope` would drop.
        if all(map(_is_builtin_cell, _cells(layer))):
            stack.enter_context(_weights_read_once(layer))
        if layer.return_sequences:
            stack.enter_context(_outputs_written_once())
        return inner_loop(*args, **kwargs)


def _weights_read_once(layer: keras.layers.RNN) -> keras.StatelessScope:
    """A loop's gradient keeps whatever each turn has read: under XLA, a copy of every weight."""
    values = [
        (weight, tf.convert_to_tensor(weight))
        for cell in _cells(layer)
        for weight in _keras.direct_weights(cell)
        if weight.dtype == cell.variable_dtype  # Mixed precision would round the gradient's sum.
    ]
    return keras.StatelessScope(values, initialize_variables=False)


@contextlib.contextmanager
def _outputs_written_once() -> Iterator[None]:
    """The gradient of a write clears its place in the list, for the sake of earlier writes there.

    XLA copies the whole list to do so, and the time grows with the square of the sequence's length.
    """
    graph = tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations())
    yield
    loops = (made for made in graph.get_operations()[earlier:] if "While" in made.type)
    for body in (body for loop in loops for body in _tf.called_graphs(loop)):
        # Each output is an `Identity`. A list that is not handed to the next turn is a cell's own.
        for carried in (tensor for output in body.outputs for tensor in output.op.inputs):
            if carried.op.type == "TensorListSetItem":
                _tf.wrap_gradient(carried.op, _without_clearing)


def _without_clearing(usual: Callable[..., Any], write: tf.Operation, gradients: tf.Tensor) -> Any:
    _, of_index, of_item = usual(write, gradients)
    return gradients, of_index, of_item


def _has_builtin_loop(layer: keras.Layer) -> bool:
    is_loop = isinstance(layer, keras.layers.RNN) and not layer.unroll
    return is_loop and not is_overridden(layer, "inner_loop")


def _cells(layer: keras.layers.RNN) -> list[Any]:
    return layer.cell.cells if type(layer.cell) is keras.layers.StackedRNNCells else [layer.cell]


def _is_builtin_cell(cell: Any) -> bool:
    if type(cell) not in _BUILTIN_CELLS or is_overridden(cell, "call"):
        return False
    activations = cell.activation, getattr(cell, "recurrent_activation", cell.activation)
    return all(activation in vars(keras.activations).values() for activation in activations)
