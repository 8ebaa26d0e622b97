"""The functions of `base.py` on JAX, where stateful code runs in a scope over the step's state.

`gradients`, `when` and `repeat` each open a scope of their own, hand it to JAX as a pure
function, and assign its results back.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax.extend.core
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental.sparse import BCOO
from jax.extend.core import Literal, jaxpr_as_fun

from kerasloop import _keras
from kerasloop.backend import base
from kerasloop.backend.base import GradientScope, Objectives, Scalars, Scope
from kerasloop.utils.checks import listed
from kerasloop.utils.introspection import held_by
from kerasloop.utils.nest import Structure, flatten, unflatten
from kerasloop.utils.wrapping import wrapped

Groups = list[list[keras.Variable]]

IS_STATELESS = True

# On a CPU, XLA hands the sum of a whole array to its threads, which costs a small step a sixth of
# its speed. It adds up a part of an array at once.
_PACKED_SIZES = range(2**12, 2**16)
_folded = jax.jit(lambda value: base.folded(value.ravel(), lambda part: part.view(jnp.int32)))


class JaxScope(Scope):
    """A scope that gives real values to the variables made in it, even within a trace."""

    def __exit__(self, *error: Any) -> None:
        with jax.ensure_compile_time_eval():
            super().__exit__(*error)


class _GradientScope(GradientScope, JaxScope):
    """A `GradientScope` in which variables can be made."""


def state_variables(model: keras.Model, is_training: bool) -> Groups:
    """Returns the variables of a step's `state`: four lists for training, and three otherwise."""
    optimizer = [model.optimizer.variables if model.optimizer else []] if is_training else []
    weights = [model.trainable_variables, model.non_trainable_variables]
    return [*weights, *optimizer, model.metrics_variables]


def flat(groups: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for group in groups for item in group]


def assign(variables: Iterable[keras.Variable], values: Iterable[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def copied(arrays: Any) -> Any:
    shardings = jax.tree.map(lambda x: None if x.is_fully_addressable else x.sharding, arrays)
    return jax.device_put(arrays, shardings, may_alias=False)


def snapshot(variables: Iterable[Any]) -> Callable[[], None]:
    """Copies both ways, since a step deletes the arrays that are donated to it."""
    variables = list(variables)
    values = copied([variable.value for variable in variables])
    return lambda: assign(variables, copied(values))


def wait_for(variables: Iterable[Any]) -> None:
    jax.block_until_ready([variable.value for variable in variables])


def is_spread(variable: keras.Variable) -> bool:
    return not (variable.value.is_fully_addressable or variable.value.is_fully_replicated)


def assigning_in_parts(variables: Iterable[Any]) -> contextlib.ExitStack:
    """Keras would put the whole on one device, and then compare it with every other worker's."""

    def assign_parts(variable: Any, usual: Callable[[Any], Any], value: Any) -> Any:
        array = np.asarray(value, variable.dtype)
        return usual(
            jax.make_array_from_callback(array.shape, variable.value.sharding, array.__getitem__)
        )

    stack = contextlib.ExitStack()
    held = (one for one in variables if isinstance(one, keras.Variable))  # Not a stand-in.
    for variable in (one for one in held if not one.value.is_fully_addressable):
        stack.enter_context(
            wrapped([variable], "assign", functools.partial(assign_parts, variable))
        )
    return stack


def host_view(variable: keras.Variable) -> np.ndarray:
    value = variable.value  # It would keep any copy that NumPy asks for, so an alias is read.
    if isinstance(value, np.ndarray):  # It was gathered from the workers.
        return value
    shards = [shard.data for shard in value.addressable_shards]
    return np.asarray(jax.make_array_from_single_device_arrays(value.shape, value.sharding, shards))


def checksum(variable: keras.Variable) -> int:
    # NumPy is quicker on a CPU. And the chief may be asked alone.
    is_local = getattr(value := variable.value, "is_fully_addressable", False)
    if not is_local or all(device.platform == "cpu" for device in value.devices()):
        return base.array_checksum(host_view(variable))
    return device_checksum(value)


def device_checksum(value: jax.Array) -> int:
    return base.crc_of(_folded(value))


def call_step(model: keras.Model, step: Callable, state: Any, data: Any) -> Any:
    """A step that makes variables returns longer lists than it took."""
    is_training = len(state) == 4
    mapping = zip(flat(state_variables(model, is_training)), flat(state), strict=True)
    with JaxScope(mapping) as scope:
        logs = step(data)
        logs = jax.tree.map(lambda log: getattr(log, "value", log), logs)
        groups = state_variables(model, is_training)
        state = tuple([variable.value for variable in group] for group in groups)
    refuse_outsiders(model, scope.assigned.values(), flat(groups))
    return logs, state


def refuse_outsiders(model: keras.Model, assigned: Iterable[Any], state: list[Any]) -> None:
    held = set(map(id, state))
    if not (outside := [variable for variable in assigned if id(variable) not in held]):
        return
    # Keras leaves the metrics of an inner model out of the state, and never reads them.
    metrics = held_by(_keras.all_layers(model), keras.Metric)
    held = {id(variable) for metric in metrics for variable in metric.variables}
    if paths := [variable.path for variable in outside if id(variable) not in held]:
        raise ValueError(
            f"The step changes variables that are outside the model's state: {listed(paths, 5)}. "
            "On JAX the change would be lost, and a seed generator would give the same numbers at "
            "every step. Make each of them, or its layer or `SeedGenerator`, an attribute of the "
            "model, and pass optimizers to `compile`."
        )


def gradients(function: Objectives, variables: Mapping[str, Any]) -> tuple[Any, Any]:
    """Takes one forward pass, and one backward pass for each distinct objective."""
    distinct = {id(variable): variable for variable in flat(variables.values())}
    assigned: list[keras.Variable] = []
    sharing: dict[int, list[tuple[str, Any]]] = {}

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
    found: dict[Any, Any] = {}
    for index, names in enumerate(sharing.values()):
        each = dict(zip(distinct, _transposed(linear, index, primals, totals), strict=True))
        found |= {key: [each[id(variable)] for variable in variables[key[0]]] for key in names}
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
    used = _used_inputs(jax.make_jaxpr(one)(primals).jaxpr)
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


def is_eager(model: keras.Model) -> bool:
    return False  # Even without a trace, nothing moves until the whole step has run.


def is_tracing() -> bool:
    return isinstance(jnp.zeros(()), jax.core.Tracer)


def when(condition: Any, action: Callable[[], Scalars], otherwise: Scalars) -> Scalars:
    if not isinstance(condition, jax.core.Tracer):
        return base.when(condition, action, otherwise)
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
        return base.repeat(times, action, zeros)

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


def _used_inputs(jaxpr: Any) -> list[bool]:
    """Tells for each input whether the outputs are computed from it."""
    needed = _variables(jaxpr.outvars)
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            needed |= _variables(equation.invars)
    return [variable in needed for variable in jaxpr.invars]


def _variables(atoms: list[Any]) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}


@contextlib.contextmanager
def outside_step(model: keras.Model) -> Iterator[None]:
    scope = _keras.swap_scope(None)
    try:
        with jax.ensure_compile_time_eval():
            yield
    finally:
        _keras.swap_scope(scope)


def build_by_calling(model: keras.Model, function: Callable, batch: Any) -> None:
    structure, leaves = flatten(batch)

    def call(batch: Any) -> None:
        with JaxScope():
            function(batch)

    try:
        jax.eval_shape(lambda leaves: call(traced_batch(structure, leaves)), leaves)
    except Exception:  # No trace can follow Python's `if` on a tensor. Other errors come again.
        call(batch)


def traced_batch(structure: Structure, leaves: list[Any]) -> Any:
    """Returns the batch as a compiled `fit` or `predict` sees it: JAX sorts each dict's keys."""
    return jax.tree.map(lambda leaf: leaf, unflatten(structure, iter(leaves)))


def composite_dtype(value: Any) -> Any:
    if isinstance(value, BCOO):
        return "sparse", value.dtype
    return ("key", value.dtype) if _is_key(value) else None


def is_on_device(value: Any) -> bool:
    """Workers agree on their batches through NumPy."""
    is_dense = isinstance(value, jax.Array) and not _is_key(value) and jax.process_count() == 1
    return is_dense and all(device.platform != "cpu" for device in value.devices())


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def sparse_tensor(indices: np.ndarray, values: np.ndarray, shape: Any) -> BCOO:
    """Pads the entries to a power of two, since each number of them is compiled anew."""
    missing = (1 << len(values).bit_length()) - len(values)
    indices = np.concatenate([indices, np.tile([*shape], (missing, 1))])  # JAX skips these.
    return BCOO((jnp.asarray(np.pad(values, (0, missing))), jnp.asarray(indices)), shape=[*shape])


def to_components(value: Any) -> list[Any]:
    if isinstance(value, BCOO):
        return [value.indices, value.data]
    return [jax.random.key_data(value) if _is_key(value) else value]
