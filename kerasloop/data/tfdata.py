"""The streams of `tf.data`. They read in bulk, since one `next()` costs more than a small step."""

import itertools
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kerasloop import _tf
from kerasloop.data.batch import BatchSpec, Block, Parts
from kerasloop.data.convert import as_leaf
from kerasloop.data.source import Reading
from kerasloop.data.streams import Drawn, Stream
from kerasloop.utils.nest import LEAF, Structure, flatten, has_record, unflatten
from kerasloop.utils.wrapping import Private, attribute

_without_rows = Private("tensorflow.python.distribute.input_lib:_dummy_tensor_fn")

_FULL, _ENDED, _CHANGED = range(3)
_ALIKE_BEFORE_BULK = 8  # So many batches of one shape suggest that more will follow.
# Opening one of these stages opens its inputs at once.
_OPENS_INPUTS = {"Batch", "Filter", "Map", "Options", "PaddedBatch", "ParallelBatch", "ParallelMap"}
_OPENS_INPUTS |= {"Prefetch", "Skip", "Take", "Zip"}
# These give the same in each pass, if their inputs do.
_REPEATABLE = {"Cache", "Concatenate", "Range", "Repeat", "Tensor", "TensorSlice", "TextLine"}
_REPEATABLE |= {"TFRecord", "Unbatch", *_OPENS_INPUTS}


class DatasetStream(Stream):
    """A `tf.data.Dataset`, read batch by batch until several have one shape, and then in bulk."""

    reads_in_background = True

    def __init__(self, reading: Reading, data: tf.data.Dataset) -> None:
        super().__init__(reading, data)
        self.may_hold_position = False
        self.is_alike = reading.cluster.auto_shards
        weights = {id(weight.value) for weight in reading.model.weights}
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

    def draw(self, into: list[Drawn], count: int, seconds: float) -> None:
        self._current_iterator()
        started, first = time.perf_counter(), self.index
        is_steady = self._alike >= _ALIKE_BEFORE_BULK and not (self.uses_model or self._is_torch)
        if self._spec and is_steady and count > 1:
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

    def skim(self, limit: float) -> None:
        """Draws no batch if it can help it, since the first one fills a whole shuffle buffer."""
        # Only a whole pass fills a cache.
        if not self.passes and "Cache" in map(_kind, _stages(self.data)):
            self.replay(limit, lambda _: True)
        elif not _moves_on_by_opening(self.data):
            super().skim(limit)
        elif not self.index:
            options = tf.data.Options()
            options.experimental_warm_start = False  # Or `prefetch` would begin to read.
            iter(self.data.with_options(options))

    def sample(self, rows: int) -> Block | None:
        structure, specs = flatten(self.data.element_spec if self._dense else None)
        is_known = all(spec.shape.rank and spec.shape[1:].is_fully_defined() for spec in specs)
        if not (specs and is_known) or has_record(structure):
            return None
        rows = max(spec.shape[0] or 0 for spec in specs) or rows
        zeros = (tf.zeros([spec.shape[0] or rows, *spec.shape[1:]], spec.dtype) for spec in specs)
        leaves = list(map(as_leaf, zeros))
        return Block.of(BatchSpec.of(structure, leaves), leaves)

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

    def _read_singly(self, into: list[Drawn], count: int, seconds: float) -> None:
        known = len(into)
        super().draw(into, count, seconds)
        for block, _, _ in into[known:]:
            if block.spec != self._spec:
                self._spec, self._alike = block.spec, 0
            # A `tf.function` can neither take an iterator of dataclasses nor store no numbers.
            is_odd = has_record(block.spec.structure) or not all(map(all, block.spec.shapes))
            if self._dense and block.spec.capacity > 1 and not is_odd:
                self._alike += block.size

    def _read_bulk(self, into: list[Drawn], spec: BatchSpec, count: int) -> None:
        with tf.device("CPU:0"):  # Or the batches would go to an accelerator, and back.
            if self._bulk is None or self._bulk.spec != spec:
                self._bulk = _Bulk(spec)
            try:
                status, odd_leaves = self._bulk.fill(self._dataset_iterator, count)
            finally:
                block = self._bulk.take()
                into.append(Drawn(block, self.index, []))
                self.index += block.size
        self.drained = status == _ENDED
        if status == _CHANGED:
            self._odd_batches.append(tf.nest.pack_sequence_as(self.data.element_spec, odd_leaves))
            self._read_singly(into, 1, 0)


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
        self._size = _tf.plain_variable(tf.constant(0))
        self._columns = [
            _tf.plain_variable(tf.zeros((spec.capacity, *shape), dtype))
            for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)
        ]
        # Nested like a batch, so that each leaf meets its own column in whatever order it comes.
        self._nested = unflatten(spec.structure, iter(self._columns))

    def fill(self, iterator: Any, count: int) -> tuple[int, list[tf.Tensor] | None]:
        columns = tf.nest.flatten(self._nested)
        status, last = _fill(iterator, columns, self._size, tf.constant(count))
        return int(status), tf.nest.flatten(last.get_value()) if status == _CHANGED else None

    def take(self) -> Block:
        rows = tf.range(self._size)
        return Block(self.spec, [one.sparse_read(rows).numpy() for one in self._columns], len(rows))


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


class DistributedStream(Stream):
    """This worker's share of a distributed dataset. A batch has a part for each of its replicas.

    It reads the worker's pipeline directly. TensorFlow's iterator talks to the other workers at
    each batch, so it could be neither read ahead nor replayed.
    """

    is_distributed = reads_in_background = True

    def __init__(self, reading: Reading, data: Any) -> None:
        strategy: Any = getattr(reading.model, "distribute_strategy", None)
        if attribute(data, "_strategy") is not strategy:
            raise ValueError(
                f"Cannot use {reading.name}: it was distributed by a strategy, and the model was "
                "not made in the scope of that strategy."
            )
        is_from_function = type(data).__name__.endswith("FromFunction")
        self._pipelines = attribute(data, "_datasets" if is_from_function else "_cloned_datasets")
        # One pipeline serves all local replicas in turn, unless each has its own.
        self._turns = len(strategy.extended.worker_devices) // len(self._pipelines)
        self._last_part: Any = None
        super().__init__(reading, data)
        self.may_hold_position = False

    def sample(self, rows: int) -> Block:
        """Returns a batch without rows, for a worker whose share has ended."""
        structure, leaves = self._take_apart([None] * self._turns * len(self._pipelines))
        return Block.of(BatchSpec.of(structure, leaves), leaves)

    def _measure(self) -> tuple[int | None, bool]:
        lengths = [int(pipeline.cardinality()) for pipeline in self._pipelines]
        is_endless = tf.data.INFINITE_CARDINALITY in (self.data.cardinality, *lengths)
        return None if min(lengths) < 0 else math.ceil(max(lengths) / self._turns), is_endless

    def _open(self) -> Iterator[Any]:
        iterators = [one for one in map(iter, self._pipelines) for _ in range(self._turns)]
        return itertools.zip_longest(*iterators)

    def _take_apart(self, batch: Any) -> tuple[Structure, list[Any]]:
        structures, leaves = [], [np.zeros((), np.int64)]
        for part in batch:
            self._last_part = self._last_part if part is None else part
            structure, more = super()._take_apart(self._empty_part() if part is None else part)
            structures.append(structure)
            leaves += more
        return (Parts, None, (LEAF, *structures)), leaves

    def _empty_part(self) -> Any:
        """Takes its other sizes from the last part, since a layer may refuse a size of 0."""

        def empty(spec: tf.TypeSpec, like: Any = None) -> Any:
            if spec.value_type is type(None):
                return None
            return _without_rows(spec if like is None else tf.type_spec_from_value(like))

        last = [] if self._last_part is None else [self._last_part]
        return tf.nest.map_structure(empty, self._pipelines[0].element_spec, *last)
