"""The seam between the loop and the library that computes. Each backend is a folder here."""

import functools

import keras

from kerasloop.backend.protocol import Backend

SUPPORTED = ("tensorflow",)


@functools.cache
def backend() -> Backend:
    """Returns the backend that Keras uses. It is imported only now."""
    if (name := keras.config.backend()) not in SUPPORTED:
        raise RuntimeError(f"`fit_custom` needs the TensorFlow backend; Keras uses {name}.")
    from kerasloop.backend import tensorflow

    return tensorflow
