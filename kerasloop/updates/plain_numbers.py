"""The Python numbers on a model and its layers, which a trace holds as constants."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasloop import _keras
from kerasloop.utils import attributes

Numbers = dict[keras.Layer, attributes.Values]


def has_own_code(model: keras.Model) -> bool:
    """Tells whether an update has a loss or an `after`. Any other step keeps the rules of `fit`."""
    updates = getattr(model.optimizer, "updates", {}).values()
    return any(update.loss or update.after for update in updates)


def numbers_of(model: keras.Model) -> Numbers:
    """Leaves out the layers that are not built, since building sets numbers."""
    layers = [model, *(layer for layer in _keras.sublayers(model) if layer.built)]
    return {layer: attributes.plain_numbers(layer) for layer in layers}


def changed_since(before: Numbers) -> list[tuple[keras.Layer, str]]:
    """Returns the attributes that have another value now, or that had none."""
    return [
        (layer, place[0])
        for layer, old in before.items()
        for new in [attributes.plain_numbers(layer)]
        for place in old | new
        if not _is_same(old.get(place), new.get(place))
    ]


def snapshot(model: keras.Model) -> Callable[[], None]:
    """Returns a call that puts the numbers back. A flag that may mark new weights stays set."""
    before, count = numbers_of(model), len(model.weights)

    def restore() -> None:
        for layer, name in changed_since(before):
            old = _earlier(before, layer, name)
            may_mark = isinstance(old, bool) and len(model.weights) > count
            if isinstance(old, numbers.Number) and not may_mark:
                attributes.assign(layer, {(name,): old})

    return restore


@contextlib.contextmanager
def keeping_numbers(model: keras.Model) -> Iterator[None]:
    """Surrounds calls that are no part of a run."""
    restore = snapshot(model)
    try:
        yield
    finally:
        restore()


@contextlib.contextmanager
def refusing_changes(model: keras.Model) -> Iterator[None]:
    """Surrounds a trace, in which a change is made once and not at each step."""
    before = numbers_of(model)
    yield
    for layer, name in changed_since(before):
        old = _earlier(before, layer, name)
        is_ours = layer is model or not type(layer).__module__.startswith("keras.")
        if is_ours and isinstance(old, numbers.Number) and not isinstance(old, bool):
            raise ValueError(
                f"The step changes the plain number `{name}` of {layer.name!r}. A compiled step "
                "would do that only once, when it is traced. Make it a `keras.Variable`, and "
                "change it with `assign`."
            )


def _earlier(before: Numbers, layer: keras.Layer, name: str) -> Any:
    return before[layer].get((name,), getattr(type(layer), name, None))


def _is_same(first: Any, second: Any) -> bool:
    return first is second or first == second  # NaN is only itself.
