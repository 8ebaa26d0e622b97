"""Transforms of a block just before its steps: sparse targets, class weights and float64."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasloop.data.block import BatchSpec, Block
from kerasloop.data.dtypes import floatx, loses_digits
from kerasloop.data.structure import LEAF, describe, is_tuple, leaf_count
from kerasloop.utils.checks import error_message, warn


def dense_targets(block: Block) -> Block:
    """Makes sparse targets and weights dense, which the losses of Keras need."""
    spec = block.spec
    if spec.stacks or not is_tuple(spec.structure):
        return block
    columns, dtypes = list(block.columns), list(spec.dtypes)
    for index in range(leaf_count(spec.structure[2][0]), len(columns)):
        if hasattr(leaf := columns[index][0], "indices"):
            is_torch = hasattr(leaf, "to_dense")  # There Keras has no sparse tensors.
            dense = leaf.to_dense() if is_torch else keras.ops.convert_to_tensor(leaf, sparse=False)
            columns[index] = keras.ops.convert_to_numpy(dense)[None]
            dtypes[index] = columns[index].dtype
    spec = dataclasses.replace(spec, dtypes=tuple(dtypes), most_batches=1)
    return dataclasses.replace(block, spec=spec, columns=columns)


class ClassWeights:
    """The transform that turns `class_weight` into each batch's sample weights."""

    def __init__(self, class_weight: Any) -> None:
        expected = "a dict from class indices to numbers"
        message = error_message("class_weight", expected, class_weight)
        if not isinstance(class_weight, Mapping):
            raise TypeError(message)
        try:
            table = {int(label): float(weight) for label, weight in class_weight.items()}
        except (TypeError, ValueError):
            raise ValueError(message) from None
        table = table or {0: 1.0}
        self._labels = np.array(sorted(table))
        self._weights = np.array([table[label] for label in sorted(table)])

    def __call__(self, block: Block) -> Block:
        """Returns a block of `(x, y, sample_weight)`. A class that is not listed weighs 1."""
        spec = block.spec
        parts: Any = spec.structure[2] if is_tuple(spec.structure) else ()
        if parts[1:] not in ((LEAF,), (LEAF, None)) or not isinstance(spec.dtypes[-1], np.dtype):
            raise ValueError(
                "`class_weight` needs batches `(x, y)`, with one array of labels and no "
                f"`sample_weight`. Received batches {describe(spec.structure)}."
            )
        labels = block.columns[-1][: block.size]
        if labels.ndim > 2:
            labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(axis=-1)
        labels = np.round(labels).astype(np.int64)
        found = np.searchsorted(self._labels, labels).clip(max=len(self._labels) - 1)
        weights = np.where(self._labels[found] == labels, self._weights[found], 1).astype(floatx())
        weighted = BatchSpec(
            (tuple, None, (parts[0], LEAF, LEAF)),
            (*spec.shapes, weights.shape[1:]),
            (*spec.dtypes, weights.dtype),
            spec.most_batches,
        )
        return dataclasses.replace(block, spec=weighted, columns=[*block.columns, weights])


def narrowed(block: Block) -> Block:
    columns, dtypes = list(block.columns), list(block.spec.dtypes)
    for index, dtype in enumerate(dtypes):
        if isinstance(dtype, np.dtype) and dtype == np.float64 != floatx():
            with np.errstate(over="ignore"):
                columns[index] = columns[index][: block.size].astype(floatx())
            dtypes[index] = floatx()
    spec = dataclasses.replace(block.spec, dtypes=tuple(dtypes))
    return dataclasses.replace(block, spec=spec, columns=columns)


class Narrowing:
    """The transform of float64 to `floatx`. It warns once if a whole number loses digits."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._warned = False

    def __call__(self, block: Block) -> Block:
        result = narrowed(block)
        changed = (a for a, b in zip(block.columns, result.columns, strict=True) if a is not b)
        if not self._warned and any(loses_digits(column[: block.size]) for column in changed):
            self._warned = True
            warn(
                f"Large float64 values of {self._name} lose digits: they become {floatx()} "
                "before the step. To keep them, yield integers, or give the model a float64 layer."
            )
        return result
