"""Ways to stand in front of another library's object, without patching its class."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class patched:
    """A context that sets attributes on one instance, unseen by Keras's tracking.

    It is no generator, since `torch.compile` fails on one around a break in its graph.
    """

    def __init__(self, target: Any, **values: Any) -> None:
        self._attributes = vars(target)
        self._values = values

    def __enter__(self) -> None:
        attributes = self._attributes
        self._previous = {name: attributes[name] for name in self._values if name in attributes}
        attributes.update(self._values)

    def __exit__(self, *_: object) -> None:
        self._attributes.update(self._previous)
        for name in self._values:
            if name not in self._previous:
                del self._attributes[name]


@contextlib.contextmanager
def wrapped(targets: Iterable[Any], name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends the calls of one method of each target to `wrapper(method, *args, **kwargs)`."""
    with contextlib.ExitStack() as stack:
        for target in targets:
            method = functools.partial(wrapper, getattr(target, name))
            stack.enter_context(patched(target, **{name: method}))
        yield


class WatchedFile:
    """A file that reports each text just before it is written."""

    def __init__(self, file: Any, report: Callable[[str], None]) -> None:
        self._file = file
        self._report = report

    def write(self, text: str) -> Any:
        self._report(text)
        return self._file.write(text)

    def flush(self) -> None:
        self._file.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
