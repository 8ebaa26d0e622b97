"""Lockstep: reading one batch at a time, between the steps and not ahead of them."""

import contextlib
from typing import Any

from kerasloop.data.feed import Feed
from kerasloop.data.randomness import MODULES, noting_draws
from kerasloop.utils.checks import warn


class Lockstep:
    """A watch for a source that shares a global generator with batch hooks or an eager step.

    How far such a source was read ahead would decide who gets which numbers. So the first step is
    made in lockstep, and if both sides draw in it, all the others are too.
    """

    def __init__(self, feed: Feed, always: bool) -> None:
        self._always = always
        self._source = feed.source
        randomness = feed.randomness
        # A draw by a background thread cannot be told from anyone else's.
        is_unseen = feed.source.reads_in_background
        self._watches = not (always or is_unseen or not randomness or randomness.is_private)
        self._by_source = randomness.drawn_from if randomness else set()
        self._by_others: set[str] = set()
        self._is_first_step = True
        self._is_shared = False

    def applies(self, runs_python: bool) -> bool:
        """`runs_python` says that user code runs at each step."""
        is_trial = self._watches and runs_python and self._is_first_step
        return self._always or self._is_shared or is_trial

    def watching(self, runs_python: bool) -> contextlib.AbstractContextManager[Any]:
        if self._watches and runs_python and not self._is_shared:
            return noting_draws(self._by_others)
        return contextlib.nullcontext()

    def end_block(self) -> None:
        shared = self._by_source & self._by_others
        if shared and not self._is_shared:
            self._is_shared = True
            if not self._is_first_step:
                warn(
                    f"This run may not repeat: {self._source.name} was read ahead, and draws from "
                    f"the global generator of {MODULES[min(shared)]}, as a batch hook or the step "
                    "does. Give one of them its own generator, or pass `max_block_steps=1`."
                )
        self._is_first_step = False
