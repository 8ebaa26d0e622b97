"""Gradients and their application, inside the scope of a step."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import keras

from kerasloop import _keras
from kerasloop.backend.jax.analysis import used_inputs
from kerasloop.backend.jax.state import JaxScope, assign, flat
from kerasloop.backend.protocol import Objectives
from kerasloop.utils.scopes import GradientScope

# On a CPU, XLA hands the sum of a whole array to its threads, which costs a small step a sixth of
# its speed. It adds up a part of an array at once.
_PACKED_SIZES = range(2**12, 2**16)


class _GradientScope(GradientScope, JaxScope):
    """A `GradientScope` in which variables can be made."""


def gradients(function: Objectives, variables: Mapping[str, Any]) -> tuple[Any, Any]:
    """Takes one forward pass, and one backward pass for each distinct objective."""
    distinct = {id(variable): variable for variable in flat(variables.values())}
    assigned: list[keras.Variable] = []
    sharing: dict[int, list[str]] = {}

    def forward(values: list[Any]) -> tuple[list[Any], Any]:
        with _GradientScope(zip(distinct.values(), values, strict=True)) as scope:
            objectives, rest = function()
        assigned.extend(scope.assigned.values())
        for name, objective in objectives.items():
            sharing.setdefault(id(objective), []).append(name)
        masks = list(map(_keras.mask_of, jax.tree.leaves(rest)))
        totals = [jnp.sum(objectives[names[0]]) for names in sharing.values()]
        return totals, (rest, masks, scope.assigned_values())

    primals = [variable.value for variable in distinct.values()]
    totals, linear, (rest, masks, changes) = jax.linearize(forward, primals, has_aux=True)
    found: dict[str, Any] = {}
    for index, names in enumerate(sharing.values()):
        each = dict(zip(distinct, _transposed(linear, index, primals, totals), strict=True))
        found |= {name: [each[id(variable)] for variable in variables[name]] for name in names}
    assign(assigned, changes)
    for tensor, mask in zip(jax.tree.leaves(rest), masks, strict=True):
        if mask is not None:
            _keras.set_mask(tensor, mask)
    return found, rest


def _transposed(linear: Any, index: int, primals: list[Any], totals: list[Any]) -> list[Any]:
    """Returns one objective's gradients. As on other backends, an unused variable gets None.

    `jax.vjp` would send zeros back from the other objectives, which costs as much, and which an
    infinity there turns into NaN.
    """

    def one(tangents: list[Any]) -> Any:
        return linear(tangents)[index]

    (found,) = jax.linear_transpose(one, primals)(jnp.ones_like(totals[index]))
    used = used_inputs(jax.make_jaxpr(one)(primals).jaxpr)
    return [gradient if is_used else None for gradient, is_used in zip(found, used, strict=True)]


def input_gradients(function: Callable[[list[Any]], Any], inputs: list[Any]) -> list[Any]:
    scope = _GradientScope()

    def forward(values: list[Any]) -> tuple[Any, list[Any]]:
        nonlocal scope
        pairs = list(zip(inputs, values, strict=True))
        with _GradientScope(p for p in pairs if isinstance(p[0], keras.Variable)) as scope:
            total = function([x if isinstance(x, keras.Variable) else v for x, v in pairs])
            return total, scope.assigned_values()

    values = [x.value if isinstance(x, keras.Variable) else x for x in inputs]
    found, changes = jax.grad(forward, has_aux=True)(values)
    if scope.losses:  # A layer knows its `add_loss` terms by identity, so only a call renews them.
        function(inputs)
    else:
        assign(scope.assigned.values(), changes)
    return found


def apply(optimizer: keras.Optimizer, gradients: Any, variables: Any) -> None:
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer.apply(gradients, variables)
        return
    # Its `apply` assigns inside a branch, from which no value can leave.
    weights, state = _keras.trained_variables(optimizer), optimizer.variables
    gradient_of = dict(zip(map(id, variables), gradients, strict=True))
    aligned = [gradient_of.pop(id(weight), None) for weight in weights]
    if gradient_of:
        raise ValueError(f"The optimizer {optimizer.name!r} was built for other variables.")
    values = [variable.value for variable in state], aligned, [weight.value for weight in weights]
    assign(weights + state, flat(optimizer.stateless_apply(*values)))


def squared_norms(tensors: list[Any]) -> list[Any]:
    flat = [tensor.astype(jnp.float32).ravel() for tensor in tensors]
    ends = list(itertools.accumulate(vector.size for vector in flat))
    if ends and ends[-1] in _PACKED_SIZES:
        flat = jnp.split(jax.lax.optimization_barrier(jnp.concatenate(flat)), ends[:-1])
    return [jnp.vdot(vector, vector) for vector in flat]


def current_trace() -> Any:
    name = "get_opaque_trace_state"  # JAX has moved it.
    return getattr(jax.extend.core if hasattr(jax.extend.core, name) else jax.core, name)()


def is_tracing() -> bool:
    return isinstance(jnp.zeros(()), jax.core.Tracer)


def is_eager(model: keras.Model) -> bool:
    return False  # Even without a trace, nothing moves until the whole step has run.
