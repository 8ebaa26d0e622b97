"""Access to the private names of other libraries, with a clear error when one has gone.

No name is looked up at import, so that saved models load all the same.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import keras

TESTED_VERSIONS = (
    "Keras 3.11 to 3.16 and TensorFlow 2.18 to 2.22, JAX 0.7 to 0.10 or PyTorch 2.9 to 2.13"
)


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
