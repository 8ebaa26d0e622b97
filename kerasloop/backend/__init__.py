"""The seam between the loop and the library that computes. Each backend is a folder here."""

import keras

from kerasloop.backend.protocol import Backend

# The engines of each backend, beside "auto".
ENGINES = {
    "tensorflow": ("xla", "graph", "eager"),
    "jax": ("xla", "eager"),
    "torch": ("compile", "eager"),
}
_imported: list[Backend] = []  # Not `functools.cache`, of which `torch.compile` warns.


def backend() -> Backend:
    """Returns the backend that Keras uses. It is imported only now."""
    if not _imported:
        _imported.append(_import(keras.config.backend()))
    return _imported[0]


def _import(name: str) -> Backend:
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
