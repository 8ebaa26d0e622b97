"""Branches and loops around code that assigns to variables."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.extend.core import jaxpr_as_fun

from kerasloop.backend.jax.analysis import suits_loop
from kerasloop.backend.jax.state import JaxScope, assign


def when(condition: Any, action: Callable[[], Any]) -> None:
    if not isinstance(condition, jax.core.Tracer):
        if condition:
            action()
        return
    traced, variables = _trace(action)
    before = [variable.value for variable in variables]
    if suits_loop(traced):
        assign(variables, jax.lax.cond(condition, jaxpr_as_fun(traced), lambda: before))
    else:  # To compute at every step costs less than a branch would.
        pairs = zip(jaxpr_as_fun(traced)(), before, strict=True)
        assign(variables, [jnp.where(condition, new, old) for new, old in pairs])


def repeat(times: int, action: Callable[[], Any]) -> None:
    is_traced = isinstance(jnp.zeros(()), jax.core.Tracer)
    traced, variables = _trace(action) if is_traced else (None, [])
    if traced is None or not suits_loop(traced):
        for _ in range(times):
            action()
        return

    def body(_: Any, values: list[Any]) -> list[Any]:
        with JaxScope(zip(variables, values, strict=True)):
            action()
            return [variable.value for variable in variables]

    before = [variable.value for variable in variables]
    assign(variables, jax.lax.fori_loop(0, times, body, before))


def _trace(action: Callable[[], Any]) -> tuple[Any, list[keras.Variable]]:
    """Returns a jaxpr of the new values, and the variables to which the action assigns them."""
    scope = JaxScope()

    def new_values() -> list[Any]:
        with scope:
            action()
        return scope.assigned_values()

    return jax.make_jaxpr(new_values)(), list(scope.assigned.values())
