"""Keeping XLA from deriving a random operation's key anew for each number that it draws.

On a CPU, that can make a dropout mask cost more than the layers around it. A barrier after the key
changes no number.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasloop.backend.tensorflow import _tf
from kerasloop.backend.tensorflow.analysis import has_accelerator


def keys_derived_once(layers: list[keras.Layer]) -> contextlib.AbstractContextManager[None]:
    """Spares a model with convolutions. It will want the graph, which would need a new trace."""
    if has_accelerator() or any("Conv" in type(layer).__name__ for layer in layers):
        return contextlib.nullcontext()
    return _tf.watching_operations(_behind_barrier)


def _behind_barrier(kind: str, _: Any, outputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor] | None:
    if kind != "StatelessRandomGetKeyCounter" or tf.executing_eagerly():
        return None
    return _tf.optimization_barrier(*outputs)
