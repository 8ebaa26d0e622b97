"""The feed, which cuts a source's batches into epochs, and how several workers share one."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kerasloop.data.batch import (
    MAX_BLOCK_STEPS,
    Batches,
    BatchSpec,
    Block,
    has_parts,
    joined_parts,
    split_parts,
)
from kerasloop.data.convert import as_leaf
from kerasloop.data.source import ArraySource, Replay, Source
from kerasloop.utils.checks import warn
from kerasloop.utils.codec import State
from kerasloop.utils.nest import flatten, unflatten

Transform = Callable[[Block], Block]


class Cluster:
    """The processes that train one model. This base class is a single one.

    All workers must make the same calls, in the same order. What they send is plain data, as in a
    checkpoint.
    """

    size = 1
    rank = 0

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas  # On all workers.

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def local_replicas(self) -> range:
        count = self.replicas // self.size
        return range(self.rank * count, (self.rank + 1) * count)

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every worker's value, the chief's first."""
        return self._exchange(self._encoded(value))

    def all_max(self, *values: Any) -> list[Any]:
        """Returns the greatest that any worker has of each value. None counts as 0."""
        votes = self.all_gather([int(value or 0) for value in values])
        return list(map(max, zip(*votes, strict=True)))

    def barrier(self) -> None:
        """Waits until all workers have every message so far. After that, any may exit."""

    def explain(self, error: BaseException | None) -> None:
        """Raises a clearer error if `error` means that another worker is gone."""

    def gather_results(self, action: Callable[[], Any]) -> list[Any]:
        """Returns every worker's result of `action`, or raises on all if it fails on one."""
        try:
            encoded = self._encoded((action(), None))
        except Exception as error:
            self.all_gather((None, f"{type(error).__name__}: {error}"))
            self.barrier()
            raise
        results, errors = zip(*self._exchange(encoded), strict=True)
        for rank, message in enumerate(errors):
            if message is not None:
                self.barrier()
                raise RuntimeError(f"Worker {rank} failed with {message}")
        return list(results)

    def broadcast(self, action: Callable[[], Any]) -> Any:
        """Gives all workers the result of what only the chief does."""
        return self.gather_results(action if self.is_chief else lambda: None)[0]

    def broadcast_block(self, read: Callable[[], Block | None]) -> Block | None:
        """Gives all workers the batches that only the chief reads."""
        return read()

    def _encoded(self, value: Any) -> Any:
        return value

    def _exchange(self, encoded: Any) -> list[Any]:
        return [encoded]


class Feed:
    """The batches of an epoch, or of one validation, in the form that the step takes.

    It reads ahead on the caller's thread, and never past the end of the epoch. All workers must
    make the same calls, but for those that read ahead.
    """

    def __init__(
        self, source: Source, cluster: Cluster, transforms: list[Transform], preprocess: Any
    ) -> None:
        self.source = source
        self.steps_left: float = 0  # In this epoch, at most.
        # A KerasHub task's `preprocess` may move seeds, so it runs just before each step.
        self.preprocesses = preprocess is not None
        self._cluster = cluster
        first = [functools.partial(self._preprocessed, preprocess)] if preprocess else []
        self._transforms: list[Transform] = [*first, *transforms]
        self._queue: collections.deque[Block] = collections.deque()
        self._offset = 0  # Batches used of the first block.
        self._wraps = False
        self._begun = False  # The epoch has had a step.

    @property
    def length(self) -> int | None:
        return self.source.length

    def buffered(self) -> int:
        return sum(block.size for block in self._queue) - self._offset

    def begin_epoch(self, steps: float, wraps: bool, begun: bool = False) -> None:
        """Unless the epoch `wraps` round, it ends with the pass, if that comes before `steps`."""
        self.steps_left, self._wraps, self._begun = steps, wraps, begun

    def next(self, max_steps: int, seconds: float) -> Batches | None:
        """Returns up to `max_steps` batches, which stay until `use`. None ends the epoch."""
        while self.steps_left > 0 and not self.source.exhausted:
            if batches := self._next_in_pass(max_steps, seconds):
                return batches
            self._end_pass()
            if self._begun and not self._wraps:
                self.steps_left = 0
        return None

    def wants_more(self, running: int, max_steps: int) -> bool:
        """Tells whether to read while `running` steps run, for the next `max_steps`."""
        buffered = self.buffered()
        if self.preprocesses or buffered >= self.steps_left or self.source.ends_after(buffered):
            return False
        return bool(buffered) and len(self._queue) <= 2 and buffered - running < max_steps

    def read_ahead(self, seconds: float) -> Block | None:
        """Returns the block that it adds, if any."""
        if block := self._read(seconds):
            with contextlib.suppress(Exception):  # A bad block raises again when its turn comes.
                self._queue.append(self._prepared(block))
                return self._queue[-1]
        return None

    def use(self, steps: int) -> None:
        self.steps_left, self._begun = self.steps_left - steps, True
        self._drop(steps)

    def end_epoch(self, ends_pass: bool = False) -> None:
        self._clear()
        self.source.end_epoch(ends_pass)

    def sample(self, zeros: int | None) -> Block | None:
        """Returns a batch in the form that the step takes, if that takes no reading."""
        is_plain = not (self.preprocesses or self.source.is_distributed)
        block = self.source.sample(zeros) if is_plain else None
        return block and self._prepared(block)

    def hooks_go_first(self, in_lockstep: bool) -> bool:
        """Tells whether a batch's first hook comes before its reading, which may depend on it.

        No hook should announce a batch that never comes, unless the source ends for good.
        """
        source = self.source
        if source.length is None or self._wraps:
            is_sure = self._wraps or not source.restarts
        else:
            is_sure = not source.ends_after(0) and source.index < source.length
        return in_lockstep and is_sure and self.steps_left > 0

    def pass_is_over(self) -> bool:
        """Tells whether that is known without reading."""
        return all(self._cluster.all_gather(self.source.ends_after(0)))

    def ending(self) -> tuple[bool, str | None]:
        """Returns whether the source has ended for good, and any member that cut it short."""
        return self._cluster.all_gather((self.source.exhausted, self.source.cut_short_by))[0]

    def signature(self) -> State:
        return self.source.signature()

    def rewind(self, state: State, may_start_afresh: bool) -> None:
        """Call before any batch is read."""
        afresh = may_start_afresh and any(self._cluster.all_gather(self.source.must_replay(state)))
        self.source.rewind(state, afresh or (None if may_start_afresh else False))

    def restore(self, state: State, replay: Replay) -> None:
        self._clear()
        self._cluster.gather_results(lambda: self.source.restore(state, replay))

    def _next_in_pass(self, max_steps: int, seconds: float) -> Batches | None:
        if not self._queue and (block := self._read(seconds)):
            self._queue.append(self._prepared(block))
        if not self._queue:
            return None
        head = self._queue[0]
        return Batches(head, self._offset, min(head.size, self._offset + max_steps))

    def _read(self, seconds: float) -> Block | None:
        count = min(self.steps_left - self.buffered(), MAX_BLOCK_STEPS) if seconds else 1
        return self.source.read(self.buffered(), int(count), seconds)

    def _drop(self, steps: int) -> None:
        if self._queue:  # Otherwise they were another worker's.
            self._offset = (self._offset + steps) % self._queue[0].size
            if not self._offset:
                self._queue.popleft()
            self.source.use(steps)

    def _clear(self) -> None:
        self._queue.clear()
        self._offset = 0

    def _end_pass(self) -> None:
        self.source.end_pass()

    def _prepared(self, block: Block) -> Block:
        for transform in self._transforms:
            parts = list(map(transform, split_parts(block)))
            block = joined_parts(parts) if has_parts(block.spec) else parts[0]
        return block

    def _preprocessed(self, preprocess: Callable[[Any], Any], block: Block) -> Block:
        """Returns the first batch alone, in a block that needs little padding."""

        def each(batch: Any, source: Source) -> Any:
            by_member = {key: each(batch[key], one) for key, one in source.members.items()}
            return by_member or preprocess(batch)

        leaves: list[Any] = []
        try:
            raw = unflatten(block.spec.structure, iter(block.leaves(0)))
            structure = flatten(each(raw, self.source), leaves)
        except Exception as error:
            error.add_note(f"Raised while preprocessing {self.source.name}.")
            raise
        leaves = list(map(as_leaf, leaves))
        alone = Block.of(BatchSpec.of(structure, leaves), leaves)
        return alone.view(0, 1, most_batches=2, leaders=block.spec.leaders)


class BroadcastFeed(Feed):
    """A feed that only the chief reads, so that all workers get the same batches."""

    def next(self, max_steps: int, seconds: float) -> Batches | None:
        max_steps = min(self._cluster.all_gather(max_steps))

        def read() -> Block | None:
            batches = Feed.next(self, max_steps, seconds)
            return batches and batches.block.view(batches.start, batches.stop - batches.start)

        block = self._cluster.broadcast_block(read)
        return Batches(block, 0, block.size) if block else None

    def hooks_go_first(self, in_lockstep: bool) -> bool:
        return self._cluster.all_gather(super().hooks_go_first(in_lockstep))[0]

    def pass_is_over(self) -> bool:
        return self._cluster.all_gather(self.source.ends_after(0))[0]


class ShardedFeed(Feed):
    """A feed that sends no data. The workers agree only on each block's steps and rows.

    A pass ends with the longest share. Until then, a worker whose share has ended gets batches
    without rows, which do not move its position.
    """

    _first_total: int | None = None  # The rows of the first batch, on all workers.

    @functools.cached_property
    def length(self) -> int | None:
        lengths = self._cluster.all_gather(self.source.length)
        return None if None in lengths else max(lengths)

    def hooks_go_first(self, in_lockstep: bool) -> bool:
        return False  # Arrays depend on no hook, and a distributed dataset reads ahead by itself.

    def end_epoch(self, ends_pass: bool = False) -> None:
        self._clear()
        has_more, index = self._cluster.all_max(not self.source.ends_after(0), self.source.index)
        if not self.source.exhausted and (not has_more or (ends_pass and index)):
            self._end_pass()

    def signature(self) -> State:
        own = self.source.signature()
        return own | {"batch_size": self._first_total} if self.source.is_distributed else own

    def rewind(self, state: State, may_start_afresh: bool) -> None:
        super().rewind(self._own(state), may_start_afresh)

    def restore(self, state: State, replay: Replay) -> None:
        super().restore(self._own(state), replay)

    def _own(self, state: State) -> State:
        """All are at the chief's place in arrays, even if it read them alone when it saved."""
        return state if self.source.is_distributed else self._cluster.all_gather(state)[0]

    def _next_in_pass(self, max_steps: int, seconds: float) -> Batches | None:
        batches = None

        def offer() -> list[int]:
            nonlocal batches
            if not (batches := Feed._next_in_pass(self, max_steps, seconds)):
                return [max_steps, 0, False]
            rows = sum(part.spec.rows or 0 for part in split_parts(batches.block))
            return [batches.stop - batches.start, rows, True]

        while True:
            counts, rows, has_batches = zip(*self._cluster.gather_results(offer), strict=True)
            steps, total = min(counts), sum(rows)
            if not any(has_batches):
                return None
            if total:
                break
            self._drop(steps)  # As on one device, a batch without rows is no step.
        self._first_total = self._first_total or total
        block, start, _ = batches or self._without_rows(steps)
        if not has_parts(block.spec):
            return Batches(block, start, start + steps)
        return Batches(joined_parts(split_parts(block.view(start, steps)), total), 0, steps)

    def _without_rows(self, steps: int) -> Batches:
        empty: Any = self.source.sample(zeros=1)
        one = self._prepared(empty)
        columns = [c[:1].repeat(steps, 0) if isinstance(c, np.ndarray) else c for c in one.columns]
        return Batches(Block(one.spec, columns, steps), 0, steps)

    def _end_pass(self) -> None:
        """A share may be empty, as long as not all are."""
        if not self._first_total:
            raise ValueError(f"Cannot use {self.source.name}: it is empty, and gave no batch.")
        (had_batches,) = self._cluster.all_max(self.source.index)
        self._cluster.gather_results(lambda: self.source.end_pass(bool(had_batches)))


def feed_class(source: Source, cluster: Cluster) -> type[Feed]:
    """Decides who reads what."""
    if source.is_distributed or (cluster.size > 1 and _shares_arrays(source, cluster)):
        return ShardedFeed
    return Feed if cluster.size == 1 else BroadcastFeed


def _shares_arrays(source: Source, cluster: Cluster) -> bool:
    """If all workers hold the same arrays, gives them the chief's order and their own rows."""
    ends = source.ends()
    is_arrays = all(isinstance(end, ArraySource) for end in ends)
    contents = is_arrays and [(end.signature(), end.checksum()) for end in ends]
    found = cluster.all_gather(contents)
    if other := [rank for rank, theirs in enumerate(found) if theirs != found[0]]:
        if cluster.is_chief:
            warn(
                f"The arrays of {source.name} differ between the chief and worker {other[0]}. So "
                "only the chief's are used, and it sends every batch, which is slow. Give all "
                "workers the same arrays, or give each its share with the strategy's "
                "`distribute_datasets_from_function`."
            )
        return False
    if is_arrays:
        source.rewind(cluster.all_gather(source.state_dict())[0], afresh=False)
    # Whether a `Zip`'s batch can be split depends on all its members, so the step decides.
    if isinstance(source, ArraySource):
        source.split(cluster.replicas, cluster.local_replicas)
    return is_arrays
