"""What all sources have in common, and the source for arrays."""

import abc
import dataclasses
import functools
import math
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasloop import backend
from kerasloop.backend.base import Context
from kerasloop.data.batch import BatchSpec, Block, checksum, joined_parts
from kerasloop.data.cluster import Cluster
from kerasloop.data.convert import CompositeRows, by_rows, floatx, is_stream
from kerasloop.utils.checks import error_message
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import is_overridden, pipeline_class, updates_of
from kerasloop.utils.nest import LEAF, flatten

LIST_OF_BATCHES = (
    "A list is read as the inputs of one model. For a list of batches, pass `lambda: batches`."
)
_USE_ZIP = "To read several sources side by side, pass `kerasloop.Zip({name: source})`."
# How many numbers of an array go into its checksum. A larger one is sampled in so many places.
_CHECKED_IN_MEMORY, _CHECKED_ELSEWHERE, _CHECKED_PLACES = 1 << 25, 1 << 17, 16


class SourceInterrupted(BaseException):
    """The exception with which a signal breaks into a source that is being read.

    It has an argument if the source caught it, and then gave who knows what.
    """


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """The terms on which one data argument is read."""

    model: keras.Model
    method: str  # The step that takes the batches.
    name: str  # For messages, such as "the training data".
    argument: str  # As the user would write it.
    interruptible: Callable[[], Context]  # Surrounds each read.
    launching: Context  # Entered before a source first uses the model, to wait for any steps.
    cluster: Cluster
    folder: pathlib.Path | None = None  # Of the call's checkpoint.
    batch_size: int | None = None
    steps: int | None = None
    shuffle: bool | str = False
    class_weight: Any = None
    first_epoch: int = 0  # The number that a sampler gets for the first pass.
    is_validation: bool = False
    place: str = ""  # Only of a member: its index in each `Zip` around it.

    @functools.cached_property
    def has_custom_step(self) -> bool:
        return is_overridden(self.model, self.method)

    @functools.cached_property
    def is_task(self) -> bool:
        """Whether the model is a KerasHub task, which preprocesses its batches."""
        return pipeline_class(type(self.model)) is not None

    @property
    def keeps_containers(self) -> bool:
        """Whether a custom step gets lists where `fit` gives it some. TensorFlow's never does."""
        return self.has_custom_step and not self.is_task and keras.config.backend() != "tensorflow"

    @property
    def update_losses(self) -> list[Any]:
        updates = updates_of(self.model).values()
        return [update.loss for update in updates if update.validate or self.method == "train_step"]

    @functools.cached_property
    def overrides_loss(self) -> bool:
        return self.has_custom_step or is_overridden(self.model, "compute_loss")

    @functools.cached_property
    def has_custom_loss(self) -> bool:
        return self.overrides_loss or any(self.update_losses)


class Replay(NamedTuple):
    """The terms on which a source is read again, up to a saved position."""

    mode: str  # As `Checkpoint(replay=...)`.
    begin: Callable[[str, int], None]  # Gets the source's name, and the batches to read.
    update: Callable[[int], None]  # Gets each number of batches that is read again.


class Source(abc.ABC):
    """The user's data, pass after pass. A batch stays in it until its step has run."""

    length: int | None = None  # Batches in a pass, as far as is known.
    endless = False
    restarts = True
    runs_user_code = False
    is_loader = False  # One of torch's.
    shapes_vary: bool | None = False  # In more than the batch size. None if nobody can tell.
    is_distributed = False  # It is only this worker's share.
    shares = 1  # How many there are, unless a strategy has made them.
    is_alike = False  # Every worker gets the same batches from it, if its arrays are the same.
    obeys_auto_shard = False  # As a share, it needs no further splitting.
    order: "Order | None" = None
    generators_ahead: Sequence[str] = ()  # The global ones that `restore` has put in place.
    cut_short_by: str | None = None  # The member of a `Zip` that ran out inside a pass.

    def __init__(self, name: str) -> None:
        self.name = name
        self.passes = 0  # Those that have ended.
        self.index = 0  # Of the first batch of this pass that is not used.
        self.batches_used = 0
        self.exhausted = False  # It has ended for good.
        self.is_afresh = False  # A resume has started it again, and not where it was.
        self.members: dict[str, Source] = {}

    @abc.abstractmethod
    def read(self, skipped: int, count: int, seconds: float) -> Block | None:
        """Returns up to `count` batches that follow the next `skipped`, in about `seconds`.

        With none skipped, None means that the pass has ended.
        """

    @abc.abstractmethod
    def ends_after(self, steps: int) -> bool:
        """Tells whether the pass is known to have just so many more batches."""

    @abc.abstractmethod
    def signature(self) -> State:
        """Returns what must not change between a run and its resume."""

    def use(self, steps: int) -> None:
        self.index += steps
        self.batches_used += steps

    def end_pass(self, had_batches: bool = False) -> None:
        """`had_batches` says that another worker's share had some, so this one may be empty."""
        self.passes, self.index = self.passes + 1, 0

    def end_epoch(self, ends_pass: bool = False) -> None:
        """Ends a pass that is used up, so that its hooks fire in time. If told, ends any."""
        is_cut = ends_pass and self.restarts and self.index > 0
        if not self.exhausted and (is_cut or self.ends_after(0)):
            self.end_pass()

    def end_for_good(self) -> None:
        self.exhausted = True

    def take_as_share(self, shares: int) -> None:
        self.is_distributed, self.shares = True, shares

    def uses_model(self) -> bool:
        """Tells whether it has been seen to, so that it must not be read ahead."""
        return any(member.uses_model() for member in self.members.values())

    def ends(self) -> list["Source"]:
        """Returns the source itself, or all that a `Zip` joins."""
        return [end for key in sorted(self.members) for end in self.members[key].ends()] or [self]

    def sample(self, zeros: int | None) -> Block | None:
        """Returns a batch if that takes no reading. It may be so many rows of `zeros`."""
        return None

    def checksum(self) -> int | None:
        """Returns a checksum of the contents, if they are in memory or on disk."""
        return None

    def close(self, spent: int = 0) -> None:
        """Stops any work in the background. The next `spent` batches went to a step that failed."""
        for member in self.members.values():
            member.close(spent)

    # Resuming

    def state_dict(self) -> State:
        """Returns the place after the last batch that was used. Each kind fills in its own keys."""
        unknown = "mark", "fingerprint", "next_fingerprint", "first_fingerprints", "order_seed"
        return dict.fromkeys([*unknown, "origin", "pass_origin", "row", "chunk_rows"]) | {
            "passes": self.passes,
            "index": self.index,
            "batches_used": self.batches_used,
            "exhausted": self.exhausted,
            "uses_model": False,
            "rows_vary": False,
            "first_epoch": 0,
            "moves_chunks": True,
            "last_pass": {"number": 0, "batches": 0, "origin": None, "start": None},
            "cuts": [],
            "drawn_from": [],
            "read_seconds": 0.0,
            "members": {key: member.state_dict() for key, member in self.members.items()},
            "leaders": [],
        }

    def must_replay(self, state: State) -> bool:
        """Tells whether only reading again leads to that place."""
        return False

    def rewind(self, state: State, afresh: bool | None) -> None:
        """Makes the first batch that of the saved run, unless it starts `afresh`. Call it first.

        With None, it starts afresh only if it would need a replay.
        """
        self.is_afresh = self.must_replay(state) if afresh is None else afresh

    def begins_otherwise(self, state: State) -> list[str]:
        """Returns the names of the streams whose first batch is not that of the saved run."""
        return []

    def restore(self, state: State, replay: Replay) -> None:
        """Goes forward to that place."""
        if not self.is_afresh:
            self.passes, self.index = state["passes"], state["index"]
            self.batches_used, self.exhausted = state["batches_used"], state["exhausted"]


class NoData(Source):
    """Endless batches that are None, for a loss or a step that makes its own inputs."""

    endless = is_alike = True

    def read(self, skipped: int, count: int, seconds: float) -> Block:
        return Block(BatchSpec(None, (), ()), [], count)

    def ends_after(self, steps: int) -> bool:
        return False

    def signature(self) -> State:
        return {"batches": None}


class Order:
    """The order of each pass through arrays or a `PyDataset`, if they are shuffled."""

    def __init__(self, shuffles: bool) -> None:
        # `keras.utils.set_random_seed` seeds NumPy's global generator.
        self.seed = int(np.random.randint(2**31 - 1)) if shuffles else None

    def of_pass(self, size: int, *numbers: int) -> np.ndarray:
        return np.random.default_rng([self.seed or 0, *numbers]).permutation(size)

    def take(self, seed: int | None, offset: int) -> None:
        """Takes over another worker's seed."""
        self.seed = None if seed is None else seed + offset

    def rewind(self, state: State, afresh: bool = False) -> None:
        """One that starts afresh does not repeat its first order."""
        if self.seed is not None and state["order_seed"] is not None:
            self.seed = state["order_seed"] + state["batches_used"] * afresh


class Table:
    """Inputs, targets and weights with the same number of rows."""

    def __init__(self, reading: Reading, x: Any, y: Any, sample_weight: Any) -> None:
        name = reading.name
        if x is None or isinstance(x, str | bytes | int | float):
            expected = "arrays, a dataset, an iterable of batches or a function that returns one"
            raise TypeError(error_message(reading.argument, expected, x))
        sequence = None if reading.keeps_containers else tuple
        self.structure, leaves = flatten(_packed(name, x, y, sample_weight), sequence)
        if streams := list(filter(_is_source, leaves)):
            kind = type(streams[0]).__name__
            raise TypeError(f"Expected arrays in {name}, and found a {kind}. {_USE_ZIP}")
        try:
            leaves = [by_rows(leaf, reading.is_task) for leaf in leaves]
        except (TypeError, ValueError) as error:
            raise type(error)(f"Cannot read {name}: {error}") from error
        sizes = [leaf.shape[0] if len(leaf.shape) else None for leaf in leaves]
        needs_targets = reading.model.loss and not (reading.has_custom_loss or reading.is_task)
        if isinstance(x, list) and y is None and needs_targets:
            raise ValueError(f"The loss needs targets, and {name} has none. {LIST_OF_BATCHES}")
        if len(set(sizes)) != 1 or sizes[0] is None:
            raise ValueError(
                f"The arrays of {name} must all have the same number of rows. Received the "
                f"shapes {[tuple(leaf.shape) for leaf in leaves]}. "
                + (LIST_OF_BATCHES if isinstance(x, list) and y is None else "")
                + (_USE_ZIP if isinstance(x, Mapping) and y is None else "")
            )
        if not sizes[0]:
            raise ValueError(f"Cannot use {name}: it is empty, with arrays of 0 rows.")
        self.rows = range(sizes[0])
        self.arrays = leaves


class ArraySource(Source):
    """Batches of a table's rows. It gathers a block at a time, and copies or loads no more."""

    length: int
    order: Order
    is_alike = obeys_auto_shard = True

    def __init__(self, reading: Reading, table: Table, rows: range) -> None:
        super().__init__(reading.name)
        self._table = table
        self._rows = rows
        steps = None if reading.place else reading.steps  # A member restarts as often as it must.
        self._batch_size = reading.batch_size or (math.ceil(len(rows) / steps) if steps else 32)
        self.length = math.ceil(len(rows) / self._batch_size)
        self.short_rows = len(rows) % self._batch_size  # Those of the last batch, if it is short.
        self.order = Order(bool(reading.shuffle))
        self._shuffle = reading.shuffle
        self._moves_chunks = True  # With `shuffle="batch"`. A saved run may have begun without.
        self._chunk_rows = self._batch_size  # A pass that began with another batch size keeps it.
        self._shift = 0  # The rows by which the batches of such a pass lie further on.
        self._spans = False  # As it was last read.
        self._last_order: tuple[int, np.ndarray] | None = None  # With the number of its pass.
        self._specs: dict[int, BatchSpec] = {}  # By their rows.
        self._gathered: tuple[Any, int, Block] | None = None  # With its pass and its first index.
        self._own_rows: Callable[[int], list[list[int]]] = lambda _: []

    def split(self, own_rows: Callable[[int], list[list[int]]]) -> None:
        """From now on, gathers only those parts of a batch, if it has any."""
        self._own_rows = own_rows

    def read(self, skipped: int, count: int, seconds: float, spans: bool = False) -> Block | None:
        """If it `spans` passes, `index` counts on through the later ones, and no batch is short."""
        index, key, self._spans = self.index + skipped, (self.passes, spans), spans
        if index >= self.length and not spans:
            return None
        last = self._gathered
        if not (last and last[0] == key and 0 <= index - last[1] < last[2].size):
            last = self._gathered = key, index, self._gather(index, count, spans)
        return last[2].view(index - last[1], count)

    def ends_after(self, steps: int) -> bool:
        return self.index + steps == self.length

    def end_pass(self, had_batches: bool = False) -> None:
        super().end_pass()
        self._chunk_rows, self._shift = self._batch_size, 0

    def signature(self) -> State:
        return {"rows": len(self._rows), "batch_size": self._batch_size, "shuffle": self._shuffle}

    def sample(self, zeros: int | None) -> Block:
        rows = self._rows[: self._batch_size]
        return self._block(slice(rows.start, rows.stop), 1, len(rows))

    def checksum(self) -> int:
        found = 0
        for array in self._table.arrays:
            for rows in _sample(array, self._rows):
                part = array[rows.start : rows.stop]
                part = part if isinstance(array, CompositeRows) else part.astype(_cast(part.dtype))
                found = checksum(map(np.asarray, backend.to_components(part)), found)
        return found

    def state_dict(self) -> State:
        order = {"order_seed": self.order.seed, "moves_chunks": self._moves_chunks}
        row = self.index * self._batch_size + self._shift
        row = row if self._spans else min(row, len(self._rows))
        return super().state_dict() | order | {"row": row, "chunk_rows": self._chunk_rows}

    def rewind(self, state: State, afresh: bool | None) -> None:
        super().rewind(state, afresh)
        self.order.rewind(state, self.is_afresh)
        self._moves_chunks = state["moves_chunks"]

    def restore(self, state: State, replay: Replay) -> None:
        """Counts the batches from the pass's end, so that `length` holds for any batch size."""
        super().restore(state, replay)
        if state["row"] and not self.is_afresh:
            later, row = divmod(state["row"] - 1, len(self._rows))
            self.passes, self._chunk_rows = self.passes + later, state["chunk_rows"]
            self.index = self.length - math.ceil((len(self._rows) - row - 1) / self._batch_size)
            self._shift = row + 1 - self.index * self._batch_size
            self._gathered = self._last_order = None

    def _gather(self, index: int, count: int, spans: bool) -> Block:
        start = index * self._batch_size + self._shift
        left = count * self._batch_size if spans else len(self._rows) - start
        rows = min(self._batch_size, left)
        parts = self._own_rows(rows)
        own_rows = parts[-1][1] - parts[0][0] if parts else rows
        size = min(count, self._spec(own_rows).capacity, left // rows)
        chosen = self._chosen(start, start + size * rows)
        if not parts:
            return self._block(chosen, size, rows)
        numbers = np.r_[chosen].reshape(size, rows)
        return joined_parts([self._block(numbers[:, a:b].ravel(), size, b - a) for a, b in parts])

    def _block(self, chosen: slice | np.ndarray, size: int, rows: int) -> Block:
        spec = self._spec(rows)
        columns = Block.of(spec, capacity=spec.capacity).columns
        for column, array in zip(columns, self._table.arrays, strict=True):
            if isinstance(array, CompositeRows):
                column[0] = backend.dense_if_needed(array[chosen])
            else:
                _copy_rows(array, chosen, column[:size])
        return Block(spec, columns, size)

    def _chosen(self, start: int, stop: int) -> slice | np.ndarray:
        size, first = len(self._rows), self._rows.start
        if not self._shuffle and stop <= size:
            return slice(first + start, first + stop)
        if not self._shuffle:
            return np.arange(start, stop) % size + first
        parts = []
        for later in range(start // size, math.ceil(stop / size)):
            number = self.passes + later
            if self._last_order is None or self._last_order[0] != number:
                self._last_order = number, self._order_of_pass(number)
            parts.append(self._last_order[1][max(start - later * size, 0) : stop - later * size])
        return np.concatenate(parts) + first

    def _order_of_pass(self, number: int) -> np.ndarray:
        order = self.order.of_pass(len(self._rows), number)
        if self._shuffle != "batch":
            return order
        # Each row stays in its batch. The batches change places, but a short one stays last.
        full = len(order) // self._chunk_rows
        places = self.order.of_pass(full, number, 1) if self._moves_chunks else range(full)
        return order[np.argsort(np.append(places, full)[order // self._chunk_rows], kind="stable")]

    def _spec(self, rows: int) -> BatchSpec:
        if rows not in self._specs:
            sample = [
                array[0:rows]
                if isinstance(array, CompositeRows)
                else np.empty((rows, *array.shape[1:]), _cast(array.dtype))
                for array in self._table.arrays
            ]
            self._specs[rows] = BatchSpec.of(self._table.structure, sample)
        return self._specs[rows]


def _is_source(leaf: Any) -> bool:
    return is_stream(leaf) and not (hasattr(leaf, "shape") or isinstance(leaf, Sequence))


def _packed(name: str, x: Any, y: Any, sample_weight: Any) -> Any:
    if sample_weight is None:
        return keras.utils.pack_x_y_sample_weight(x, y)
    several_outputs = isinstance(flatten(y)[0], tuple)
    if several_outputs and flatten(sample_weight)[0] == LEAF:
        if np.shape(sample_weight)[1:] not in ((), (1,)):
            raise ValueError(
                f"One `sample_weight` for all outputs of {name} must have one number a row. "
                f"Received the shape {np.shape(sample_weight)}."
            )
        return x, y, keras.tree.map_structure(lambda _: sample_weight, y)
    return x, y, sample_weight


def _sample(array: Any, rows: range) -> list[range]:
    """Returns runs of rows that are spread evenly, and cover all of an array that is small."""
    is_quick = type(array) is np.ndarray and array.dtype.kind != "O"
    most = _CHECKED_IN_MEMORY if is_quick else _CHECKED_ELSEWHERE
    row_size = math.prod(length or 1 for length in array.shape[1:])
    stride = math.ceil(len(rows) / _CHECKED_PLACES)
    length = min(stride, math.ceil(most / row_size / _CHECKED_PLACES))
    return [rows[start : start + length] for start in range(0, len(rows), stride)]


def _cast(dtype: np.dtype) -> np.dtype:
    # "V" is how NumPy sees bfloat16.
    return floatx() if dtype.kind in "fV" else dtype.newbyteorder("=")


def _copy_rows(array: Any, chosen: slice | np.ndarray, batches: np.ndarray) -> None:
    rows = batches.reshape(batches.shape[0] * batches.shape[1], *array.shape[1:])
    # `take` saves a copy, but would copy the whole of an array that is not laid out plainly.
    plain = isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned
    if plain and array.dtype == rows.dtype and isinstance(chosen, np.ndarray):
        np.take(array, chosen, axis=0, out=rows, mode="clip")
    else:
        rows[...] = array[chosen]
