"""`class_weight`, turned into sample weights for any source."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from kerasloop.checks import wrong
from kerasloop.data.block import Block, Layout
from kerasloop.data.dtypes import floatx
from kerasloop.data.nesting import LEAF, describe, is_tuple


class ClassWeights:
    """Adds to each batch the weights of its labels."""

    def __init__(self, class_weight: Any) -> None:
        message = wrong("class_weight", "a dict from class indices to numbers", class_weight)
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
        layout = block.layout
        parts: Any = layout.skeleton[2] if is_tuple(layout.skeleton) else ()
        if parts[1:] not in ((LEAF,), (LEAF, None)) or not isinstance(layout.kinds[-1], np.dtype):
            raise ValueError(
                "`class_weight` needs batches `(x, y)`, with one array of labels and no "
                f"`sample_weight`. Received batches {describe(layout.skeleton)}."
            )
        labels = block.columns[-1][: block.size]
        if labels.ndim > 2:
            labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(axis=-1)
        labels = np.round(labels).astype(np.int64)
        found = np.searchsorted(self._labels, labels).clip(max=len(self._labels) - 1)
        weights = np.where(self._labels[found] == labels, self._weights[found], 1).astype(floatx())
        weighted = Layout(
            (tuple, None, (parts[0], LEAF, LEAF)),
            (*layout.shapes, weights.shape[1:]),
            (*layout.kinds, weights.dtype),
        )
        return dataclasses.replace(block, layout=weighted, columns=[*block.columns, weights])
