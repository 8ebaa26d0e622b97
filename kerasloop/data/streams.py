"""Streams: data whose batches come one after another, and how it is drawn from."""

import contextlib
import copy
import functools
import itertools
import numbers
import operator
import reprlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasloop import _keras, backend
from kerasloop.data import randomness
from kerasloop.data.batch import MAX_BLOCK_STEPS, OPAQUE, BatchSpec, Block, arrays_in, split_parts
from kerasloop.data.convert import as_leaf, as_step_leaf, is_array
from kerasloop.data.source import Order, Reading
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import reachable
from kerasloop.utils.nest import LEAF, Structure, flatten, leaf_count, parts_of, unflatten
from kerasloop.utils.wrapping import wrapped

ENDLESS_LENGTH = 2**40  # Libraries write "endless" as `sys.maxsize`, and then divide it by batches.
_END = object()
_REPLAY_SECONDS = 0.1
_MOST_EMPTY_BATCHES = 1000  # In a row.
MAX_CACHED_BYTES = 1 << 30
_LEAST_BATCH_BYTES = 4 << 10  # So that an endless stream of tiny batches is soon refused too.

_READING_METHODS = ("__call__", "__getitem__", "__iter__", "__next__")


class Drawn(NamedTuple):
    """Batches that were drawn from a stream."""

    block: Block
    first: int  # The index of the first in its pass.
    marks: list[State]  # The place after each, if the stream can save its position.


class Stream:
    """An iterator, which lasts one pass, or an iterable or a function, asked again for each."""

    shapes_vary: bool | None = None
    replays_pass = False  # Its state leads only to the start of a pass, which is then read again.
    reads_in_background = False  # On threads of its own, however little is asked of it.
    is_distributed = False
    is_alike = obeys_auto_shard = False  # As for a `Source`.

    def __init__(self, reading: Reading, data: Any) -> None:
        self.reading = reading
        self.data = data
        self.passes = self.index = 0  # Of the next batch to draw.
        self.drained = False  # This pass has no more batches.
        self.restarts = not isinstance(data, Iterator)
        length, self.endless = self._measure()
        self.endless |= (length or 0) >= ENDLESS_LENGTH
        self.length = None if self.endless else length
        self.replays = not (hasattr(data, "state_dict") and hasattr(data, "load_state_dict"))
        self.may_hold_position = hasattr(data, "__iter__") or not self.replays
        self.uses_model = _refers_to_model(data)  # As far as has been seen.
        self.order = Order(shuffles=False)
        self.first_epoch = reading.first_epoch
        self._first_length = length
        self._iterator: Any = None
        self._structure: Structure = None  # Of the last batch.
        self._empty_batches = 0  # In a row.
        self._inputs_match = True  # In their rows, in every batch so far.
        self._is_torch = keras.config.backend() == "torch"
        self.is_loader = hasattr(data, "collate_fn")
        # A custom step gets its containers as from `fit`, which passes on a loader's batches.
        is_passed_on = self.is_loader and self._is_torch and reading.class_weight is None
        self._is_opaque = reading.keeps_containers and is_passed_on
        sequence = list if self._is_torch else None
        self._nesting = (sequence, False) if reading.keeps_containers else (tuple, True)

    def draw(self, into: list[Drawn], count: int, seconds: float) -> None:
        """Appends up to `count` batches. Those before an error are in `into` when it is raised."""
        deadline = time.perf_counter() + seconds
        iterator = self._current_iterator()
        takes_marks = self.reading.folder is not None and not self.replays
        count = 1 if self._is_torch else count  # Only a compiled loop gains from stacking.
        block, block_form = None, None
        for _ in range(count):
            if (batch := next(iterator, _END)) is _END:
                self.drained = True
                return
            structure, leaves = self._take_apart(batch)
            form = count > 1 and (structure, [(leaf.shape, leaf.dtype) for leaf in leaves])
            changed = block is not None and form != block_form
            if block is None or changed:
                if (spec := self._checked_spec(structure, leaves)) is None:
                    return
                room = 1 if changed or count == 1 else spec.capacity
                block, block_form = Block.of(spec, capacity=room), form
                into.append(Drawn(block, self.index, []))
            if takes_marks:
                into[-1].marks.append(self.mark())
            block.append(leaves)
            self.index += 1
            is_full = changed or block.size == block.spec.capacity
            if is_full or self.uses_model or time.perf_counter() > deadline:
                return

    def end_pass(self) -> None:
        self.close()
        self._call_hook("on_epoch_end")
        self.passes, self.index, self.drained = self.passes + 1, 0, False

    def close(self) -> None:
        # What the user passed stays open, so that a later call can go on with it.
        if self._iterator is not self.data and self.restarts and hasattr(self._iterator, "close"):
            self._iterator.close()
        self._iterator = None

    def watching(self) -> contextlib.ExitStack:
        """Surrounds its code, to notice any call of a layer or of `predict`, or a variable read."""

        def reading_state(read: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(read, name, *args, **kwargs)
            return using(call) if name in _keras.READ_BY_LAYERS_AND_VARIABLES else call()

        def using(use: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.uses_model = True
            if threading.get_ident() == reader:  # A step's own Python would wait for itself.
                with self.reading.launching:
                    pass
            return use(*args, **kwargs)

        stack, reader = contextlib.ExitStack(), threading.get_ident()
        if not self.uses_model:
            module, model = _keras.state_module.target, self.reading.model
            stack.enter_context(wrapped([module], _keras.READ_STATE, reading_state))
            for method in ("make_predict_function", "make_test_function"):  # A trace runs no layer.
                stack.enter_context(wrapped([model], method, using))
        return stack

    def sample(self, rows: int) -> Block | None:
        """Returns zeros in the form of a batch, if that is declared."""
        return None

    def signature(self) -> State:
        return {"batches": self._first_length}

    # Resuming

    def mark(self) -> State:
        """Returns the present place, unless it `replays`."""
        return {"state": copy.deepcopy(self._state()), "generators": randomness.of_source()}

    def users_state(self) -> Any:
        """Returns what the user's own `state_dict` gives now, and moves nothing."""
        return None if self.replays else self.data.state_dict()

    def rewind(self, state: State, afresh: bool) -> None:
        self.order.rewind(state, afresh)
        if not afresh:
            self.first_epoch = state["first_epoch"]
            self.uses_model |= state["uses_model"]

    def count_from(self, index: int) -> None:
        """Takes an iterator to stand at that batch."""
        self.index = index

    def jump(self, passes: int, index: int, mark: State) -> None:
        self.close()
        self.passes, self.index, self.drained = passes, 0 if self.replays_pass else index, False
        self._load_state(mark["state"])

    def replay(self, index: float, seen: Callable[[Drawn], bool]) -> None:
        """Draws up to that batch of this pass, or until `seen` returns false."""
        while self.index < index and not self.drained:
            drawn: list[Drawn] = []
            self.draw(drawn, int(min(index - self.index, MAX_BLOCK_STEPS)), _REPLAY_SECONDS)
            if not min(map(seen, drawn), default=True):
                return

    def skim(self, limit: float) -> None:
        """Does the least with a pass of `limit` batches that leaves later ones as they were."""
        self.replay(1, lambda _: True)  # A generator's code runs only at a draw.

    # What differs between kinds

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
                f"The function given as {self.reading.name} must return an iterator or a list of "
                f"batches. It returned a {type(batches).__name__}."
            )
        return iter(batches)

    def _state(self) -> Any:
        return self.data.state_dict()

    def _load_state(self, state: Any) -> None:
        if not self.restarts:
            self._iterator = self._open()  # First, in case `__iter__` rewinds it.
        self.data.load_state_dict(state)

    # Helpers

    def _current_iterator(self) -> Any:
        if self._iterator is None:
            if not self.index:
                self._call_hook("on_epoch_begin")
            self._iterator = self._open()
            if type(self._iterator).__name__ == "DistributedIterator":
                raise TypeError(
                    f"Pass the distributed dataset itself as {self.reading.name}, and not its "
                    "iterator or a function that returns it."
                )
        return self._iterator

    def _call_hook(self, name: str) -> None:
        if hasattr(self.data, name):
            getattr(self.data, name)()

    def _take_apart(self, batch: Any) -> tuple[Structure, list[Any]]:
        if self._is_opaque:
            return LEAF, [batch]
        convert = self._torch_leaf if self._is_torch else as_step_leaf
        try:
            structure, leaves = flatten(batch, *self._nesting)
            return structure, list(map(convert, leaves))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Cannot read {self._where()}: {error}") from error

    def _torch_leaf(self, leaf: Any) -> Any:
        """A step on PyTorch is plain Python, so only the data of other libraries is converted."""
        is_custom = self.reading.has_custom_step  # For any other, the runner makes tensors dense.
        if ops.is_tensor(leaf):
            return leaf if is_custom else leaf.detach()
        is_data = is_array(leaf) or isinstance(leaf, numbers.Number | list)
        if not is_data or isinstance(leaf, str | bytes):
            return leaf
        return backend.dense_if_needed(as_leaf(leaf)) if is_custom else as_leaf(leaf)

    def _checked_spec(self, structure: Structure, leaves: list[Any]) -> BatchSpec | None:
        """Returns None for a batch without rows, as `range(rows // size + 1)` may end on."""
        if self._is_opaque:
            return BatchSpec(LEAF, ((),), (OPAQUE,))
        if structure != self._structure:  # Otherwise a dict keeps the order of the batch before.
            self._structure = structure
        spec = BatchSpec.of(self._structure, leaves)
        rows = [shape[0] for shape in spec.shapes if shape]
        if not (rows or self.reading.has_custom_step):
            raise ValueError(
                f"Expected arrays with a row for each sample, but {self._where()} has none: "
                f"{reprlib.repr(unflatten(structure, iter(leaves)))}."
            )
        if not self.reading.has_custom_loss:
            for part in split_parts(Block(spec, leaves)):
                self._check_rows(part.spec)
        if any(rows) or not rows or self.is_distributed:  # A graph may lack edges, and have nodes.
            self._empty_batches = 0
            return spec
        self._empty_batches, self.index = self._empty_batches + 1, self.index + 1
        if self._empty_batches >= _MOST_EMPTY_BATCHES:
            raise ValueError(
                f"Cannot use {self.reading.name}: it gave {self._empty_batches} batches in a row "
                "that have no rows."
            )
        return None

    def _check_rows(self, spec: BatchSpec) -> None:
        if len(parts := parts_of(spec.structure)) > 3:
            raise ValueError(
                "Expected `x`, `(x, y)` or `(x, y, sample_weight)`, but "
                f"{self._where()} has {len(parts)} parts."
            )
        count = leaf_count(parts[0])
        inputs = {shape[0] or 0 for shape in spec.shapes[:count] if shape}
        others = {shape[0] or 0 for shape in spec.shapes[count:] if shape}
        # Inputs of several lengths, such as a graph's nodes and edges, say nothing of the targets.
        self._inputs_match &= len(inputs) == 1
        if self._inputs_match and others - inputs:
            raise ValueError(
                f"Targets and weights need as many rows as the inputs, but {self._where()} has "
                f"{inputs.pop()} rows of inputs and {sorted(others)} of the others."
            )

    def _where(self) -> str:
        return f"batch {self.index} of {self.reading.name}"


class CachedStream(Stream):
    """A validation set that is a one-shot iterator. It is read once, and kept for every pass."""

    def __init__(self, reading: Reading, data: Any) -> None:
        super().__init__(reading, data)
        self.restarts, self.replays = True, False
        self._kept: list[Block] = []

    def users_state(self) -> None:
        return None

    _state = users_state

    def _load_state(self, state: Any) -> None:
        """The iterator of a new process gives the batches again."""

    def _open(self) -> Iterator[Any]:
        nbytes = 0
        for batch in self.data:
            structure, leaves = super()._take_apart(batch)
            self._kept.append(Block.of(BatchSpec.of(structure, leaves), leaves).copy(0))
            nbytes += max(sum(array.nbytes for array in arrays_in(leaves)), _LEAST_BATCH_BYTES)
            if nbytes > MAX_CACHED_BYTES:
                raise ValueError(
                    f"Cannot keep the batches of {self.reading.name}, a one-shot iterator, for "
                    f"later validations: they pass 1 GiB at batch {len(self._kept)}. Pass a "
                    "function that returns the iterator or, if it is endless, give "
                    "`validation_steps`."
                )
        self.length = len(self._kept)
        return iter(self._kept)

    def _take_apart(self, batch: Any) -> tuple[Structure, list[Any]]:
        return batch.spec.structure, (batch.copy(0) if self._is_torch else batch).leaves(0)


def _refers_to_model(data: Any) -> bool:
    """Tells whether a source names a layer, a variable or an optimizer, which it may use later."""
    methods = [getattr(type(data), name, None) for name in _READING_METHODS]
    found = reachable([data, *getattr(data, "__dict__", {}).values(), *methods])
    return any(isinstance(one, keras.Layer | keras.Variable | keras.Optimizer) for one in found)
