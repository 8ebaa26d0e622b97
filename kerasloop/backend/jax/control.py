"""Branches and loops around code that assigns to variables."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.extend.core import jaxpr_as_fun

from kerasloop.backend.jax.analysis import suits_loop
from kerasloop.backend.jax.ops import is_tracing
from kerasloop.backend.jax.state import JaxScope, assign
from kerasloop.backend.protocol import Scalars
from kerasloop.backend.shared import defaults


def when(condition: Any, action: Callable[[], Scalars], otherwise: Scalars) -> Scalars:
    if not isinstance(condition, jax.core.Tracer):
        return defaults.when(condition, action, otherwise)
    traced, variables = _trace(action, otherwise)
    before = [*(variable.value for variable in variables), *otherwise.values()]
    if suits_loop(traced):
        after = jax.lax.cond(condition, jaxpr_as_fun(traced), lambda: before)
    else:  # To compute at every step costs less than a branch would.
        pairs = zip(jaxpr_as_fun(traced)(), before, strict=True)
        after = [jnp.where(condition, new, old) for new, old in pairs]
    assign(variables, after[: len(variables)])
    return dict(zip(otherwise, after[len(variables) :], strict=True))


def repeat(times: int, action: Callable[[], Scalars], zeros: Scalars) -> Scalars:
    traced, variables = _trace(action, zeros) if is_tracing() else (None, [])
    if traced is None or not suits_loop(traced):
        return defaults.repeat(times, action, zeros)

    def body(_: Any, carry: tuple[list[Any], Scalars]) -> tuple[list[Any], Scalars]:
        with JaxScope(zip(variables, carry[0], strict=True)):
            found = action()
            means = {key: mean + found[key] / times for key, mean in carry[1].items()}
            return [variable.value for variable in variables], means

    before = [variable.value for variable in variables]
    after, means = jax.lax.fori_loop(0, times, body, (before, zeros))
    assign(variables, after)
    return means


def _trace(action: Callable[[], Scalars], keys: Iterable[str]) -> tuple[Any, list[keras.Variable]]:
    """Returns a jaxpr of the new values and then the results, and the variables of the values."""
    scope = JaxScope()

    def new_values() -> list[Any]:
        with scope:
            found = action()
        return [*scope.assigned_values(), *(found[key] for key in keys)]

    return jax.make_jaxpr(new_values)(), list(scope.assigned.values())
