"""The streams of loaders: a `PyDataset`, and those of Grain, Hugging Face and torchdata."""

import collections
import concurrent.futures
import itertools
import signal
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasloop.data.source import Order, Reading
from kerasloop.data.streams import ENDLESS_LENGTH, Drawn, Stream
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import packages_of
from kerasloop.utils.nest import Structure
from kerasloop.utils.wrapping import attribute

# Each of these ends only when its parent does.
_LASTING = {"Batch", "Filter", "Map", "MapWithIndex", "Prefetch", "ProcessPrefetch", "RandomMap"}
_LASTING |= {"Rebatch", "Repeat", "ThreadPrefetch", "WindowShuffle", "WithOptions", "_WithSeed"}
_dataset_of_this_worker: Any = None


class PyDatasetStream(Stream):
    """A `PyDataset`. It is read by index, so its batches can be shuffled."""

    obeys_auto_shard = True

    def __init__(self, reading: Reading, data: Any) -> None:
        cluster = reading.cluster
        self._share, self._shares = (
            (cluster.share, cluster.shares) if cluster.auto_shards else (0, 1)
        )
        super().__init__(reading, data)
        self.reads_in_background = data.workers > 1 and not data.use_multiprocessing
        self.order = Order(bool(reading.shuffle) and not self.endless)

    def draw(self, into: list[Drawn], count: int, seconds: float) -> None:
        super().draw(into, count, seconds)
        self.drained |= self.index == self.length

    def jump(self, passes: int, index: int, mark: State) -> None:
        super().jump(passes, index, mark)
        self.drained |= self.index == self._measure()[0]

    def skim(self, limit: float) -> None:
        self._current_iterator()  # Calls the hook, and reads nothing.

    def signature(self) -> State:
        return {**super().signature(), "shuffle": self.order.seed is not None}

    def _measure(self) -> tuple[int | None, bool]:
        length = self.data.num_batches
        return length and len(range(self._share, length, self._shares)), length is None

    def _open(self) -> Iterator[Any]:
        self.length = self._measure()[0]  # The dataset's hooks may have changed it.
        count, first = self.data.num_batches, self._share + self.index * self._shares
        indices: Iterable[int]
        if self.length is None:
            indices = itertools.count(first, self._shares)
        elif self.order.seed is None:
            indices = range(first, count, self._shares)
        else:
            indices = self.order.of_pass(count, self.passes)[first :: self._shares].tolist()
        workers = self.data.workers
        if workers > 1 or (workers and self.data.use_multiprocessing):
            return _from_workers(self.data, iter(indices))
        return (self.data[index] for index in indices)

    def _take_apart(self, batch: Any) -> tuple[Structure, list[Any]]:
        """As in `fit`, a list becomes a tuple, and so does an array that is no member's."""
        if isinstance(batch, np.ndarray) and not self.reading.place:
            batch = (batch,)
        is_list = isinstance(batch, list) and self.reading.keeps_containers
        return super()._take_apart(tuple(batch) if is_list else batch)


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


class GrainStream(Stream):
    """A Grain dataset or loader. Its iterator has the state, and every pass is like the first."""

    reads_in_background = True

    def __init__(self, reading: Reading, data: Any) -> None:
        super().__init__(reading, data)
        self.replays = False
        self.endless = _is_endless(data)

    def users_state(self) -> None:
        return None

    def _state(self) -> Any:
        return None if self._iterator is None else self._iterator.get_state()

    def _load_state(self, state: Any) -> None:
        if state is not None:
            self._current_iterator().set_state(state)


def _is_endless(data: Any) -> bool:
    kind = type(data).__name__
    if hasattr(data, "__len__"):
        return len(data) >= ENDLESS_LENGTH
    if kind == "DataLoader":
        return _is_endless(attribute(data, "_sampler"))
    if kind == "RepeatIterDataset" and attribute(data, "_num_epochs") is None:
        return True
    return kind.removesuffix("IterDataset") in _LASTING and all(map(_is_endless, data.parents))


class HuggingFaceStream(Stream):
    """A Hugging Face `IterableDataset`. A state, once loaded, would start every pass there."""

    def __init__(self, reading: Reading, data: Any) -> None:
        super().__init__(reading, data)
        self._stream = self._hugging_face_stream()
        self._is_loaded = False
        if self._stream is not None:  # Its state leaves out the rows in that buffer.
            self.replays_pass = _has_shuffle_buffer(attribute(self._stream, "_ex_iterable"))

    def close(self) -> None:
        super().close()
        if self._is_loaded and self._stream is not None:
            self._stream.load_state_dict({})
        self._is_loaded = False

    def users_state(self) -> Any:
        return None

    def _hugging_face_stream(self) -> Any:
        return self.data

    def _state(self) -> Any:
        return {"epoch": self.data.epoch} if self._iterator is None else super()._state()

    def _load_state(self, state: Any) -> None:
        self.data.set_epoch(state.get("epoch", self.data.epoch))  # Or the state is ignored.
        if self.index:
            self._is_loaded = True
            self.data.load_state_dict(state)


def is_hugging_face_stream(data: Any) -> bool:
    return "datasets" in packages_of(data) and hasattr(data, "set_epoch") and hasattr(data, "epoch")


def _has_shuffle_buffer(stage: Any) -> bool:
    inputs = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", [])]
    is_buffer = type(stage).__name__.startswith("BufferShuffled")
    return is_buffer or any(_has_shuffle_buffer(one) for one in inputs if one is not None)


class StatefulLoaderStream(HuggingFaceStream):
    """A `StatefulDataLoader`, whose dataset may be such a stream.

    Its own state is that of its last iterator, even one left half-way. That leaves out the
    loader's `generator`, and the epoch of a stream.
    """

    def users_state(self) -> Any:
        dataset = self.data.dataset
        return dataset.state_dict() if hasattr(dataset, "state_dict") else None

    def _hugging_face_stream(self) -> Any:
        return self.data.dataset if is_hugging_face_stream(self.data.dataset) else None

    def _state(self) -> Any:
        generator = self.data.generator
        return self.data.state_dict() | {
            "generator": None if generator is None else generator.get_state(),
            "epoch": None if self._stream is None else self._stream.epoch,
        }

    def _load_state(self, state: Any) -> None:
        own = {key: value for key, value in state.items() if key not in ("generator", "epoch")}
        if state.get("epoch") is not None:
            self._stream.set_epoch(state["epoch"])
        # A finished iterator would at once be followed by a second one.
        self.data.load_state_dict(own | {"_iterator_finished": False})
        self._iterator, self._is_loaded = self._open(), True
        if not self.index:  # That iterator has taken the state, and the next begins a new pass.
            self.close()
        if state.get("generator") is not None:
            self.data.generator.set_state(state["generator"])
