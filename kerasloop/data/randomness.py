"""The global random generators of NumPy, Python and torch, from which a source may draw."""

import contextlib
import random
import sys
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import keras
import numpy as np

from kerasloop import _keras, backend

States = dict[str, Any]  # By "numpy", "python", "torch", its "device", and "keras".

_NAMES = ("numpy", "python", "torch")


def capture(names: Collection[str] = _NAMES) -> States:
    """Returns the states as plain data, which `==` can compare and a checkpoint can hold."""
    states: States = {}
    if "numpy" in names:
        states["numpy"] = _numpy_state()
    if "python" in names:
        version, words, spare = random.getstate()
        states["python"] = version, np.array(words, np.uint32).tobytes(), spare
    if "torch" in names and (torch := sys.modules.get("torch")):  # A loader's, on any backend.
        states["torch"] = torch.get_rng_state().numpy().tobytes()
        if generator := backend.device_generator():
            states["device"] = np.asarray(generator).tobytes()
    return states


def of_source() -> States:
    """Adds the global seed generator of Keras. While a source is read, that is its own."""
    generator = _keras.existing_global_seed_generator()
    return capture() | {"keras": generator and generator.state.numpy().tolist()}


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
    if "device" in states and (on_device := backend.device_generator()):
        on_device.assign(np.frombuffer(bytearray(states["device"]), np.uint8))
    if "keras" in states:
        generator = states["keras"] and keras.random.SeedGenerator(0)
        if generator:
            generator.state.assign(np.array(states["keras"]))
        _keras.swap_global_seed_generator(generator)


class SourceRandomness:
    """The random generators that a source sees while it is read.

    A source gets a global Keras seed generator of its own, since a step that runs meanwhile may
    use the real one. On PyTorch it gets its own stream of torch's generator too, since dropout
    draws from that. A `private` source, a validation set or a member of a `Zip`, gets its own
    streams of all of them, so that it leaves the numbers of others alone.
    """

    def __init__(self, private: str | None = None) -> None:
        self._private = private
        self._own: States = _derived(private) if private else {}
        self._names = _NAMES if private else ("torch",) * (keras.config.backend() == "torch")
        self._seed_generator = None
        self.shared = [name for name in _NAMES if name not in self._names]
        self.origin: States | None = self._own or None  # The generators before the first batch.

    def begin_at(self, origin: States, rewinds: bool) -> None:
        self.origin = origin
        if rewinds and self._private:
            self._own = origin
        elif rewinds:
            restore(origin)

    def go_on_from(self, earlier: "SourceRandomness") -> None:
        """Takes over the streams that an earlier call left, for the same iterator."""
        self._seed_generator = earlier._seed_generator
        if self._names == earlier._names:
            self._own = earlier._own

    def branch_off(self, salt: int) -> None:
        """Keeps a source that starts afresh from repeating the numbers of its own streams."""
        if self._private:
            self.begin_at(_derived(f"{self._private} {salt}"), rewinds=True)
        elif self._names:
            self._own = _torch_stream(zlib.crc32(capture(["torch"])["torch"], salt))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.origin = self.origin or capture()
        outer, is_first = capture(self._names), not self._own
        outer_seeds = _keras.swap_global_seed_generator(self._seed_generator)
        restore(self._own)
        try:
            yield
        finally:
            self._seed_generator = _keras.swap_global_seed_generator(outer_seeds)
            self._own = capture(self._names)
            if is_first and outer:
                # The source keeps the script's stream if it draws at once. Otherwise the step does.
                other = _torch_stream(zlib.crc32(outer["torch"]))
                self._own, outer = (other, outer) if self._own == outer else (self._own, other)
            restore(outer)


def _derived(name: str) -> States:
    """Returns states that follow from the present ones and the name, and draws nothing."""
    outer = capture()
    seed = zlib.crc32(repr((name, outer["numpy"])).encode())
    np.random.seed(seed)
    random.seed(seed)
    derived = capture() | (_torch_stream(seed) if "torch" in outer else {})
    restore(outer)
    return derived


def _torch_stream(seed: int) -> States:
    torch, outer = sys.modules["torch"], capture(["torch"])
    (torch if "device" in outer else torch.default_generator).manual_seed(seed)
    seeded = capture(["torch"])
    restore(outer)
    return seeded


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
