"""torchdata's `StatefulDataLoader`."""

from typing import Any

from kerasloop.data.streams import StreamSource


class StatefulLoaderSource(StreamSource):
    """Its state is that of its last iterator, even one that a validation left half-way."""

    def _load_state(self, state: Any) -> None:
        super()._load_state(state)
        if not (self.index or state.get("_iterator_finished", True)):
            iter(self.data)  # Takes the state, so that the next iterator begins a new pass.
