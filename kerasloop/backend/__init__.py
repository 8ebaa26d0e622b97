"""The seam between the loop and the library that computes. Each backend is a folder here."""

import functools

import keras

from kerasloop.backend.protocol import Backend

# The engines of each backend, beside "auto".
ENGINES = {
    "tensorflow": ("xla", "graph", "eager"),
    "jax": ("xla", "eager"),
    "torch": ("compile", "eager"),
}


@functools.cache
def backend() -> Backend:
    """Returns the backend that Keras uses. It is imported only now."""
    name = keras.config.backend()
    if name == "tensorflow":
        from kerasloop.backend import tensorflow

        return tensorflow
    if name == "jax":
        from kerasloop.backend import jax

        return jax
    if name == "torch":
        from kerasloop.backend import torch

        return torch
    raise RuntimeError(f"kerasloop trains on TensorFlow, JAX and PyTorch; Keras uses {name}.")
