"""Handing the batches that were read ahead of a one-shot iterator to the model's next call."""

from kerasloop.checkpoint.schema import FeedState
from kerasloop.data.resumable import ResumableFeed
from kerasloop.mixin_state import MixinState


def keep_leftovers(mixin: MixinState, training: ResumableFeed) -> None:
    feeds = (feed for feed, _ in training.with_members() if not feed.source.members)
    found = [(feed.source, leftover) for feed in feeds if (leftover := feed.leftover())]
    mixin.leftovers = [(source.data, leftover) for source, leftover in found] or mixin.leftovers


def take_leftovers(mixin: MixinState, training: ResumableFeed, saved: FeedState | None) -> None:
    for feed, state in training.with_members(saved):
        for data, leftover in mixin.leftovers:
            if data is feed.source.data:
                feed.begin_with(leftover, state)
        mixin.leftovers = [pair for pair in mixin.leftovers if pair[0] is not feed.source.data]
