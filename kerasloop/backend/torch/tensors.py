"""Conversions between blocks and torch's tensors, the sparse ones included."""

from typing import Any

import keras
import numpy as np
import torch

from kerasloop.backend.shared.runner import has_strings
from kerasloop.data.block import Block
from kerasloop.data.structure import unflatten


def is_composite(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_sparse


def composite_dtype(leaf: torch.Tensor) -> Any:
    return "sparse", leaf.dtype


def sparse_tensor(indices: np.ndarray, values: np.ndarray, shape: Any) -> torch.Tensor:
    places = torch.tensor(indices.T, dtype=torch.int64)
    return torch.sparse_coo_tensor(places, torch.tensor(values), [*shape], check_invariants=True)


def to_components(value: Any) -> list[Any]:
    if not is_composite(value):
        return [value]
    entries = value.coalesce().cpu()
    return [entries.indices(), entries.values()]


def on_device(block: Block) -> list[Any]:
    """Returns the block's columns, each copied to Keras's device in one piece."""
    if "columns" not in block.tensors:
        block.tensors["columns"] = [_column(column[: block.size]) for column in block.columns]
    return block.tensors["columns"]


def _column(batches: Any) -> Any:
    if has_strings(batches):
        return batches
    if isinstance(batches, list):  # Keras has no sparse operations on this backend.
        return [keras.ops.convert_to_tensor(batch.to_dense()) for batch in batches]
    # Without a dtype, Keras would narrow int64, which loses digits and which torch's losses need.
    return keras.ops.convert_to_tensor(batches, batches.dtype.name)


def batch_at(block: Block, index: int) -> Any:
    # A copy has the same alignment wherever it was in its block, and so rounds alike. A step may
    # also change it in place.
    leaves = (c[index] if has_strings(c) else c[index].clone() for c in on_device(block))
    return unflatten(block.spec.structure, leaves)
