"""Conversions between blocks and JAX's arrays, the sparse ones included."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from kerasloop.backend.jax.placement import Placement
from kerasloop.backend.shared.runner import has_strings, strings_error
from kerasloop.data.block import Block, BlockSlice
from kerasloop.data.source import Source
from kerasloop.data.structure import Structure, unflatten


def is_composite(value: Any) -> bool:
    return isinstance(value, BCOO)


def composite_dtype(leaf: BCOO) -> Any:
    return "sparse", leaf.dtype


def sparse_tensor(indices: np.ndarray, values: np.ndarray, shape: Any) -> BCOO:
    """Pads the entries to a power of two, since each number of them is compiled anew."""
    missing = (1 << len(values).bit_length()) - len(values)
    indices = np.concatenate([indices, np.tile([*shape], (missing, 1))])  # JAX skips these.
    return BCOO((jnp.asarray(np.pad(values, (0, missing))), jnp.asarray(indices)), shape=[*shape])


def to_components(value: Any) -> list[Any]:
    return [value.indices, value.data] if is_composite(value) else [value]


def traced_batch(structure: Structure, leaves: list[Any]) -> Any:
    """Returns the batch as a compiled `fit` or `predict` sees it: JAX sorts each dict's keys."""
    return jax.tree.map(lambda leaf: leaf, unflatten(structure, iter(leaves)))


def end_of_usable(batches: BlockSlice, source: Source) -> int:
    """Returns where the batches end whose integers JAX can hold. Raises if the first is none."""
    block, start, stop = batches
    if "too large" not in block.tensors:  # By the index of a batch, such an integer of it.
        block.tensors["too large"] = found = {}
        for column in block.columns:
            if isinstance(column, np.ndarray) and column.dtype.kind in "iu" and column.itemsize > 4:
                wide = column[: block.size]
                is_lost = _narrowed(wide, source) != wide
                for index in np.flatnonzero(is_lost.reshape(block.size, -1).any(axis=1)):
                    found[index] = np.extract(is_lost[index], wide[index])[0]
    if start in (found := block.tensors["too large"]):
        raise ValueError(
            f"The batches of {source.name} hold the integer {found[start]}, which JAX would cut "
            "to 32 bits. Make it smaller or drop it, or set `JAX_ENABLE_X64=1`."
        )
    return int(min([stop, *(index for index in found if index > start)]))


def leaves_at(block: Block, index: int, source: Source, placement: Placement) -> list[Any]:
    """Returns the leaves of one batch, on the device."""
    if index not in block.tensors:
        leaves = [column[index : index + 1] for column in block.columns]
        leaves = [
            c[0] if isinstance(c, list) else _put(_narrowed(c, source)[0], placement, False)
            for c in leaves
        ]
        block.tensors = {key: t for key, t in block.tensors.items() if isinstance(key, str)}
        block.tensors[index] = leaves
    return block.tensors[index]


def stacked(block: Block, source: Source, placement: Placement) -> list[jax.Array]:
    """Returns the block's columns on the device, always with the length of its capacity."""
    if "columns" not in block.tensors:
        columns = (_padded(column, block, source) for column in block.columns)
        block.tensors["columns"] = [_put(column, placement, True) for column in columns]
    return block.tensors["columns"]


def _padded(column: np.ndarray, block: Block, source: Source) -> np.ndarray:
    batches = _narrowed(column[: block.size], source)
    if (len(column), column.dtype) == (block.spec.capacity, batches.dtype):
        return column
    padded = np.empty((block.spec.capacity, *column.shape[1:]), batches.dtype)
    padded[: block.size] = batches
    return padded


def _narrowed(batches: np.ndarray, source: Source) -> np.ndarray:
    """Returns the batches in the dtype that JAX gives them, which as a rule has 32 bits."""
    if has_strings(batches):
        raise strings_error(source)
    if batches.dtype.itemsize < 8:
        return batches
    with warnings.catch_warnings(action="ignore"):
        return batches.astype(jnp.asarray(np.empty(0), batches.dtype).dtype, copy=False)


def _put(array: np.ndarray, placement: Placement, is_stacked: bool) -> jax.Array:
    sharding = placement.of_batch(array.shape[is_stacked:], is_stacked)
    if array.itemsize < 8:
        return jax.device_put(array, sharding)
    return jnp.asarray(array, array.dtype, device=sharding)
