"""Grain's datasets and loaders."""

from typing import Any

from kerasloop import _keras
from kerasloop.data.streams import ENDLESS_LENGTH, Expectations, StreamSource

# Each of these ends only when its parent does.
_LASTING = {"Batch", "Filter", "Map", "MapWithIndex", "Prefetch", "ProcessPrefetch", "RandomMap"}
_LASTING |= {"Rebatch", "Repeat", "ThreadPrefetch", "WindowShuffle", "WithOptions", "_WithSeed"}


class GrainSource(StreamSource):
    """Grain keeps its position in the iterator, and every pass is like the first."""

    reads_in_background = True

    def __init__(self, name: str, data: Any, expectations: Expectations) -> None:
        super().__init__(name, data, expectations)
        self.replays = False
        self.endless = _is_endless(data)

    def _state(self) -> Any:
        return None if self._iterator is None else self._iterator.get_state()  # type: ignore[attr-defined]

    def _load_state(self, state: Any) -> None:
        if state is not None:
            self._current_iterator().set_state(state)  # type: ignore[attr-defined]


def _is_endless(data: Any) -> bool:
    kind = type(data).__name__
    if hasattr(data, "__len__"):
        return len(data) >= ENDLESS_LENGTH
    if kind == "DataLoader":
        return _is_endless(_keras.attribute(data, "_sampler"))
    if kind == "RepeatIterDataset" and _keras.attribute(data, "_num_epochs") is None:
        return True
    return kind.removesuffix("IterDataset") in _LASTING and all(map(_is_endless, data.parents))
