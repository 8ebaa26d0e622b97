"""The choice of a source's feed, which decides who reads what."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from kerasloop.backend.cluster import Cluster
from kerasloop.data.arrays import ArraySource
from kerasloop.data.block import Block
from kerasloop.data.broadcast_feed import BroadcastFeed
from kerasloop.data.buffer import BlockBuffer, Preprocessor
from kerasloop.data.parts import PartsPreprocessor, for_each_part
from kerasloop.data.randomness import SourceRandomness
from kerasloop.data.resumable import ResumableFeed
from kerasloop.data.sharded_feed import ShardedFeed
from kerasloop.data.source import Source
from kerasloop.utils.checks import warn


def make_feed(
    source: Source,
    transforms: Sequence[Callable[[Block], Block]],
    preprocessor: Preprocessor | None,
    randomness: SourceRandomness | None,
    cluster: Cluster,
) -> ResumableFeed:
    is_sharded = source.is_distributed or (cluster.size > 1 and _shares_arrays(source, cluster))
    if is_sharded:
        transforms = list(map(for_each_part, transforms))
        preprocessor = preprocessor and PartsPreprocessor(preprocessor)
    buffer = BlockBuffer(source.name, transforms, preprocessor)
    arguments = source, buffer, randomness, contextlib.nullcontext
    if is_sharded:
        return ShardedFeed(*arguments, cluster)
    return ResumableFeed(*arguments) if cluster.size == 1 else BroadcastFeed(*arguments, cluster)


def _shares_arrays(source: Source, cluster: Cluster) -> bool:
    """If all workers hold the same arrays, gives them the chief's order and their own rows."""
    ends = _ends(source)
    is_arrays = all(isinstance(end, ArraySource) for end in ends)
    contents: Any = is_arrays and [(end.signature(), end.checksum()) for end in ends]
    found = cluster.all_gather((contents, [end.order_seed for end in ends]))
    chiefs, seeds = found[0]
    if other := [rank for rank, (contents, _) in enumerate(found) if contents != chiefs]:
        if cluster.is_chief:
            warn(
                f"The arrays of {source.name} differ between the chief and worker {other[0]}. So "
                "only the chief's are used, and it sends every batch, which is slow. Give all "
                "workers the same arrays, or give each its share with the strategy's "
                "`distribute_datasets_from_function`."
            )
        return False
    if is_arrays:
        for end, seed in zip(ends, seeds, strict=True):
            end.order_seed = seed
    # Whether a `Zip`'s batch can be split depends on all its members, so the step decides.
    if isinstance(source, ArraySource):
        source.split(cluster.replicas, cluster.local_replicas)
    return is_arrays


def _ends(source: Source) -> list[Source]:
    """Returns the source itself, or those that a `Zip` joins."""
    members = [source.members[key].source for key in sorted(source.members)]
    return [end for member in members for end in _ends(member)] or [source]
