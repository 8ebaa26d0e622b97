"""Sources for the loaders that can save their position: Grain's, Hugging Face's and torchdata's."""

from typing import Any

from kerasloop.data.streams import ENDLESS_LENGTH, BatchRules, StreamSource
from kerasloop.utils.checks import warn
from kerasloop.utils.private import attribute

# Each of these ends only when its parent does.
_LASTING = {"Batch", "Filter", "Map", "MapWithIndex", "Prefetch", "ProcessPrefetch", "RandomMap"}
_LASTING |= {"Rebatch", "Repeat", "ThreadPrefetch", "WindowShuffle", "WithOptions", "_WithSeed"}


class GrainSource(StreamSource):
    """A Grain dataset or loader. Its iterator has the state, and every pass is like the first."""

    reads_in_background = True

    def __init__(self, name: str, data: Any, rules: BatchRules) -> None:
        super().__init__(name, data, rules)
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
        return _is_endless(attribute(data, "_sampler"))
    if kind == "RepeatIterDataset" and attribute(data, "_num_epochs") is None:
        return True
    return kind.removesuffix("IterDataset") in _LASTING and all(map(_is_endless, data.parents))


class HuggingFaceSource(StreamSource):
    """A Hugging Face `IterableDataset`. A state, once loaded, would start every pass there."""

    _is_loaded = False

    def close(self) -> None:
        super().close()
        if self._is_loaded:
            self._is_loaded = False
            self.data.load_state_dict({})

    def _state(self) -> Any:
        return {"epoch": self.data.epoch} if self._iterator is None else super()._state()

    def _load_state(self, state: Any) -> None:
        self.data.set_epoch(state.get("epoch", self.data.epoch))  # Or the state is ignored.
        if not self.index:
            return
        self._is_loaded = True
        self.data.load_state_dict(state)
        if _has_shuffle_buffer(attribute(self.data, "_ex_iterable")):
            warn(
                f"This resume may not be exact: the state of {self.name} leaves out its shuffle "
                "buffer, whose rows this pass may then miss. Pass `lambda: dataset` to have it "
                "read again instead."
            )


def _has_shuffle_buffer(stage: Any) -> bool:
    inputs = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", [])]
    is_buffer = type(stage).__name__.startswith("BufferShuffled")
    return is_buffer or any(_has_shuffle_buffer(one) for one in inputs if one is not None)


class StatefulLoaderSource(StreamSource):
    """A `StatefulDataLoader`. Its state is that of its last iterator, even one left half-way."""

    def _load_state(self, state: Any) -> None:
        super()._load_state(state)
        if not (self.index or state.get("_iterator_finished", True)):
            iter(self.data)  # Takes the state, so that the next iterator begins a new pass.
