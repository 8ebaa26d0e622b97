"""The base class of all sources."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kerasloop.checkpoint.schema import DataSignature
from kerasloop.data.block import BatchSpec, Block

if TYPE_CHECKING:
    from kerasloop.data.resumable import ResumableFeed


class SourceInterrupted(BaseException):
    """The exception with which a signal breaks into a source that is being read."""

    was_caught = False  # By the source, which then gave who knows what.


@dataclasses.dataclass(frozen=True)
class Position:
    """The place in a source just after a batch."""

    passes: int = 0
    index: int = 0
    iterator_state: Any = None  # If the source can save its position.


class Replay(NamedTuple):
    """The terms on which a source is read again, up to a saved position."""

    pass_limit: float  # The most batches that the saved run took from one pass.
    skips: Callable[[], bool]  # Whether to skip the earlier passes that are left.
    report: Callable[[int], None]  # Gets each number of batches that is read again.


class Source(abc.ABC):
    """An iterator over the user's data, which gives blocks pass after pass and knows its place."""

    data: Any = None  # The user's iterable or function, if it is a stream.
    length: int | None = None  # Batches in a pass, as far as is known.
    endless = False
    restarts = True
    shapes_vary: bool | None = None  # In more than the batch size. None if nobody can tell.
    replays = False  # Whether `seek` reads everything again.
    replays_pass = False  # Its state leads only to the start of a pass, which is then read again.
    runs_user_code = True
    uses_model = False  # As far as has been seen. It is then not read ahead.
    first_epoch = 0  # The number that its first pass has for a sampler.
    may_hold_position = False  # Its `data` may, so that two readers would move each other.
    reads_in_background = False  # On threads of its own, however little is asked of it.
    may_be_batches = False  # A list of arrays, which the user may have meant as batches.
    tracks_position = False  # Set when a checkpoint may ask for a position.
    order_seed: int | None = None  # Set if the source is shuffled here.
    moves_chunks = True  # With `shuffle="batch"`. Not in a run that was saved without this.
    short_rows = 0  # Those of the last batch of arrays, if it is short.
    spans_passes = False  # Set for arrays whose batches run on from one pass into the next.
    is_distributed = False  # It is only this worker's share, in parts for its replicas.
    cut_short_by: str | None = None  # The member that ran out inside a pass.

    def __init__(self, name: str) -> None:
        self.name = name
        self.passes = 0
        self.index = 0
        self.drained = False  # This pass has no more batches.
        self.members: Mapping[str, ResumableFeed] = {}  # Those of a `Zip`.
        self.leaders: list[str] = []  # The members with which a pass may end.

    @abc.abstractmethod
    def read(self, into: list[Block], count: int, seconds: float) -> None:
        """Appends up to `count` batches of this pass, or as many as about `seconds` allow.

        The batches read before an error are in `into` when it is raised.
        """

    @abc.abstractmethod
    def seek(self, position: Position, pass_limit: float, seen: Callable[[Block], None]) -> None:
        """Goes forward to where an earlier run was, whose passes ended at `pass_limit` at most."""

    def use(self, steps: int) -> None:
        """Hears that so many more batches have had their steps."""
        return

    def end_epoch(self) -> None:
        """Hears that no batch is needed until the callbacks have run."""
        return

    def lead_with(self, leaders: list[str]) -> None:
        self.leaders = leaders

    def end_pass(self) -> None:
        self.passes, self.index, self.drained = self.passes + 1, 0, False

    def iterator_state(self) -> Any:
        return None

    def users_state(self) -> Any:
        """Returns what the user's own `state_dict` gives now, and moves nothing."""
        return None

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds whatever runs the source's code, to learn whether it `uses_model`."""
        return contextlib.nullcontext()

    def skim(self, pass_limit: float) -> None:
        """Does the least with this pass that leaves later ones as they were, if it `replays`."""
        raise NotImplementedError

    def empty_batch(self) -> Block:
        """Returns a block of one batch without rows, if it `is_distributed`."""
        raise NotImplementedError

    def signature(self) -> DataSignature:
        """Returns what must not change between a run and its resume."""
        return {"batches": self.length}

    def possible_specs(self, like: BatchSpec) -> list[BatchSpec]:
        """Returns dense specs that stand for its batches, if they are known without reading.

        If the sizes are not known, `like` lends its own, and the source suits a model if any does.
        """
        return []

    def checksum(self) -> int | None:
        """Returns a checksum of the contents, if they are in memory or on disk."""
        return None

    def is_moved_by_others(self) -> bool:
        """Tells whether anyone else's draws would change its later batches, unknown to a save."""
        return False

    def is_in(self, value: Any) -> bool:
        """Tells whether a draw from `value` is one from this source."""
        return False

    def close(self) -> None:
        """Stops whatever runs in the background."""
        return

    def _shuffle_passes(self) -> None:
        # `keras.utils.set_random_seed` seeds NumPy's global generator.
        self.order_seed = int(np.random.randint(2**31 - 1))

    def _order(self, size: int, pass_number: int, salt: int | None = None) -> np.ndarray:
        seed = [part for part in (self.order_seed, pass_number, salt) if part is not None]
        return np.random.default_rng(seed).permutation(size)
