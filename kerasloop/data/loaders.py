"""Sources for the loaders that can save their position: Grain's, Hugging Face's and torchdata's."""

from typing import Any

from kerasloop.data.streams import ENDLESS_LENGTH, BatchRules, StreamSource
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

    def users_state(self) -> None:
        return None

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

    def __init__(self, name: str, data: Any, rules: BatchRules) -> None:
        super().__init__(name, data, rules)
        self._stream = self._hugging_face_stream()
        self._is_loaded = False
        if self._stream is not None:  # Its state leaves out the rows in that buffer.
            self.replays_pass = _has_shuffle_buffer(attribute(self._stream, "_ex_iterable"))

    def close(self) -> None:
        super().close()
        if self._is_loaded and self._stream is not None:
            self._stream.load_state_dict({})
        self._is_loaded = False

    def users_state(self) -> Any:
        return None

    def _hugging_face_stream(self) -> Any:
        return self.data

    def _state(self) -> Any:
        return {"epoch": self.data.epoch} if self._iterator is None else super()._state()

    def _load_state(self, state: Any) -> None:
        self.data.set_epoch(state.get("epoch", self.data.epoch))  # Or the state is ignored.
        if self.index:
            self._is_loaded = True
            self.data.load_state_dict(state)


def is_hugging_face_stream(data: Any) -> bool:
    packages = {cls.__module__.partition(".")[0] for cls in type(data).__mro__}
    return "datasets" in packages and hasattr(data, "set_epoch") and hasattr(data, "epoch")


def _has_shuffle_buffer(stage: Any) -> bool:
    inputs = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", [])]
    is_buffer = type(stage).__name__.startswith("BufferShuffled")
    return is_buffer or any(_has_shuffle_buffer(one) for one in inputs if one is not None)


class StatefulLoaderSource(HuggingFaceSource):
    """A `StatefulDataLoader`, whose dataset may be such a stream.

    Its own state is that of its last iterator, even one left half-way. That leaves out the
    loader's `generator`, and the epoch of a stream.
    """

    def users_state(self) -> Any:
        dataset = self.data.dataset
        return dataset.state_dict() if hasattr(dataset, "state_dict") else None

    def _hugging_face_stream(self) -> Any:
        return self.data.dataset if is_hugging_face_stream(self.data.dataset) else None

    def _state(self) -> Any:
        generator = self.data.generator
        return self.data.state_dict() | {
            "generator": None if generator is None else generator.get_state(),
            "epoch": None if self._stream is None else self._stream.epoch,
        }

    def _load_state(self, state: Any) -> None:
        own = {key: value for key, value in state.items() if key not in ("generator", "epoch")}
        if state.get("epoch") is not None:
            self._stream.set_epoch(state["epoch"])
        # A finished iterator would at once be followed by a second one.
        self.data.load_state_dict(own | {"_iterator_finished": False})
        self._iterator, self._is_loaded = self._open(), True
        if not self.index:  # That iterator has taken the state, and the next begins a new pass.
            self.close()
        if state.get("generator") is not None:
            self.data.generator.set_state(state["generator"])
