"""A stream's float64 as `floatx`, for code of the user's own that mixes it with the outputs."""

import dataclasses
import warnings

import numpy as np

from kerasloop.data.block import Block
from kerasloop.data.dtypes import floatx, loses_digits


def narrowed(block: Block) -> Block:
    columns, kinds = list(block.columns), list(block.layout.kinds)
    for index, kind in enumerate(kinds):
        if isinstance(kind, np.dtype) and kind == np.float64 != floatx():
            with np.errstate(over="ignore"):
                columns[index] = columns[index][: block.size].astype(floatx())
            kinds[index] = floatx()
    layout = dataclasses.replace(block.layout, kinds=tuple(kinds))
    return dataclasses.replace(block, layout=layout, columns=columns)


class Narrowing:
    """Narrows the blocks of one source, and warns once if that costs a whole number its digits."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._warned = False

    def __call__(self, block: Block) -> Block:
        result = narrowed(block)
        changed = (a for a, b in zip(block.columns, result.columns, strict=True) if a is not b)
        if not self._warned and any(loses_digits(column[: block.size]) for column in changed):
            self._warned = True
            warnings.warn(
                f"Large float64 values of {self._name} lose digits: they become {floatx()} for "
                "a step, a loss or a metric of your own. To keep them, yield integers, or give "
                "the model a float64 layer.",
                stacklevel=2,
            )
        return result
