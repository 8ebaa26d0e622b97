"""The source for batches that come one after another."""

import contextlib
import copy
import dataclasses
import itertools
import math
import operator
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kerasloop.checkpoint.schema import DataSignature
from kerasloop.data import randomness
from kerasloop.data.block import BatchSpec, Block, Shape
from kerasloop.data.leaves import as_leaf, flat_if_series
from kerasloop.data.model_use import noting_use, refers_to_model
from kerasloop.data.parts import part_specs
from kerasloop.data.source import Position, Source
from kerasloop.data.structure import Structure, describe, flatten, is_tuple, leaf_count
from kerasloop.utils.checks import warn

ENDLESS_LENGTH = 2**40  # Libraries write "endless" as `sys.maxsize`, and then divide it by batches.
_END = object()
_REPLAY_SECONDS = 0.1
_MOST_EMPTY_BATCHES = 1000  # In a row.


@dataclasses.dataclass(frozen=True)
class BatchRules:
    """The rules that a model sets for the batches of a stream."""

    model: keras.Model
    rows_match: bool  # Targets and weights need a row for each row of the inputs.
    packs_arrays: bool  # A `PyDataset`'s bare array `x` becomes `(x,)`, as in `fit`.
    flat_series: bool  # A pandas series gets no second axis.


class StreamSource(Source):
    """An iterator, which lasts one pass, or an iterable or a function, asked again for each."""

    def __init__(self, name: str, data: Any, rules: BatchRules) -> None:
        super().__init__(name)
        self.data = data
        self.restarts = not isinstance(data, Iterator)
        length, self.endless = self._measure()
        self.endless |= (length or 0) >= ENDLESS_LENGTH
        self.length = None if self.endless else length
        self.replays = not (hasattr(data, "state_dict") and hasattr(data, "load_state_dict"))
        self.may_hold_position = hasattr(data, "__iter__") or not self.replays
        self.uses_model = refers_to_model(data)
        self._rules = rules
        self._empty_batches = 0  # In a row.
        self._inputs_match = True  # In their rows, in every batch so far.
        self._iterator: Iterator[Any] | None = None
        self._structure: Structure = None
        self._first_length = length
        self._loaded_at = Position()  # Where a state was loaded.
        self._rest_of_loaded_pass = 0  # The batches that came after that place.

    def read(self, into: list[Block], count: int, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        iterator = self._current_iterator()
        tracks_state = self.tracks_position and not self.replays
        block, block_form = None, None
        for _ in range(count):
            batch = next(iterator, _END)
            if batch is _END:
                self.drained = True
                return
            structure, leaves = self._take_apart(batch)
            form = structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
            changed = block is not None and form != block_form
            if block is None or changed:
                spec = self._checked_spec(structure, leaves)
                # Loops such as `range(rows // size + 1)` end on an empty batch.
                if spec.is_empty and not self.is_distributed:
                    self._skip_empty_batch()
                    return
                self._empty_batches = 0
                block, block_form = Block.empty(spec, self.index, 1 if changed else None), form
                into.append(block)
            if tracks_state:
                block.iterator_states.append(self.iterator_state())
            block.append(leaves)
            self.index += 1
            is_full = changed or block.size == block.spec.capacity
            if is_full or self.uses_model or time.perf_counter() > deadline:
                return

    def end_pass(self) -> None:
        self._warn_if_state_sticks()
        self.close()
        self._call_hook("on_epoch_end")
        super().end_pass()

    def close(self) -> None:
        # What the user passed stays open, so that a later call can go on with it.
        if self._iterator is not self.data and self.restarts and hasattr(self._iterator, "close"):
            self._iterator.close()  # type: ignore[union-attr]
        self._iterator = None

    def iterator_state(self) -> Any:
        if self.replays:
            return None
        return {"state": copy.deepcopy(self._state()), "generators": randomness.of_source()}

    def users_state(self) -> Any:
        return None if self.replays else self.data.state_dict()

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        if self.uses_model:
            return contextlib.nullcontext()
        return noting_use(self._rules.model, lambda: setattr(self, "uses_model", True))

    def seek(self, position: Position, pass_limit: float, seen: Callable[[Block], None]) -> None:
        if self.replays:
            self._replay(position, pass_limit, seen)
        elif position.iterator_state is not None:
            self.close()
            self._loaded_at = Position(position.passes, 0 if self.replays_pass else position.index)
            self.passes, self.index, self.drained = position.passes, self._loaded_at.index, False
            self._load_state(position.iterator_state["state"])
            self._replay(position, math.inf, seen)
            randomness.restore(position.iterator_state["generators"])

    def skim(self, pass_limit: float) -> None:
        """Draws one batch, since a generator's code runs only then."""
        if not self.index:
            self.read([], 1, 0)

    def signature(self) -> DataSignature:
        return {"batches": self._first_length}

    def is_moved_by_others(self) -> bool:
        is_in_order = type(getattr(self.data, "sampler", None)).__name__ == "SequentialSampler"
        return self.replays and not is_in_order

    def is_in(self, value: Any) -> bool:
        return value is self.data

    # What differs between kinds of stream

    def _measure(self) -> tuple[int | None, bool]:
        """Returns the length of a pass, if known, and whether it is known to be endless."""
        if isinstance(self.data, itertools.cycle | itertools.repeat):
            return None, operator.length_hint(self.data, -1) < 0
        try:
            length = len(self.data)
        except Exception:  # Samplers have many ways to say that they do not know.
            return None, False
        return (None, True) if length == sys.maxsize else (length, False)

    def _open(self) -> Iterator[Any]:
        batching = getattr(self.data, "batch_sampler", None)
        samplers = [getattr(self.data, "sampler", None), getattr(batching, "sampler", None)]
        distinct: dict[int, Any] = {id(one): one for one in [*samplers, batching]}
        for sampler in distinct.values():
            if hasattr(sampler, "set_epoch"):  # How a torch loader is told to reshuffle.
                sampler.set_epoch(self.first_epoch + self.passes)
        if hasattr(self.data, "__iter__"):
            return iter(self.data)
        batches = self.data()
        if isinstance(batches, tuple | dict | np.ndarray) or not hasattr(batches, "__iter__"):
            raise TypeError(
                f"The function given as {self.name} must return an iterator or a list of batches. "
                f"It returned a {type(batches).__name__}."
            )
        return iter(batches)

    def _state(self) -> Any:
        return self.data.state_dict()

    def _load_state(self, state: Any) -> None:
        if not self.restarts:
            self._iterator = self._open()  # First, in case `__iter__` rewinds it.
        self.data.load_state_dict(state)

    # Helpers

    def _current_iterator(self) -> Iterator[Any]:
        if self._iterator is None:
            if not self.index:
                self._call_hook("on_epoch_begin")
            self._iterator = self._open()
            if type(self._iterator).__name__ == "DistributedIterator":
                raise TypeError(
                    f"Pass the distributed dataset itself as {self.name}, and not its iterator or "
                    "a function that returns it."
                )
        return self._iterator

    def _call_hook(self, name: str) -> None:
        if hasattr(self.data, name):
            getattr(self.data, name)()

    def _replay(self, position: Position, pass_limit: float, seen: Callable[[Block], None]) -> None:
        while (self.passes, self.index) < (position.passes, position.index):
            last_pass = self.passes == position.passes
            wanted = (position.index if last_pass else pass_limit) - self.index
            if self.drained or wanted <= 0:
                if last_pass:
                    return
                self.end_pass()
                continue
            blocks: list[Block] = []
            self.read(blocks, int(min(wanted, sys.maxsize // 2)), _REPLAY_SECONDS)
            for block in blocks:
                seen(block)

    def _skip_empty_batch(self) -> None:
        self._empty_batches += 1
        if self._empty_batches >= _MOST_EMPTY_BATCHES:
            raise ValueError(
                f"Cannot use {self.name}: it gave {self._empty_batches} batches in a row that "
                "have no rows."
            )
        self.index += 1

    def _warn_if_state_sticks(self) -> None:
        if not (self._loaded_at.index and self.drained):
            return
        later_passes = self.passes - self._loaded_at.passes
        if later_passes == 0:
            self._rest_of_loaded_pass = self.index - self._loaded_at.index
        elif later_passes == 1 and self.index == self._rest_of_loaded_pass > 0:
            warn(
                f"This resume is not exact: a whole pass of {self.name} gave only the {self.index} "
                "batches that were left of the resumed one. A state from `load_state_dict` must "
                "apply to the next `__iter__` alone."
            )

    def _where(self) -> str:
        return f"batch {self.index} of {self.name}"

    def _take_apart(self, batch: Any) -> tuple[Structure, list[Any]]:
        leaves: list[Any] = []
        try:
            structure = flatten(batch, leaves)
            if self._rules.flat_series:
                leaves = list(map(flat_if_series, leaves))
            return structure, list(map(as_leaf, leaves))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Cannot read {self._where()}: {error}") from error

    def _checked_spec(self, structure: Structure, leaves: list[Any]) -> BatchSpec:
        if not any(len(leaf.shape) for leaf in leaves):
            raise ValueError(
                f"Expected arrays with a row for each sample, but {self._where()} has none: "
                f"{describe(structure)} with the values {leaves!r}."
            )
        self._structure = self._structure or structure
        if self._structure != structure:
            raise ValueError(
                f"All batches must have one structure, but {self._where()} is "
                f"{describe(structure)} and those before it were {describe(self._structure)}."
            )
        spec = BatchSpec.of(self._structure, leaves)  # The first batch gives a dict its order.
        for part in part_specs(spec):
            if self._rules.rows_match and is_tuple(part.structure):
                self._check_rows(part)
        return dataclasses.replace(spec, dtypes=tuple(map(_native, spec.dtypes)))

    def _check_rows(self, spec: BatchSpec) -> None:
        _, _, parts = spec.structure
        if len(parts) > 3:
            raise ValueError(
                "Expected `x`, `(x, y)` or `(x, y, sample_weight)`, but "
                f"{self._where()} has {len(parts)} parts."
            )
        count = leaf_count(parts[0])
        inputs, others = _row_counts(spec.shapes[:count]), _row_counts(spec.shapes[count:])
        # Inputs of several lengths, such as a graph's nodes and edges, say nothing of the targets.
        self._inputs_match &= len(inputs) == 1
        if self._inputs_match and others - inputs:
            raise ValueError(
                f"Targets and weights need as many rows as the inputs, but {self._where()} has "
                f"{inputs.pop()} rows of inputs and {sorted(others)} of the others."
            )


def _native(dtype: Any) -> Any:
    return dtype.newbyteorder("=") if isinstance(dtype, np.dtype) and not dtype.isnative else dtype


def _row_counts(shapes: tuple[Shape, ...]) -> set[int]:
    return {shape[0] or 0 for shape in shapes if shape}
