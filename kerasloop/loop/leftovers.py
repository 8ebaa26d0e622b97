"""Handing the batches that were read ahead of a one-shot iterator to the next call with it."""

import pathlib

from kerasloop.checkpoint.schema import FeedState
from kerasloop.data.resumable import Leftover, ResumableFeed
from kerasloop.utils.notes import Notes

_leftovers: Notes[Leftover] = Notes()


def keep_leftovers(training: ResumableFeed, folder: pathlib.Path | None = None) -> None:
    for feed, _ in training.with_members():
        if not feed.source.members and (leftover := feed.leftover(training.spent, folder)):
            _leftovers.put(feed.source.data, leftover)


def take_leftovers(
    training: ResumableFeed, saved: FeedState | None = None, folder: pathlib.Path | None = None
) -> None:
    for feed, state in training.with_members(saved):
        if leftover := _leftovers.pop(feed.source.data):
            feed.begin_with(leftover, state, folder)
