"""The source for a `Zip`."""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterable, Mapping

from kerasloop.backend import backend
from kerasloop.checkpoint.schema import DataSignature
from kerasloop.data.block import MAX_BLOCK_STEPS, Block, BlockSlice, Leaders
from kerasloop.data.buffer import BlockBuffer
from kerasloop.data.randomness import SourceRandomness
from kerasloop.data.resumable import ResumableFeed
from kerasloop.data.source import Position, Source
from kerasloop.data.zip import LONGEST, SHORTEST
from kerasloop.data.zip_blocks import joined


class ZipSource(Source):
    """Joins the batches of several members, each of which has a feed of its own.

    A batch stays in its member's feed until its step has run, so that each feed knows its own
    position. A pass ends with the leader's. Where lengths are not known, several members begin as
    leaders, and the first pass shows which one remains.
    """

    def __init__(
        self, name: str, sources: Mapping[str, Source], until: str, rewinds: bool, place: str
    ) -> None:
        """If it `rewinds`, as for validation, every member starts again with each pass.

        Its `place` tells it from the call's other sources, without the name of any member.
        """
        super().__init__(name)
        self.members = {
            key: _feed(sources[key], f"{place}/{index}") for index, key in enumerate(sources)
        }
        self.runs_user_code = any(source.runs_user_code for source in sources.values())
        self.reads_in_background = any(source.reads_in_background for source in sources.values())
        self.may_be_batches = any(source.may_be_batches for source in sources.values())
        vary = {source.shapes_vary for source in sources.values()}
        self.shapes_vary = True in vary or (None if None in vary else False)
        self._until = until
        self._rewinds = rewinds
        self._lengths = {key: source.length for key, source in sources.items()}
        self._first_rows: dict[str, int] = {}
        self._first_leaders = _first_leaders(sources, until)
        self._most_batches = _most_in_a_row(sources.values())
        self._ahead = 0  # Batches that were joined and are not used yet.
        self._capacity = 1  # Of the last block. To read more would leave the members odd ends.
        self._sharing: set[str] = set()  # The members that draw from TensorFlow's generator.
        self.lead_with(self._first_leaders)
        self.endless = all(sources[key].endless for key in self.leaders)

    def read(self, into: list[Block], count: int, seconds: float) -> None:
        count = min(count, self._capacity)
        if not self._ahead and not self._prepare_members(count, seconds):
            self.drained = True
            return
        if self._ahead and self._awaits_leader():
            return
        parts = {}
        # The leaders come first, so that no other member is read past the end of the pass.
        for key in dict.fromkeys([*self.leaders, *self.members]):
            if (part := self._next_of(key, count, seconds, restarts=not self._ahead)) is None:
                return
            parts[key], count = part, min(count, part.stop - part.start)
        as_written = {key: parts[key] for key in self.members}
        block = joined(as_written, self.index, count, self._most_batches, self._leading(parts))
        into.append(block)
        self._capacity = block.spec.capacity
        self.index += block.size
        self._ahead += block.size
        self._follow_leader()

    def use(self, steps: int) -> None:
        self._ahead -= steps
        for member in self.members.values():
            member.use(steps)

    def end_epoch(self) -> None:
        self._follow_leader()
        for key, member in self.members.items():
            if key not in self.leaders:
                member.end_epoch()

    def end_pass(self) -> None:
        for key in self.members if self._rewinds else self.leaders:
            self.members[key].end_epoch(ends_pass=self.members[key].source.restarts)
        self._ahead = 0
        if self._rewinds:
            self.lead_with(self._first_leaders)
        super().end_pass()

    def seek(self, position: Position, pass_limit: float, seen: Callable[[Block], None]) -> None:
        """Each member's feed finds its own place."""
        self.passes, self.index, self.drained = position.passes, position.index, False
        self._ahead = 0

    def lead_with(self, leaders: list[str]) -> None:
        self.leaders = leaders
        for key, member in self.members.items():
            # One that ends with the leader keeps its short batch, and so stays beside its rows.
            is_paired = member.source.short_rows and self._lengths[key] == self._lengths[leaders[0]]
            member.source.spans_passes = key not in leaders and not is_paired
        self._note_length()

    def signature(self) -> DataSignature:
        members = {key: member.signature() for key, member in self.members.items()}
        return {"members": members, "until": self._until, "batch_size": None}

    def checksum(self) -> int:
        checksums = [self.members[key].source.checksum() for key in sorted(self.members)]
        return zlib.crc32(repr(checksums).encode())

    def close(self) -> None:
        for member in self.members.values():
            member.source.close()

    def _prepare_members(self, count: int, seconds: float) -> bool:
        """Drops the leaders whose pass has ended. Returns False if that ends the pass here too."""
        if self._awaits_leader():
            self._settle_leader(seconds)
        ended = []
        for key in self.leaders:
            if self._next_of(key, count, seconds, restarts=False) is None:
                ended.append(key)
                if not self.index:
                    self.members[key].end_epoch()  # Refuses it by name, if it never had a batch.
                if self._until == SHORTEST or ended == self.leaders:
                    self.lead_with(ended[:1])
                    self._follow_leader()
                    return False
        self.lead_with([key for key in self.leaders if key not in ended])
        return True

    def _awaits_leader(self) -> bool:
        """Tells whether a batch of arrays is due that is short only if it ends the pass."""
        sources = (member.source for member in self.members.values())
        is_last = len(self.leaders) > 1 and self._lengths[self.leaders[0]] == self.index + 1
        return is_last and any(one.short_rows and not one.spans_passes for one in sources)

    def _settle_leader(self, seconds: float) -> None:
        """Drops the leader whose length is known, if another shows that it does not lead."""
        for key in self.leaders[1:]:
            part = self._next_of(key, 1, seconds, restarts=False)
            rows = part.block.spec.rows if part else 0
            goes_on = rows >= self._first_rows.get(key, 1)  # A short batch is taken for its last.
            if part is None if self._until == SHORTEST else goes_on:
                self.lead_with(self.leaders[1:])
                return

    def _leading(self, parts: Mapping[str, BlockSlice]) -> Leaders:
        """Members that may yet lead weigh by how full their batches are, to be comparable."""
        full = self._first_rows = self._first_rows or {
            key: part.block.spec.rows or 1 for key, part in parts.items()
        }
        base = full[self._first_leaders[0]]
        members = [(key, full[key] / base, parts[key].block.spec.leaders) for key in self.leaders]
        return Leaders(tuple(members), self._until == SHORTEST)

    def _next_of(self, key: str, count: int, seconds: float, restarts: bool) -> BlockSlice | None:
        """Returns a member's next batches. It can restart only when all its others were used."""
        member, before = self.members[key], backend().random_state()
        # Otherwise the length of a block would decide which member gets which numbers.
        count = 1 if len(self._sharing) > 1 else count
        while not (part := member.look_ahead(self._ahead, count, seconds)) and restarts:
            member.end_epoch()
            if member.exhausted:
                self.drained, self.restarts = True, False
                self.cut_short_by = member.source.name
                break
        if backend().random_state() != before:
            self._sharing.add(key)
        return part

    def _follow_leader(self) -> None:
        """Ends the pass as soon as the only leader is known to have no more batches."""
        self._note_length()
        leader = self.members[self.leaders[0]]
        if len(self.leaders) == 1 and leader.ends_after(self._ahead):
            self.drained, self.restarts = True, leader.source.restarts

    def _note_length(self) -> None:
        first, *others = self.leaders
        self.length = None if others else self.members[first].source.length


def _feed(source: Source, place: str) -> ResumableFeed:
    # With shared global generators, a member's numbers would depend on how far others were read.
    randomness = SourceRandomness(private=place) if source.runs_user_code else None
    buffer = BlockBuffer(source.name, [], None)
    return ResumableFeed(source, buffer, randomness, contextlib.nullcontext)


def _first_leaders(sources: Mapping[str, Source], until: str) -> list[str]:
    """Returns the members with which a pass may end, as far as their lengths tell."""
    if until not in (LONGEST, SHORTEST):
        return [until]
    lengths = {key: source.length for key, source in sources.items() if not source.endless}
    known = [key for key, length in lengths.items() if length]
    sizes = {key: (lengths[key], sources[key].short_rows or math.inf) for key in known}
    known.sort(key=sizes.__getitem__, reverse=until == LONGEST)
    return known[:1] + [key for key in lengths if key not in known] or list(sources)[:1]


def _most_in_a_row(sources: Iterable[Source]) -> int:
    """A block ends with a stream's pass. It is rounded up, since each bound is compiled anew."""
    lengths = [source.length for source in sources if source.length and source.runs_user_code]
    return min([MAX_BLOCK_STEPS, *(1 << length.bit_length() for length in lengths)])
