"""`Zip`: several sources that are read side by side. Pickles name this module."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

from kerasloop import backend
from kerasloop.data.batch import MAX_BLOCK_STEPS, Block, Leaders, joined
from kerasloop.data.convert import is_stream
from kerasloop.data.source import ArraySource, Replay, Source
from kerasloop.utils import checks
from kerasloop.utils.codec import State
from kerasloop.utils.nest import sorted_keys

LONGEST, SHORTEST = "longest", "shortest"


class Zip:
    """A source whose batch is a dict with one batch of each member.

    One member's pass is the pass of the whole. The others restart whenever they end, and go on
    across passes. Arrays that restart fill their last batch from their next pass.

    Args:
        members: The data by name. Each is `x`, `(x, y)` or `(x, y, sample_weight)` of arrays, or
            any source of batches that `fit_custom` takes.
        batch_size: Rows in a batch of the members that are arrays, or a dict of that by name.
            Defaults to the `batch_size` of the call, and then to 32.
        until: The member with which a pass ends: the `"longest"` or the `"shortest"` of those
            that are not known to be endless, or one by its name.

    Example:

    ```python
    def both(model, data, training):
        (x, y), more = data["labelled"], data["unlabelled"]
        return keras.ops.mean((model(x) - y) ** 2) + keras.ops.mean(model(more) ** 2)

    model = kerasloop.mix_in(keras.Sequential([keras.layers.Dense(1)]))
    model.compile(kerasloop.Update("adam", loss=both))
    labelled, unlabelled = (np.ones((64, 4)), np.ones((64, 1))), np.zeros((640, 4))
    model.fit_custom(kerasloop.Zip({"labelled": labelled, "unlabelled": unlabelled}))
    ```
    """

    def __init__(
        self,
        members: Mapping[str, Any],
        batch_size: int | Mapping[str, int | None] | None = None,
        until: str = LONGEST,
    ) -> None:
        if not (isinstance(members, Mapping) and members):
            kind = ValueError if isinstance(members, Mapping) else TypeError
            expected = "a dict of at least one source by name"
            raise kind(checks.error_message("members", expected, members))
        checks.check_keys("members", members)
        checks.check_choice("until", until, (LONGEST, SHORTEST, *members))
        if until in (LONGEST, SHORTEST) and until in members:
            raise ValueError(f"until={until!r} is ambiguous, since a member has that name.")
        self.members = dict(members)
        check = checks.check_optional_int
        self.batch_sizes = checks.by_name("batch_size", batch_size, members, "members", check)
        self.until = until

    def __repr__(self) -> str:
        return f"Zip({list(self.members)}, until={self.until!r})"


def is_source(data: Any) -> bool:
    """Tells what gives its own batches from arrays."""
    return isinstance(data, Zip) or is_stream(data)


class ZipSource(Source):
    """Joins the batches of several members, each of which keeps its own place.

    A pass ends with the leader's. Where lengths are not known, several members begin as leaders,
    and the first pass shows which one remains.
    """

    def __init__(self, name: str, members: dict[str, Source], until: str, rewinds: bool) -> None:
        """If it `rewinds`, as for validation, every member starts again with each pass."""
        super().__init__(name)
        self.members = members
        self.runs_user_code = any(member.runs_user_code for member in members.values())
        vary = {member.shapes_vary for member in members.values()}
        self.shapes_vary = True in vary or (None if None in vary else False)
        self._until = until
        self._rewinds = rewinds
        self._lengths = {key: member.length for key, member in members.items()}
        arrays = {key: one for key, one in members.items() if isinstance(one, ArraySource)}
        self._short_rows = {key: one.short_rows for key, one in arrays.items()}
        self._first_rows: dict[str, int] = {}
        self._first_leaders = self._possible_leaders()
        # A block ends with a stream's pass. It is rounded up, since each bound is compiled anew.
        lengths = [one.length for one in members.values() if one.length and one.runs_user_code]
        self._most_batches = min([MAX_BLOCK_STEPS, *(1 << n.bit_length() for n in lengths)])
        self._capacity = 1  # Of the last block. To read more would leave the members odd ends.
        self._sharing: set[str] = set()  # The members that draw from TensorFlow's generator.
        self._lead_with(self._first_leaders)
        self.endless = all(members[key].endless for key in self._leaders)

    def read(self, skipped: int, count: int, seconds: float) -> Block | None:
        count = min(count, self._capacity)
        if self.ends_after(skipped) or (skipped and self._awaits_leader(skipped)):
            return None
        if not (skipped or self._find_leaders(count, seconds)):
            return None
        parts = {}
        # The leaders come first, so that no other member is read past the end of the pass.
        for key in dict.fromkeys([*self._leaders, *self.members]):
            member = self.members[key]
            while not (part := self._read_member(key, skipped, count, seconds)):
                if skipped:  # A member can restart only when all its batches are used.
                    return None
                member.end_epoch()
                if member.exhausted:
                    self.cut_short_by = member.name
                    return None
            parts[key], count = part, part.size
        keys, leaders = sorted_keys(self.members), self._leading(parts)
        blocks = [parts[key] for key in keys]
        block = joined(dict, keys, blocks, most_batches=self._most_batches, leaders=leaders)
        self._capacity = block.spec.capacity
        self._lead_with(self._leaders)  # A hook may have changed the leader's length.
        return block

    def ends_after(self, steps: int) -> bool:
        first, *others = self._leaders
        is_cut = self.cut_short_by is not None and not steps
        return is_cut or (not others and self.members[first].ends_after(steps))

    def use(self, steps: int) -> None:
        super().use(steps)
        for member in self.members.values():
            member.use(steps)

    def end_epoch(self, ends_pass: bool = False) -> None:
        for key, member in self.members.items():
            if key not in self._leaders and not self._spans(key):
                member.end_epoch()
        super().end_epoch(ends_pass)

    def end_pass(self, had_batches: bool = False) -> None:
        for key in self.members if self._rewinds else self._leaders:
            self.members[key].end_epoch(ends_pass=True)
        has_ended = all(self.members[key].exhausted for key in self._leaders)
        self.exhausted = has_ended or self.cut_short_by is not None
        self._lead_with(self._first_leaders if self._rewinds else self._leaders)
        super().end_pass()

    def signature(self) -> State:
        members = {key: member.signature() for key, member in self.members.items()}
        return {"members": members, "until": self._until, "batch_size": None}

    def checksum(self) -> int:
        checksums = [self.members[key].checksum() for key in sorted(self.members)]
        return zlib.crc32(repr(checksums).encode())

    def state_dict(self) -> State:
        return super().state_dict() | {"leaders": self._leaders}

    def must_replay(self, state: State) -> bool:
        saved = self._saved_members(state)
        return any(one.must_replay(own) for key, one, own in saved if key in state["leaders"])

    def rewind(self, state: State, afresh: bool | None) -> None:
        super().rewind(state, afresh)
        for key, member, own in self._saved_members(state):
            # The leaders start together, or the wrong one would seem to be the longest.
            is_forced = self.is_afresh and key in state["leaders"]
            member.rewind(own, is_forced or (False if afresh is False else None))

    def begins_otherwise(self, state: State) -> list[str]:
        saved = self._saved_members(state)
        return [name for _, member, own in saved for name in member.begins_otherwise(own)]

    def restore(self, state: State, replay: Replay) -> None:
        if not self._rewinds:
            self._lead_with(state["leaders"])
        for _, member, own in self._saved_members(state):
            member.restore(own, replay)
        super().restore(state, replay)
        if isinstance(leader := self.members[self._leaders[0]], ArraySource):
            self.index = leader.index  # Its batch size may have changed.

    def _saved_members(self, state: State) -> list[tuple[str, Source, State]]:
        saved = state["members"]
        return [(key, member, saved[key]) for key, member in self.members.items() if key in saved]

    def _possible_leaders(self) -> list[str]:
        """Returns the members with which a pass may end, as far as their lengths tell."""
        if self._until not in (LONGEST, SHORTEST):
            return [self._until]
        finite = [key for key, member in self.members.items() if not member.endless]
        sizes = {k: (self._lengths[k], self._short_rows.get(k) or math.inf) for k in finite}
        known = [key for key in finite if self._lengths[key]]
        known.sort(key=sizes.__getitem__, reverse=self._until == LONGEST)
        return known[:1] + [key for key in finite if key not in known] or list(self.members)[:1]

    def _lead_with(self, leaders: list[str]) -> None:
        self._leaders = leaders
        self.length = self.members[leaders[0]].length if len(leaders) == 1 else None

    def _find_leaders(self, count: int, seconds: float) -> bool:
        """Drops the leaders whose pass has ended. Returns False if that ends the pass here too."""
        for key in self._leaders[1:] if self._awaits_leader(0) else ():
            part = self._read_member(key, 0, 1, seconds)
            # A short batch is taken for the member's last.
            goes_on = part and (part.spec.rows or 1) >= self._first_rows.get(key, 1)
            if part is None if self._until == SHORTEST else goes_on:
                self._lead_with(self._leaders[1:])
                break
        ended = []
        for key in self._leaders:
            if self._read_member(key, 0, count, seconds) is None:
                ended.append(key)
                if not self.index:
                    self.members[key].end_epoch()  # Refuses it by name, if it never had a batch.
                if self._until == SHORTEST or ended == self._leaders:
                    self._lead_with(ended[:1])
                    return False
        self._lead_with([key for key in self._leaders if key not in ended])
        return True

    def _awaits_leader(self, skipped: int) -> bool:
        """Tells whether a batch of arrays is due that is short only if it ends the pass."""
        first, *others = self._leaders
        is_last = bool(others) and self._lengths[first] == self.index + skipped + 1
        return is_last and any(rows and not self._spans(k) for k, rows in self._short_rows.items())

    def _spans(self, key: str) -> bool:
        """Arrays that end with the leader keep their short batch, and so stay beside its rows."""
        if key in self._leaders or key not in self._short_rows:
            return False
        return not self._short_rows[key] or self._lengths[key] != self._lengths[self._leaders[0]]

    def _read_member(self, key: str, skipped: int, count: int, seconds: float) -> Block | None:
        member = self.members[key]
        if isinstance(member, ArraySource):
            return member.read(skipped, count, seconds, self._spans(key))
        before = backend.random_state()
        # Otherwise the length of a block would decide which member gets which numbers.
        part = member.read(skipped, 1 if len(self._sharing) > 1 else count, seconds)
        if backend.random_state() != before:
            self._sharing.add(key)
        return part

    def _leading(self, parts: Mapping[str, Block]) -> Leaders:
        """Members that may yet lead weigh by how full their batches are, to be comparable."""
        full = self._first_rows or {key: part.spec.rows or 1 for key, part in parts.items()}
        self._first_rows, base = full, full[self._first_leaders[0]]
        members = [(key, full[key] / base, parts[key].spec.leaders) for key in self._leaders]
        return Leaders(tuple(members), self._until == SHORTEST)
