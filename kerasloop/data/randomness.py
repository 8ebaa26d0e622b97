"""The global random generators of NumPy and Python, from which a source may draw."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerasloop import _keras
from kerasloop.backend import backend

States = dict[str, Any]

MODULES = {"numpy": "`np.random`", "python": "`random`", "tensorflow": "`tf.random`"}


def capture() -> States:
    """Returns the states as plain data, which `==` can compare and a checkpoint can hold."""
    version, words, spare = random.getstate()
    return {
        "numpy": _numpy_state(),
        "python": (version, np.array(words, np.uint32).tobytes(), spare),
    }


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


@contextlib.contextmanager
def noting_draws(drawn_from: set[str]) -> Iterator[None]:
    """Adds the names of the generators that are drawn from meanwhile."""
    readers = _numpy_state, random.getstate, backend().random_state
    before = [read() for read in readers]
    try:
        yield
    finally:
        states = zip(MODULES, readers, before, strict=True)
        drawn_from.update(name for name, read, state in states if read() != state)


class SourceRandomness:
    """The random generators that a source sees while it is read.

    A source gets a global Keras seed generator of its own, since a step that runs meanwhile may
    use the real one. A `private` source, as for validation, also gets its own streams of NumPy's
    and Python's generators, so that it leaves training's numbers alone.
    """

    def __init__(self, private: str | None = None) -> None:
        self.origin: States | None = None  # The generators just before the first batch.
        self.drawn_from: set[str] = set()  # The global generators that the source uses.
        self.is_private = private is not None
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

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.origin = self.origin or capture()
        outer_seeds = _keras.swap_global_seed_generator(self._seed_generator)
        try:
            with self._private_streams() if self.is_private else noting_draws(self.drawn_from):
                yield
        finally:
            self._seed_generator = _keras.swap_global_seed_generator(outer_seeds)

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
    derived = capture()
    restore(outer)
    return derived
