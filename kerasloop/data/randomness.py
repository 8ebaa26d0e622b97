"""The global random generators of NumPy, Python and torch, from which a source may draw."""

import contextlib
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasloop import _keras

States = dict[str, Any]

_NAMES = ("numpy", "python", "torch")


def capture() -> States:
    """Returns the states as plain data, which `==` can compare and a checkpoint can hold."""
    version, words, spare = random.getstate()
    states = {
        "numpy": _numpy_state(),
        "python": (version, np.array(words, np.uint32).tobytes(), spare),
    }
    return states | ({"torch": state} if (state := _torch_state()) else {})


def of_source() -> States:
    """Adds the global seed generator of Keras. While a source is read, that is its own."""
    generator = _keras.existing_global_seed_generator()
    return capture() | {"keras": generator and generator.state.numpy().tolist()}


def _torch_state() -> bytes | None:
    """A `DataLoader` draws from this generator on any backend."""
    torch = sys.modules.get("torch")
    return torch.get_rng_state().numpy().tobytes() if torch else None


def _seeded_torch_state(seed: int) -> bytes:
    return sys.modules["torch"].Generator().manual_seed(seed).get_state().numpy().tobytes()


def _numpy_state() -> Any:
    state = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return _without_arrays(state)
    key, place = state["state"]["key"], state["state"]["pos"]
    return "MT19937", key.tobytes(), place, state["has_gauss"], state["gauss"]


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def restore(states: States) -> None:
    if isinstance(states.get("numpy"), dict):
        np.random.set_state(states["numpy"])
    elif "numpy" in states:
        name, key, place, has_spare, spare = states["numpy"]
        np.random.set_state((name, np.frombuffer(key, np.uint32), place, has_spare, spare))
    if "python" in states:
        version, words, spare = states["python"]
        random.setstate((version, tuple(np.frombuffer(words, np.uint32).tolist()), spare))
    if "torch" in states and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
    if "keras" in states:
        generator = states["keras"] and keras.random.SeedGenerator(0)
        if generator:
            generator.state.assign(np.array(states["keras"]))
        _keras.swap_global_seed_generator(generator)


@contextlib.contextmanager
def _noting_draws(drawn_from: set[str]) -> Iterator[None]:
    """Adds the names of the generators that are drawn from meanwhile."""
    readers = _numpy_state, random.getstate, _torch_state
    before = [read() for read in readers]
    try:
        yield
    finally:
        states = zip(_NAMES, readers, before, strict=True)
        drawn_from.update(name for name, read, state in states if read() != state)


class SourceRandomness:
    """The random generators that a source sees while it is read.

    A source gets a global Keras seed generator of its own, since a step that runs meanwhile may
    use the real one. On PyTorch it gets its own stream of torch's generator too, since dropout
    draws from that. A `private` source, a validation set or a member of a `Zip`, gets its own
    streams of all of them, so that it leaves the numbers of others alone.
    """

    def __init__(self, private: str | None = None) -> None:
        self.origin: States | None = None  # The generators just before the first batch.
        self.drawn_from: set[str] = set()  # The global generators that the source uses.
        self.is_private = private is not None
        self.torch_stream: bytes | None = None
        self._name = private
        self._seed_generator = None
        self._private: States | None = None
        if private is not None:
            self.origin = self._private = _derived(private)

    def begin_at(self, origin: States) -> None:
        self.origin = origin
        if self.is_private:
            self._private = origin
        else:
            restore(origin)

    def go_on_from(self, earlier: "SourceRandomness") -> None:
        """Takes over the streams that an earlier call left, for the same iterator."""
        self.torch_stream, self._seed_generator = earlier.torch_stream, earlier._seed_generator
        if self.is_private and earlier.is_private:
            self._private = earlier._private

    def branch_off(self, salt: int) -> None:
        """Keeps a source that starts afresh from repeating the numbers of its own streams."""
        if self.is_private:
            self.begin_at(_derived(f"{self._name} {salt}"))
        elif self._has_torch_stream():
            self.torch_stream = _seeded_torch_state(zlib.crc32(_torch_state() or b"", salt))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.origin = self.origin or capture()
        outer_seeds = _keras.swap_global_seed_generator(self._seed_generator)
        try:
            with (
                self._private_streams() if self.is_private else _noting_draws(self.drawn_from),
                self._torch_stream() if self._has_torch_stream() else contextlib.nullcontext(),
            ):
                yield
        finally:
            self._seed_generator = _keras.swap_global_seed_generator(outer_seeds)
            if self._has_torch_stream():  # The global one is the step's, however far this reads.
                self.drawn_from.discard("torch")

    def _has_torch_stream(self) -> bool:
        return not self.is_private and keras.config.backend() == "torch"

    @contextlib.contextmanager
    def _torch_stream(self) -> Iterator[None]:
        outer, is_first = _torch_state() or b"", self.torch_stream is None
        restore({"torch": self.torch_stream or outer})
        try:
            yield
        finally:
            self.torch_stream = _torch_state()
            # The source keeps the script's stream if it draws at once. Otherwise the step does.
            if is_first and self.torch_stream != outer:
                outer = _seeded_torch_state(zlib.crc32(outer))
            elif is_first:
                self.torch_stream = _seeded_torch_state(zlib.crc32(outer))
            restore({"torch": outer})

    @contextlib.contextmanager
    def _private_streams(self) -> Iterator[None]:
        outer = capture()
        restore(self._private or {})
        try:
            yield
        finally:
            self._private = capture()
            restore(outer)


def _derived(name: str) -> States:
    """Returns states that follow from the present ones and the name, and draws nothing."""
    outer = capture()
    seed = zlib.crc32(repr((name, outer["numpy"])).encode())
    np.random.seed(seed)
    random.seed(seed)
    derived = capture() | ({"torch": _seeded_torch_state(seed)} if "torch" in outer else {})
    restore(outer)
    return derived
