"""The functions of `protocol.Backend`, for a backend that has nothing particular to do in them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasloop.backend.protocol import Scalars


def call_step(model: keras.Model, step: Callable, *args: Any, **kwargs: Any) -> Any:
    return step(*args, **kwargs)


def when(condition: Any, action: Callable[[], Scalars], otherwise: Scalars) -> Scalars:
    return action() if condition else otherwise


def repeat(times: int, action: Callable[[], Scalars], zeros: Scalars) -> Scalars:
    results = [action() for _ in range(times)]
    return {key: sum(found[key] / times for found in results) for key in zeros}


def probing() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def current_trace() -> None:
    return None


def is_tracing() -> bool:
    return False


def row_count(leaf: Any) -> int:
    return leaf.shape[0]


def replica_count() -> int:
    return 1


def _no_context(*_: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


losses_of = outside_step = lifting_variables = training_mode = _no_context


def edit_error(error: BaseException, edit: Callable[[str], str]) -> None:
    """No message lists frames."""


def copies(variable: Any) -> Sequence[Any]:
    return [variable]


def generator_variables(model: keras.Model) -> list[Any]:
    return []


def extra_variables(model: keras.Model) -> dict[str, Any]:
    return {}


def extra_state(model: keras.Model) -> dict[str, Any]:
    return {}


def restore_extra_state(model: keras.Model, state: dict[str, Any]) -> None:
    """There is none."""


def random_state() -> None:
    return None


def extension_spec(value: Any) -> None:
    return None


def from_components(spec: Any, components: Sequence[Any]) -> Any:
    raise TypeError("No value has an `extension_spec` on this backend.")
