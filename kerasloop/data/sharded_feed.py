"""The feed for replicas whose workers each read their own share of the data."""

import dataclasses
from typing import Any

from kerasloop.backend.cluster import Cluster
from kerasloop.checkpoint.schema import DataSignature, FeedState
from kerasloop.data.block import Block, BlockSlice
from kerasloop.data.parts import has_parts, part_specs, with_total
from kerasloop.data.resumable import ResumableFeed
from kerasloop.data.source import Replay


@dataclasses.dataclass
class ShardedFeed(ResumableFeed):
    """A feed that sends no data. The workers agree only on each block's steps and rows.

    A pass ends with the longest share. Until then, a worker whose share has ended gets batches
    without rows, which do not move its position.
    """

    _cluster: Cluster

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first_total: int | None = None  # The rows of the first batch, on all workers.
        measures = self._cluster.all_gather((self.source.length, self.source.endless))
        lengths, endless = zip(*measures, strict=True)
        self.source.length = None if None in lengths else max(lengths)
        self.source.endless = any(endless)

    def hooks_go_first(self, in_lockstep: bool) -> bool:
        return False  # Arrays depend on no hook, and a distributed dataset reads ahead by itself.

    def next(self, max_steps: int, seconds: float) -> BlockSlice | None:
        while self.steps_left > 0 and not self.exhausted:
            batches, steps, rows = self._agreed(max_steps, seconds)
            if not steps:
                self._end_pass()
                self.steps_left = 0 if self._begun and not self._wraps else self.steps_left
            elif rows:
                self._first_total = self._first_total or rows
                batches = batches._replace(stop=batches.start + steps)
                return with_total(batches, rows) if has_parts(batches.block.spec) else batches
            elif self.buffer:  # As on one device, a batch without rows is no step.
                self.buffer.pop(steps)
        return None

    def use(self, steps: int) -> None:
        if self.buffer:
            super().use(steps)
        else:
            self.steps_left, self._begun = self.steps_left - steps, True

    def end_epoch(self, ends_pass: bool = False) -> None:
        self.source.end_epoch()
        has_more, index = self._cluster.all_max(not self.ends_after(0), self.source.index)
        if not self.exhausted and (not has_more or (ends_pass and index)):
            self._end_pass()

    def signature(self) -> DataSignature:
        chiefs = self._cluster.all_gather(self.source.signature())[0]
        return {"batch_size": self._first_total, **chiefs}

    def must_replay(self, state: FeedState) -> bool:
        return any(self._cluster.all_gather(super().must_replay(state)))

    def seek(self, state: FeedState, replay: Replay) -> bool:
        return all(self._cluster.gather_results(lambda: ResumableFeed.seek(self, state, replay)))

    def _agreed(self, max_steps: int, seconds: float) -> tuple[Any, int, int]:
        """Returns this worker's next batches, how many all can run, and the rows of each on all."""
        batches = None

        def offer() -> list[int]:
            nonlocal batches
            if not self.look_ahead(0, self.steps_left if seconds else 1, seconds):
                return [max_steps, 0, False]
            batches = self.buffer.peek(max_steps)
            rows = sum(spec.rows for spec in part_specs(batches.block.spec))
            return [batches.stop - batches.start, rows, True]

        steps, rows, has_batches = zip(*self._cluster.gather_results(offer), strict=True)
        if not any(has_batches):
            return None, 0, 0
        return batches or self._without_rows(min(steps)), min(steps), sum(rows)

    def _without_rows(self, steps: int) -> BlockSlice:
        one = self.buffer.prepared(self.source.empty_batch(), 0, 1)
        block = Block.empty(one.spec, self.source.index, steps)
        for _ in range(steps):
            block.append([column[0] for column in one.columns])
        return BlockSlice(block, 0, steps)

    def _end_pass(self) -> None:
        """A share may be empty, as long as not all are."""
        rows = self._first_total or self._used
        had_rows, had_batches = self._cluster.all_max(rows, self._pass_had_batches)
        self._first_rows, self._pass_had_batches = had_rows or None, bool(had_batches)
        self._cluster.gather_results(super()._end_pass)
