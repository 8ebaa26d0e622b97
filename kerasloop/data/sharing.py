"""Who reads what among several workers, and the feeds that keep them in step."""

import functools
import zlib
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasloop import backend
from kerasloop.data.batch import (
    Batches,
    BatchSpec,
    Block,
    bounds,
    has_parts,
    joined_parts,
    split_parts,
)
from kerasloop.data.cluster import Cluster, packed, unpacked
from kerasloop.data.feed import Feed
from kerasloop.data.source import ArraySource, Replay, Source
from kerasloop.utils.codec import State
from kerasloop.utils.nest import leaves_of


class _Offers(NamedTuple):
    """What each worker has for the next steps. One whose share has ended has only `steps`."""

    steps: tuple[int, ...]
    rows: tuple[Any, ...]
    forms: tuple[Any, ...]  # Checksums of what must be the same for all.
    shapes: tuple[Any, ...]  # Checksums too.


class BroadcastFeed(Feed):
    """A feed that only the chief reads, so that all workers get the same batches."""

    def next(self, max_steps: int, seconds: float) -> Batches | None:
        max_steps = min(self._cluster.all_gather(max_steps))

        def read() -> Any:
            batches = Feed.next(self, max_steps, seconds)
            return batches and packed(batches.block.view(batches.start, batches.steps))

        block = (sent := self._cluster.broadcast(read)) and unpacked(*sent)
        return Batches(block, 0, block.size) if block else None

    def hooks_go_first(self, in_lockstep: bool) -> bool:
        return self._cluster.all_gather(super().hooks_go_first(in_lockstep))[0]

    def pass_is_over(self) -> bool:
        return self._cluster.all_gather(self.source.ends_after(0))[0]


class ShardedFeed(Feed):
    """A feed of which each worker reads its own. They agree on each block's steps and rows.

    A pass ends with the longest share. Until then, a worker whose share has ended gets batches
    that count for nothing, and do not move its position.
    """

    _first_total: int | None = None  # The rows of the first batch, on all workers.
    _first: Any = None  # This worker's first batch, unless its share is empty.

    @functools.cached_property
    def length(self) -> int | None:
        lengths = self._cluster.all_gather(self.source.length)
        return None if None in lengths else max(lengths)

    def hooks_go_first(self, in_lockstep: bool) -> bool:
        return False  # Only reading shows whether any worker has a batch.

    def end_epoch(self, ends_pass: bool = False) -> None:
        self._clear()
        has_more, index = self._cluster.all_max(not self.source.ends_after(0), self.source.index)
        if not self.source.exhausted and (not has_more or (ends_pass and index)):
            self._end_pass()

    def signature(self) -> State:
        own = self.source.signature()
        total = own.get("batch_size") and self._first_total
        shares = {"shares": self.source.shares} if self.source.shares > 1 else {}
        return own | {"batch_size": total} | shares if self.source.is_distributed else own

    def rewind(self, state: State, afresh: bool | None) -> None:
        super().rewind(self._own(state), afresh)

    def restore(self, state: State, replay: Replay) -> None:
        super().restore(self._own(state), replay)

    def _own(self, state: State) -> State:
        """In data that all have, they are at the chief's place, even if it saved alone."""
        return state if self.source.is_distributed else self._cluster.all_gather(state)[0]

    def _next_in_pass(self, max_steps: int, seconds: float) -> Batches | None:
        batches = None

        def offer() -> list[Any]:
            nonlocal batches
            if not (batches := Feed._next_in_pass(self, max_steps, seconds)):
                room = self._first.spec.capacity if self._first else max_steps
                return [min(max_steps, room), None, None, None]
            return [batches.steps, _rows(batches.block), *self._checksums(batches.block.spec)]

        while True:
            offers = _Offers(*zip(*self._cluster.gather_results(offer), strict=True))
            if set(offers.rows) == {None}:
                return None
            if total := sum(filter(None, offers.rows)):
                break
            self._drop(min(offers.steps))  # As on one device, a batch without rows is no step.
        self._refuse_unlike(offers.forms, batches)
        block = batches and batches.block.view(batches.start, min(offers.steps))
        self._first = self._first or (block and block.view(0, 1))
        if not (block and self._is_whole(block.spec)):
            block = self._for_step(block, offers, total)
        self._first_total = self._first_total or total * self._cluster.shares // self._cluster.size
        return Batches(block, 0, block.size)

    def _is_whole(self, spec: BatchSpec) -> bool:
        """Tells whether every worker has the whole batch, and the step takes its rows."""
        return not (self.source.is_distributed or has_parts(spec))

    def _checksums(self, spec: BatchSpec) -> list[int]:
        form = spec.shapes if self._is_whole(spec) else self._form(spec)
        return [zlib.crc32(repr(one).encode()) for one in (form, (spec.shapes, spec.capacity))]

    def _form(self, spec: BatchSpec) -> Any:
        """Returns what the workers' parts of a batch must have in common."""

    def _refuse_unlike(self, forms: tuple[Any, ...], batches: Batches | None) -> None:
        if len({form for form in forms if form is not None or not self.source.is_distributed}) > 1:
            raise ValueError(
                f"The workers' batches of {self.source.name} do not fit together. Their shares "
                "need the same nesting, and on JAX the same dtypes and sizes, but for the rows. A "
                "`tf.data.Dataset` that `auto_shard_dataset` splits must be the same for all. This "
                f"worker's batch has the shapes {batches and batches.block.spec.shapes}."
            )

    def _for_step(self, block: Block | None, offers: _Offers, total: int) -> Block:
        """Returns this worker's part of batches with `total` rows, as the step takes it."""
        raise NotImplementedError

    def _end_pass(self) -> None:
        """A share may be empty, as long as not all are."""
        if not self._first_total:
            raise ValueError(f"Cannot use {self.source.name}: it is empty, and gave no batch.")
        (had_batches,) = self._cluster.all_max(self.source.index)

        def end() -> bool:
            self.source.end_pass(bool(had_batches))
            return self.source.exhausted

        if any(self._cluster.gather_results(end)):
            self.source.end_for_good()


class _PartsFeed(ShardedFeed):
    """TensorFlow's, whose step takes `Parts`: one for each of the worker's replicas."""

    def _for_step(self, block: Block | None, offers: _Offers, total: int) -> Block:
        has_rows, count = block is not None, len(self._cluster.local_replicas)
        if block is None:  # A distributed dataset makes one without rows.
            sample = self.source.sample(zeros=1)
            block = _repeated(self._prepared(sample) if sample else self._first, min(offers.steps))
        if has_parts(block.spec):
            return joined_parts(split_parts(block), total)
        return joined_parts([_part(block, index, count, has_rows) for index in range(count)], total)


class _WeighedFeed(ShardedFeed):
    """PyTorch's, whose step weighs the worker's batch by its fraction of the rows."""

    def _form(self, spec: BatchSpec) -> Any:
        return spec.structure

    def _for_step(self, block: Block | None, offers: _Offers, total: int) -> Block:
        if not self._first_total and None in offers.rows:  # An empty share borrows one batch.
            lends = self._cluster.rank == offers.rows.index(max(filter(None, offers.rows)))
            lent = self._cluster.gather_results(lambda: lends and packed(self._first))
            self._first = self._first or unpacked(*next(filter(None, lent)))
        own = split_parts(block or _repeated(self._first, min(offers.steps)))[0]
        return own.view(0, own.size, fraction=(offers.rows[self._cluster.rank] or 0) / total)


class _JoinedFeed(ShardedFeed):
    """JAX's, whose step sees one array for all. Parts that its devices cannot hold are joined."""

    def pads_little(self, in_lockstep: bool) -> bool:
        return all(self._cluster.all_gather(in_lockstep))  # All must run one program.

    def _form(self, spec: BatchSpec) -> Any:
        if not (spec.stacks and (has_parts(spec) or all(spec.shapes))):
            raise TypeError(
                f"Among JAX's workers, the batches of {self.source.name} may hold only dense "
                "arrays of numbers that have rows."
            )
        return spec.structure, spec.dtypes, [shape[1:] for shape in spec.shapes]

    def _for_step(self, block: Block | None, offers: _Offers, total: int) -> Block:
        cluster, own = self._cluster, block and split_parts(block)[0]
        devices = cluster.replicas // cluster.shares
        divides = own and not any(shape[0] % devices for shape in own.spec.shapes)
        if own and divides and len(set(offers.shapes)) == 1:
            return own.view(0, own.size, fraction=1 / cluster.shares)
        by_share = dict(cluster.gather_results(lambda: (cluster.share, own and packed(own))))
        sent = (one for _, one in sorted(by_share.items()) if one)
        nestings, columns, leaders = zip(*sent, strict=True)
        joined = [np.concatenate(parts, axis=1) for parts in zip(*columns, strict=True)]
        return unpacked(nestings[0], joined, leaders[0]).view(0, min(offers.steps))


def _rows(block: Block) -> int:
    """A batch that is not opened counts by its first tensor, and one without any as a row."""
    leaves = leaves_of(tuple(block.leaves(0))) if block.spec.rows is None else []
    rows = next((leaf.shape[0] for leaf in leaves if getattr(leaf, "shape", ())), 1)
    return sum(rows if part.spec.rows is None else part.spec.rows for part in split_parts(block))


def _repeated(block: Block, steps: int) -> Block:
    columns = [c[:1].repeat(steps, 0) if isinstance(c, np.ndarray) else c for c in block.columns]
    return Block(block.spec, columns, steps)


def _part(block: Block, index: int, count: int, has_rows: bool) -> Block:
    columns = list[Any]()
    for column, shape in zip(block.columns, block.spec.shapes, strict=True):
        start, stop = bounds(shape[0] * has_rows, index, count)
        if isinstance(column, np.ndarray):
            columns.append(column[:, start:stop])
        else:
            columns.append([backend.rows_of(column[0], start, stop)])
    spec = BatchSpec.of(block.spec.structure, Block(block.spec, columns).leaves(0))
    return Block(spec, columns, block.size).view(0, block.size, leaders=block.spec.leaders)


_FEEDS = {"tensorflow": _PartsFeed, "torch": _WeighedFeed, "jax": _JoinedFeed}


def feed_class(source: Source, cluster: Cluster) -> type[Feed]:
    """Decides who reads what, and tells the source."""
    sharded, ends = _FEEDS[keras.config.backend()], source.ends()
    if source.is_distributed or cluster.size == 1:
        return sharded if source.is_distributed else Feed
    if sharded is _PartsFeed and source.runs_user_code:  # A strategy has its own way to share.
        return BroadcastFeed
    seeds = [end.order and end.order.seed for end in ends]
    arrays = [(end.signature(), end.checksum()) for end in ends if isinstance(end, ArraySource)]
    found = cluster.all_gather((cluster.share, repr(arrays), seeds))
    if len({(share, contents) for share, contents, _ in found}) > cluster.shares:
        raise ValueError(
            f"The arrays of {source.name} differ between workers that hold one replica together."
        )
    is_alike = all(end.is_alike for end in ends) and len({one for _, one, _ in found}) == 1
    if is_whole := is_alike or cluster.shares == 1:
        if isinstance(source, ArraySource):  # Any other batch is cut by the step.
            source.split(cluster.own_rows)
    elif cluster.auto_shards and (others := [e.name for e in ends if not e.obeys_auto_shard]):
        raise ValueError(
            f"`auto_shard_dataset` cannot share out {others[0]}. It takes arrays, a "
            "`tf.data.Dataset` or a `PyDataset`. If each worker reads its own share, set "
            "`distribution.auto_shard_dataset = False`."
        )
    else:
        source.take_as_share(cluster.shares)
    for end, seed in zip(ends, found[0][2], strict=True):  # Own arrays get an order of their own.
        if end.order:
            end.order.take(seed, cluster.share * (isinstance(end, ArraySource) and not is_whole))
    return sharded
