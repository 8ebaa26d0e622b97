"""Reaching into other libraries: their private names, and stand-ins for their methods.

No private name is looked up at import, so that saved models load even if one has gone.
"""

import contextlib
import functools
import importlib
import pkgutil
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

TESTED_VERSIONS = (
    "Keras 3.11 to 3.16 and TensorFlow 2.18 to 2.22, JAX 0.7 to 0.10 or PyTorch 2.9 to 2.13"
)
_by_method: dict[tuple[int, str], tuple[contextlib.ExitStack, list[Any]]] = {}
_patching = threading.Lock()


class PrivateNameError(RuntimeError):
    """The error for a private name that the installed libraries lack."""

    def __init__(self, name: str) -> None:
        backend = importlib.import_module(keras.config.backend())
        super().__init__(
            f"kerasloop needs `{name}`, which it cannot find with Keras {keras.__version__} and "
            f"{backend.__name__} {backend.__version__}. It is tested with {TESTED_VERSIONS}. "
            "Install one of those, or a newer kerasloop."
        )


class Private:
    """A private class or function, which is found at its first use."""

    def __init__(self, path: str) -> None:
        self._path = path
        _REQUIRED.append(self)

    @functools.cached_property
    def target(self) -> Any:
        try:
            return pkgutil.resolve_name(self._path)
        except (ImportError, AttributeError):
            raise PrivateNameError(self._path.replace(":", ".")) from None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)


_REQUIRED: list[Private] = []


def check_names() -> None:
    """Raises now, and not in the middle of a run, if a class or a function has gone."""
    for private in _REQUIRED:
        _ = private.target


def attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise PrivateNameError(f"{type(owner).__name__}.{name}") from None


def caller(name: str) -> Callable[..., Any]:
    return lambda owner, *args, **kwargs: attribute(owner, name)(*args, **kwargs)


def getter(name: str) -> Callable[[Any], Any]:
    return functools.partial(attribute, name=name)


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


@contextlib.contextmanager
def wrapped_in_thread(target: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Is `wrapped` for this thread alone. Threads, such as replicas, may leave in any order."""

    def dispatch(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for thread, one in list(wrappers):
            method = functools.partial(one, method) if thread == threading.get_ident() else method
        return method(*args, **kwargs)

    with _patching:
        stack, wrappers = _by_method.setdefault((id(target), name), (contextlib.ExitStack(), []))
        if not wrappers:
            attribute(target, name)
            stack.enter_context(wrapped([target], name, dispatch))
        wrappers.append(own := (threading.get_ident(), wrapper))
    try:
        yield
    finally:
        with _patching:
            wrappers.remove(own)
            if not wrappers:
                _by_method.pop((id(target), name))[0].close()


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
