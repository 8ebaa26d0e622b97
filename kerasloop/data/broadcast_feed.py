"""The feed for several workers, and a source that cannot be split among them."""

import dataclasses
from collections.abc import Callable

from kerasloop.backend.cluster import Cluster
from kerasloop.checkpoint.schema import DataSignature, FeedState
from kerasloop.data.block import Block, BlockSlice
from kerasloop.data.resumable import ResumableFeed
from kerasloop.data.source import Replay


@dataclasses.dataclass
class BroadcastFeed(ResumableFeed):
    """A feed that only the chief reads, so that all workers get the same batches."""

    _cluster: Cluster

    @property
    def pass_is_over(self) -> bool:
        return super().pass_is_over or not self._cluster.is_chief  # Only the chief can tell.

    def hooks_go_first(self, in_lockstep: bool) -> bool:
        return self._cluster.all_gather(super().hooks_go_first(in_lockstep))[0]

    def next(self, max_steps: int, seconds: float) -> BlockSlice | None:
        max_steps = min(self._cluster.all_gather(max_steps))

        def read() -> Block | None:
            batches = ResumableFeed.next(self, max_steps, seconds)
            return batches and batches.block.copy(batches.start, batches.stop)

        block = self._cluster.broadcast_block(read)
        if block is None:
            self._agree_on_exhaustion()
        return BlockSlice(block, 0, block.size) if block else None

    def read_ahead(self, running: int, max_steps: int) -> Callable[[float], None] | None:
        return super().read_ahead(running, max_steps) if self._cluster.is_chief else None

    def use(self, steps: int) -> None:
        if self._cluster.is_chief:
            super().use(steps)

    def end_epoch(self, ends_pass: bool = False) -> None:
        if self._cluster.is_chief:
            super().end_epoch(ends_pass)
        self._agree_on_exhaustion()

    def signature(self) -> DataSignature:
        return self._cluster.all_gather(super().signature())[0]

    def must_replay(self, state: FeedState) -> bool:
        return self._cluster.all_gather(super().must_replay(state))[0]

    def seek(self, state: FeedState, replay: Replay) -> bool:
        is_exact = self._cluster.broadcast(lambda: ResumableFeed.seek(self, state, replay))
        self._agree_on_exhaustion()
        return is_exact

    def move_members(self, move: Callable[[], None]) -> None:
        self._cluster.broadcast(lambda: ResumableFeed.move_members(self, move))

    def _agree_on_exhaustion(self) -> None:
        ending = self.exhausted, self.source.cut_short_by, self.source.restarts
        self.exhausted, self.source.cut_short_by, self.source.restarts = self._cluster.all_gather(
            ending
        )[0]
