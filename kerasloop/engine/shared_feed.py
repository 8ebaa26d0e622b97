"""One feed for several workers: the chief reads, so all agree on the data whatever its seeds."""

from collections.abc import Callable
from typing import Any

from kerasloop.checkpoint.schema import DataSignature, FeedState
from kerasloop.data.feed import Span
from kerasloop.data.resumable import ResumableFeed
from kerasloop.data.source import Replay
from kerasloop.engine.cluster import Cluster


class SharedFeed(ResumableFeed):
    """Gives every worker the batches that the chief reads."""

    def __init__(self, cluster: Cluster, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cluster = cluster

    @property
    def expects_more(self) -> bool:
        return self._cluster.exchange(super().expects_more)[0]

    def next(self, room: float, seconds: float) -> Span | None:
        room = min(self._cluster.exchange(room))

        def read() -> Any:
            span = ResumableFeed.next(self, room, seconds)
            block = span and span.block.copy(span.start, span.stop)
            if block:
                block.marks = []
            return block

        block = self._cluster.on_chief(read)
        if block is None:
            self._agree_on_exhaustion()
        return block and Span(block, 0, block.size)

    def read_ahead(self, running: int, room: float) -> Callable[[float], None] | None:
        return super().read_ahead(running, room) if self._cluster.is_chief else None

    def use(self, steps: int) -> None:
        if self._cluster.is_chief:
            super().use(steps)

    def end_period(self, ends_pass: bool = False) -> None:
        if self._cluster.is_chief:
            super().end_period(ends_pass)
        self._agree_on_exhaustion()

    def signature(self) -> DataSignature:
        return self._cluster.exchange(super().signature())[0]

    def must_replay(self, state: FeedState) -> bool:
        return self._cluster.exchange(super().must_replay(state))[0]

    def seek(self, state: FeedState, replay: Replay) -> bool:
        is_exact = self._cluster.on_chief(lambda: ResumableFeed.seek(self, state, replay))
        self._agree_on_exhaustion()
        return is_exact

    def _agree_on_exhaustion(self) -> None:
        self.exhausted = self._cluster.exchange(self.exhausted)[0]
