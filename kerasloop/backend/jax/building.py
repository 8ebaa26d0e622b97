"""Making a model's variables before its first step, or outside the trace that asks for them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

from kerasloop import _keras
from kerasloop.backend.jax.state import JaxScope, state_variables
from kerasloop.backend.jax.tensors import traced_batch
from kerasloop.backend.shared import building
from kerasloop.data.structure import flatten
from kerasloop.mixin_state import MixinState


@contextlib.contextmanager
def outside_step(model: keras.Model) -> Iterator[None]:
    scope = _keras.swap_scope(None)
    try:
        with jax.ensure_compile_time_eval():
            yield
    finally:
        _keras.swap_scope(scope)


def build_by_calling(model: keras.Model, function: Callable, batch: Any) -> None:
    leaves: list[Any] = []
    structure = flatten(batch, leaves)

    def call(batch: Any) -> None:
        with JaxScope():
            function(batch)

    try:
        jax.eval_shape(lambda leaves: call(traced_batch(structure, leaves)), leaves)
    except Exception:  # No trace can follow Python's `if` on a tensor. Other errors come again.
        call(batch)


def build_before_fit(mixin: MixinState, iterator: Any) -> bool:
    """Also makes what the steps would, so that the state which `fit` takes is complete."""
    model, planner = mixin.model, mixin.updates().planner
    if (batch := building.build_from_iterator(mixin, iterator)) is None:
        return True
    for is_training in [not planner.is_testing] if planner.differ else [True, False]:
        step = model.train_step if is_training else model.test_step
        state = [[v.value for v in group] for group in state_variables(model, is_training)]
        # The batch may be meant for the other step. If not, `fit` meets the same error.
        with contextlib.suppress(Exception):
            jax.eval_shape(lambda *arguments, step=step: step(*arguments), tuple(state), batch)
    return True
