"""Notes that one call leaves for the next, on objects that are the user's."""

import sys
import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Notes(Generic[T]):
    """A note for each of some objects, found by identity, and dropped with its object."""

    def __init__(self) -> None:
        self._notes: dict[int, T] = {}
        self._held: dict[int, Any] = {}  # Those that allow no weak reference, such as a `map`.

    def get(self, subject: Any) -> T | None:
        return self._notes.get(id(subject))

    def pop(self, subject: Any) -> T | None:
        self._held.pop(id(subject), None)
        return self._notes.pop(id(subject), None)

    def put(self, subject: Any, note: T) -> None:
        """The note must not refer to its subject."""
        for key in list(self._held):
            if sys.getrefcount(self._held[key]) == 2:  # The dict's reference, and the argument.
                self.pop(self._held[key])
        if id(subject) not in self._notes:
            try:
                weakref.finalize(subject, self._notes.pop, id(subject), None)
            except TypeError:
                self._held[id(subject)] = subject
        self._notes[id(subject)] = note
