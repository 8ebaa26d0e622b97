"""The feed, which cuts a source's batches into epochs."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from kerasloop.data.batch import (
    MAX_BLOCK_STEPS,
    Batches,
    BatchSpec,
    Block,
    has_parts,
    joined_parts,
    split_parts,
)
from kerasloop.data.cluster import Cluster
from kerasloop.data.convert import as_leaf
from kerasloop.data.source import Replay, Source
from kerasloop.utils.codec import State
from kerasloop.utils.nest import flatten, unflatten

Transform = Callable[[Block], Block]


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

    def pads_little(self, in_lockstep: bool) -> bool:
        """Tells whether a compiled step should get its batch in a block with little room."""
        return in_lockstep

    def pass_is_over(self) -> bool:
        """Tells whether that is known without reading."""
        return all(self._cluster.all_gather(self.source.ends_after(0)))

    def ending(self) -> tuple[bool, str | None]:
        """Returns whether the source has ended for good, and any member that cut it short."""
        return self._cluster.all_gather((self.source.exhausted, self.source.cut_short_by))[0]

    def signature(self) -> State:
        return self.source.signature()

    def rewind(self, state: State, afresh: bool | None) -> None:
        """Call before any batch is read. With None, it starts afresh if any worker must replay."""
        if afresh is None and any(self._cluster.all_gather(self.source.must_replay(state))):
            afresh = True
        self.source.rewind(state, afresh)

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

        try:
            raw = unflatten(block.spec.structure, iter(block.leaves(0)))
            structure, leaves = flatten(each(raw, self.source))
        except Exception as error:
            error.add_note(f"Raised while preprocessing {self.source.name}.")
            raise
        leaves = list(map(as_leaf, leaves))
        alone = Block.of(BatchSpec.of(structure, leaves), leaves)
        return alone.view(0, 1, most_batches=2, leaders=block.spec.leaders)
