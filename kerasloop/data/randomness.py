"""The global random generators of NumPy and Python, from which a source may draw."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerasloop import _keras

States = dict[str, Any]


def capture() -> States:
    version, words, spare = random.getstate()
    name, key, *rest = np.random.get_state()
    return {
        "numpy": (name, key.tobytes(), *rest),  # type: ignore[attr-defined]
        "python": (version, np.array(words, np.uint32).tobytes(), spare),
    }


def restore(states: States) -> None:
    if "numpy" in states:
        name, key, place, has_spare, spare = states["numpy"]
        np.random.set_state((name, np.frombuffer(key, np.uint32), place, has_spare, spare))
    if "python" in states:
        version, words, spare = states["python"]
        random.setstate((version, tuple(np.frombuffer(words, np.uint32).tolist()), spare))


class SourceRandomness:
    """Surrounds every call into a source.

    A source gets a global Keras seed generator of its own, since a step that runs meanwhile may
    use the real one. A `private` source, as for validation, also gets its own streams of NumPy's
    and Python's generators, so that it leaves training's numbers alone.
    """

    def __init__(self, private: str | None = None) -> None:
        self.watching = False  # Set when a checkpoint needs the next two.
        self.origin: States | None = None  # The generators just before the first batch.
        self.drawn_from: set[str] = set()
        self._seed_generator = None
        self._private = private
        self._own: States | None = None
        if private is not None:
            self.origin = self._own = _derived(private)

    def begin_at(self, origin: States) -> None:
        self.origin = origin
        if self._private is None:
            restore(origin)
        else:
            self._own = origin

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer = capture() if self.watching or self._own else None
        self.origin = self.origin or outer
        restore(self._own or {})
        outer_seeds = _keras.swap_global_seed_generator(self._seed_generator)
        try:
            yield
        finally:
            self._seed_generator = _keras.swap_global_seed_generator(outer_seeds)
            if outer and self._own:
                self._own = capture()
                restore(outer)
            elif outer:
                self.drawn_from.update(k for k, state in capture().items() if state != outer[k])


def _derived(name: str) -> States:
    """Returns states that follow from the present ones and the name, and draws nothing."""
    outer = capture()
    seed = zlib.crc32(repr((name, outer["numpy"])).encode())
    np.random.seed(seed)
    random.seed(seed)
    derived = capture()
    restore(outer)
    return derived
