"""The source for `tf.data`. It reads in bulk, since one `next()` costs more than a small step."""

import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop.data.block import BatchSpec, Block, Shape
from kerasloop.data.source import Position
from kerasloop.data.streams import ENDLESS_LENGTH, BatchRules, StreamSource
from kerasloop.data.structure import flatten, has_record, unflatten
from kerasloop.utils.private import Private, attribute

# Makes a variable that no trace defers and no strategy mirrors.
_new_variable = Private("tensorflow.python.ops.resource_variable_ops:default_variable_creator_v2")
_FULL, _ENDED, _CHANGED = range(3)
_ALIKE_BEFORE_BULK = 8  # So many batches of one shape suggest that more will follow.
# Opening one of these stages opens its inputs at once.
_OPENS_INPUTS = {"Batch", "Filter", "Map", "Options", "PaddedBatch", "ParallelBatch", "ParallelMap"}
_OPENS_INPUTS |= {"Prefetch", "Skip", "Take", "Zip"}
# These give the same in each pass, if their inputs do.
_REPEATABLE = {"Cache", "Concatenate", "Range", "Repeat", "Tensor", "TensorSlice", "TextLine"}
_REPEATABLE |= {"TFRecord", "Unbatch", *_OPENS_INPUTS}


class DatasetSource(StreamSource):
    """A `tf.data.Dataset`, read batch by batch until several have one shape, and then in bulk."""

    reads_in_background = True

    def __init__(self, name: str, data: tf.data.Dataset, rules: BatchRules) -> None:
        super().__init__(name, data, rules)
        self.may_hold_position = False
        weights = {id(weight.value) for weight in rules.model.weights}
        self.uses_model |= any(id(variable) in weights for variable in _variables(data))
        specs = tf.nest.flatten(data.element_spec)
        self._dense = all(isinstance(leaf, tf.TensorSpec) for leaf in specs)
        if self._dense and any(leaf.shape.rank and None in leaf.shape[1:] for leaf in specs):
            self.shapes_vary = True
        self._spec: BatchSpec | None = None
        self._alike = 0
        self._bulk: _Bulk | None = None
        self._odd_batches: list[Any] = []
        self._dataset_iterator: Any = None
        self._freeing: threading.Thread | None = None
        self._batch_seconds = 0.0

    def read(self, into: list[Block], count: int, seconds: float) -> None:
        self._current_iterator()
        started, first = time.perf_counter(), self.index
        if self._spec and self._alike >= _ALIKE_BEFORE_BULK and count > 1 and not self.uses_model:
            count = min(count, self._spec.capacity, int(seconds / self._batch_seconds) + 1)
            self._read_bulk(into, self._spec, count)
        else:
            self._read_singly(into, min(count, _ALIKE_BEFORE_BULK), seconds)
        if self.index > first:
            self._batch_seconds = (time.perf_counter() - started) / (self.index - first)

    def end_pass(self) -> None:
        """Frees a used-up iterator beside the next pass.

        Freeing one often waits for its autotuner to wake, for up to as long as the pass took. One
        that is not used up must go first all the same: it may hold the lock of a file cache.
        """
        used_up = [self._dataset_iterator] if self.drained else []
        super().end_pass()
        self._freeing = threading.Thread(target=used_up.clear, name="kerasloop-free")
        self._freeing.start()

    def skim(self, pass_limit: float) -> None:
        """Draws no batch if it can help it, since the first one fills a whole shuffle buffer."""
        # Only a whole pass fills a cache.
        if not self.passes and "Cache" in map(_kind, _stages(self.data)):
            self.seek(Position(0, int(min(pass_limit, ENDLESS_LENGTH))), pass_limit, lambda _: None)
        elif not _moves_on_by_opening(self.data):
            super().skim(pass_limit)
        elif not self.index:
            options = tf.data.Options()
            options.experimental_warm_start = False  # Or `prefetch` would begin to read.
            iter(self.data.with_options(options))

    def possible_specs(self, like: BatchSpec) -> list[BatchSpec]:
        leaves: list[Any] = []
        structure = flatten(self.data.element_spec, leaves) if self._dense else None
        if not leaves or has_record(structure) or any(leaf.shape.rank is None for leaf in leaves):
            return []
        shapes = [tuple(leaf.shape) for leaf in leaves]
        dtypes = tuple(np.dtype(leaf.dtype.as_numpy_dtype) for leaf in leaves)
        return [BatchSpec(structure, one, dtypes) for one in _completions(shapes, like)]

    def is_moved_by_others(self) -> bool:
        return not _is_repeatable(self.data)

    def is_in(self, value: Any) -> bool:
        is_dataset = isinstance(value, tf.data.Dataset)
        return is_dataset and any(stage is self.data for stage in _stages(value))

    def close(self) -> None:
        super().close()
        self._dataset_iterator = None
        if self._freeing:
            self._freeing.join()

    def _measure(self) -> tuple[int | None, bool]:
        length = int(self.data.cardinality())
        return length if length >= 0 else None, length == tf.data.INFINITE_CARDINALITY

    def _open(self) -> Iterator[Any]:
        self._dataset_iterator = iter(self.data)
        return self._batches(self._dataset_iterator, self._odd_batches)

    @staticmethod
    def _batches(iterator: Any, odd_batches: list[Any]) -> Iterator[Any]:
        while (batch := odd_batches.pop() if odd_batches else next(iterator, None)) is not None:
            yield batch

    def _read_singly(self, into: list[Block], count: int, seconds: float) -> None:
        known = len(into)
        super().read(into, count, seconds)
        for block in into[known:]:
            if block.spec != self._spec:
                self._spec, self._alike = block.spec, 0
            # A `tf.function` cannot take an iterator of dataclasses.
            if self._dense and block.spec.capacity > 1 and not has_record(block.spec.structure):
                self._alike += block.size

    def _read_bulk(self, into: list[Block], spec: BatchSpec, count: int) -> None:
        if self._bulk is None or self._bulk.spec != spec:
            self._bulk = _Bulk(spec)
        try:
            status, odd_leaves = self._bulk.fill(self._dataset_iterator, count)
        finally:
            block = self._bulk.take(self.index)
            if block.size:
                into.append(block)
                self.index += block.size
        self.drained = status == _ENDED
        if status == _CHANGED:
            self._odd_batches.append(tf.nest.pack_sequence_as(self.data.element_spec, odd_leaves))
            self._read_singly(into, 1, 0)


def _completions(shapes: list[Shape], like: BatchSpec) -> list[tuple[Shape, ...]]:
    """Returns ways to fill in the sizes that are not known: as in `like`, or with a known one."""
    rows = next((shape[0] for shape in shapes if shape and shape[0]), like.rows)
    shapes = [(shape[0] or rows, *shape[1:]) if shape else shape for shape in shapes]
    if not any(None in shape for shape in shapes):
        return [tuple(shapes)]
    lenders = list(like.shapes[: len(shapes)])
    if len(lenders) < len(shapes) or any(
        None in shape and len(shape) != len(lender)
        for shape, lender in zip(shapes, lenders, strict=True)
    ):
        return []
    known = sorted({size for shape in shapes for size in shape[1:] if size})
    options: list[list[Shape]] = [lenders]
    options += [[(size,) * len(shape) for shape in shapes] for size in known]
    return [
        tuple(
            tuple(lender[axis] if size is None else size for axis, size in enumerate(shape))
            for shape, lender in zip(shapes, option, strict=True)
        )
        for option in options
    ]


def _stages(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns the dataset and all that it was made from."""
    return [dataset, *(stage for one in attribute(dataset, "_inputs")() for stage in _stages(one))]


def _variables(dataset: tf.data.Dataset) -> list[tf.Variable]:
    """Returns the variables that its functions use."""
    wrappers = (one for stage in _stages(dataset) for one in attribute(stage, "_functions")())
    return [variable for one in wrappers for variable in one.function.variables]


def _kind(stage: tf.data.Dataset) -> str:
    return type(stage).__name__.lstrip("_").removesuffix("V2").removesuffix("Dataset")


def _is_repeatable(dataset: tf.data.Dataset) -> bool:
    return all(_kind(stage) in _REPEATABLE for stage in _stages(dataset))


def _moves_on_by_opening(dataset: tf.data.Dataset) -> bool:
    """A shuffle takes its next seed when it is opened, but opens its input only at a draw."""
    kind, inputs = _kind(dataset), attribute(dataset, "_inputs")()
    if kind in _OPENS_INPUTS:
        return all(map(_moves_on_by_opening, inputs))
    return all(map(_is_repeatable, inputs if kind == "Shuffle" else [dataset]))


class _Bulk:
    """Variables that collect batches, and keep them even if the pipeline then fails."""

    def __init__(self, spec: BatchSpec) -> None:
        self.spec = spec
        with tf.device("CPU"):
            self._size = _new_variable(None, initial_value=tf.constant(0))
            self._columns = [
                _new_variable(None, initial_value=tf.zeros((spec.capacity, *shape), kind))
                for shape, kind in zip(spec.shapes, spec.dtypes, strict=True)
            ]
        # Nested like a batch, so that each leaf meets its own column in whatever order it comes.
        self._nested = unflatten(spec.structure, iter(self._columns))

    def fill(self, iterator: Any, count: int) -> tuple[int, list[tf.Tensor] | None]:
        columns = tf.nest.flatten(self._nested)
        status, last = _fill(iterator, columns, self._size, tf.constant(count))
        return int(status), tf.nest.flatten(last.get_value()) if status == _CHANGED else None

    def take(self, first: int) -> Block:
        block = Block.empty(self.spec, first)
        block.size = int(self._size)
        for column, variable in zip(block.columns, self._columns, strict=True):
            column[: block.size] = variable.sparse_read(tf.range(block.size))
        return block


@tf.function(autograph=False)
def _fill(iterator: Any, columns: list[tf.Variable], size: tf.Variable, count: tf.Tensor) -> Any:
    """Stores up to `count` batches. Returns why it stopped, and the last batch that it drew."""

    def store(index: tf.Tensor, leaves: list[tf.Tensor]) -> tf.Tensor:
        for column, leaf in zip(columns, leaves, strict=True):
            column.scatter_nd_update([[index]], leaf[None])
        size.assign(index + 1)
        return tf.constant(_FULL)

    def store_if_alike(index: tf.Tensor, batch: Any) -> tf.Tensor:
        leaves = tf.nest.flatten(batch.get_value())
        found = tf.concat([tf.shape(leaf) for leaf in leaves], axis=0)
        wanted = [length for column in columns for length in column.shape[1:]]
        alike = tf.reduce_all(tf.raw_ops.Equal(x=found, y=wanted, incompatible_shape_error=False))
        return tf.cond(alike, lambda: store(index, leaves), lambda: tf.constant(_CHANGED))

    def draw(index: tf.Tensor, *_: Any) -> tuple[Any, ...]:
        batch = iterator.get_next_as_optional()
        status = tf.cond(
            batch.has_value(), lambda: store_if_alike(index, batch), lambda: tf.constant(_ENDED)
        )
        return index + 1, status, batch

    size.assign(0)
    nothing = tf.experimental.Optional.empty(iterator.element_spec)
    return tf.while_loop(
        lambda index, status, _: (index < count) & (status == _FULL),
        draw,
        (tf.constant(0), tf.constant(_FULL), nothing),
        parallel_iterations=1,
    )[1:]
