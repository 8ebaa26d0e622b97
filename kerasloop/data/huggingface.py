"""Hugging Face's `IterableDataset`."""

import warnings
from typing import Any

from kerasloop import _keras
from kerasloop.data.streams import StreamSource


class HuggingFaceSource(StreamSource):
    """Its state is the place in one pass, and once loaded it would start every pass there."""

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
        if _has_shuffle_buffer(_keras.attribute(self.data, "_ex_iterable")):
            warnings.warn(
                f"This resume may not be exact: the state of {self.name} leaves out its shuffle "
                "buffer, whose rows this pass may then miss. Pass `lambda: dataset` to have it "
                "read again instead.",
                stacklevel=2,
            )


def _has_shuffle_buffer(stage: Any) -> bool:
    inputs = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", [])]
    is_buffer = type(stage).__name__.startswith("BufferShuffled")
    return is_buffer or any(_has_shuffle_buffer(one) for one in inputs if one is not None)
