"""The source for `keras.utils.PyDataset`, with its workers."""

import collections
import concurrent.futures
import itertools
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasloop.checkpoint.schema import DataSignature
from kerasloop.data.block import Block
from kerasloop.data.source import Position
from kerasloop.data.streams import BatchRules, StreamSource
from kerasloop.data.structure import Structure
from kerasloop.utils.introspection import overrides_any

_dataset_of_this_worker: Any = None


class PyDatasetSource(StreamSource):
    """A `PyDataset`. It is read by index, so its batches can be shuffled."""

    def __init__(self, name: str, data: Any, rules: BatchRules, shuffle: bool) -> None:
        super().__init__(name, data, rules)
        self.reads_in_background = data.workers > 1 and not data.use_multiprocessing
        if shuffle and not self.endless:
            self._shuffle_passes()

    def read(self, into: list[Block], count: int, seconds: float) -> None:
        super().read(into, count, seconds)
        self.drained |= self.index == self.length

    def seek(self, position: Position, pass_limit: float, seen: Callable[[Block], None]) -> None:
        super().seek(position, pass_limit, seen)
        self.drained |= self.index == self.data.num_batches

    def skim(self, pass_limit: float) -> None:
        self._current_iterator()  # Calls the hook, and reads nothing.

    def signature(self) -> DataSignature:
        return {**super().signature(), "shuffle": self.order_seed is not None}

    def is_moved_by_others(self) -> bool:
        """`predict` and `evaluate` call its hooks."""
        hooks = "on_epoch_begin", "on_epoch_end"
        return self.replays and overrides_any(type(self.data).__mro__, *hooks)

    def _measure(self) -> tuple[int | None, bool]:
        length = self.data.num_batches
        return length, length is None

    def _open(self) -> Iterator[Any]:
        self.length = self.data.num_batches  # The dataset's hooks may have changed it.
        indices: Iterable[int]
        if self.length is None:
            indices = itertools.count(self.index)
        elif self.order_seed is None:
            indices = range(self.index, self.length)
        else:
            indices = self._order(self.length, self.passes)[self.index :].tolist()
        workers = self.data.workers
        if workers > 1 or (workers and self.data.use_multiprocessing):
            return _from_workers(self.data, iter(indices))
        return (self.data[index] for index in indices)

    def _take_apart(self, batch: Any) -> tuple[Structure, list[Any]]:
        packs = self._rules.packs_arrays and isinstance(batch, np.ndarray)
        return super()._take_apart((batch,) if packs else batch)


def _from_workers(dataset: keras.utils.PyDataset, indices: Iterator[int]) -> Iterator[Any]:
    """Yields in order. The workers last one pass, so that each pass sees what the hooks did."""
    pool: concurrent.futures.Executor
    if dataset.use_multiprocessing:
        pool = concurrent.futures.ProcessPoolExecutor(
            dataset.workers, initializer=_start_worker, initargs=(dataset,)
        )
        fetch = _fetch_in_worker
    else:
        pool, fetch = concurrent.futures.ThreadPoolExecutor(dataset.workers), dataset.__getitem__
    try:
        ahead = itertools.islice(indices, max(dataset.max_queue_size, dataset.workers))
        pending = collections.deque(pool.submit(fetch, index) for index in ahead)
        while pending:
            batch = pending.popleft().result()
            pending.extend(pool.submit(fetch, index) for index in itertools.islice(indices, 1))
            yield batch
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(dataset: keras.utils.PyDataset) -> None:
    global _dataset_of_this_worker
    _dataset_of_this_worker = dataset
    # A forked worker inherits the loop's handlers. Ctrl-C is the parent's business.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _fetch_in_worker(index: int) -> Any:
    return _dataset_of_this_worker[index]
