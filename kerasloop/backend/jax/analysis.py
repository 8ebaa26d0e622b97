"""What can be read from a jaxpr."""

from typing import Any

import jax
from jax.extend.core import Literal


def suits_loop(jaxpr: Any) -> bool:
    """On a CPU, XLA has its fast convolutions only outside any loop or branch."""
    return jax.default_backend() != "cpu" or not _has_convolution(jaxpr)


def _has_convolution(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        parameters = jax.tree.leaves(list(equation.params.values()))
        inner = (parameter for parameter in parameters if hasattr(parameter, "eqns"))
        if equation.primitive.name == "conv_general_dilated" or any(map(_has_convolution, inner)):
            return True
    return False


def used_inputs(jaxpr: Any) -> list[bool]:
    """Tells for each input whether the outputs are computed from it."""
    needed = _variables(jaxpr.outvars)
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            needed |= _variables(equation.invars)
    return [variable in needed for variable in jaxpr.invars]


def _variables(atoms: list[Any]) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}
