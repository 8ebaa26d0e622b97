"""A step on JAX as a pure function, traced once for a shape and compiled into a loop."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kerasloop import _keras
from kerasloop.backend.jax import (
    JaxScope,
    copied,
    flat,
    refuse_outsiders,
    state_variables,
    suits_loop,
    traced_batch,
)
from kerasloop.data.batch import BatchSpec
from kerasloop.updates.variables import all_optimizers, has_call
from kerasloop.utils.checks import listed
from kerasloop.utils.introspection import uninterruptible
from kerasloop.utils.wrapping import wrapped

_MOST_LOGGED_NUMBERS = 4096  # A block keeps the logs of every step.
# A launch may be on another thread, and Keras's `value` and `assign` take longer than a small step.
_stored = operator.attrgetter(_keras.STORAGE)


@dataclasses.dataclass(frozen=True)
class Placement:
    """The shardings of a step's arguments. Without a mesh there are none, and JAX decides.

    The step is still written for one device and one whole batch. XLA splits it.
    """

    mesh: Mesh | None = None
    distribution: Any = None  # It says how a batch is split.

    @classmethod
    def of(cls, model: keras.Model) -> "Placement":
        """Outside the scope of its distribution, a model stays where its weights are."""
        if (distribution := keras.distribution.distribution()) is not None:
            return cls(distribution.get_data_layout((1,)).backend_layout.mesh, distribution)
        meshes = (getattr(weight.value.sharding, "mesh", None) for weight in model.weights)
        return cls(next((mesh for mesh in meshes if mesh is not None and mesh.size > 1), None))

    @property
    def devices(self) -> set[Any]:
        return set() if self.mesh is None else set(self.mesh.devices.flat)

    @property
    def spans_workers(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    @property
    def replicas(self) -> int:
        """Among how many groups of devices the rows of a batch are split."""
        if self.mesh is None or self.distribution is None:
            return 1
        return self.mesh.shape.get(self.distribution.batch_dim_name, 1)

    def of_batch(self, shape: Sequence[int], is_stacked: bool) -> NamedSharding | None:
        """An array whose rows do not divide goes whole to every device, which changes no number."""
        if self.mesh is None:
            return None
        axes: Sequence[Any] = ()
        if self.distribution and shape:
            axes = self.distribution.get_data_layout(shape).axes
            sizes = (self.mesh.shape.get(axis, 1) for axis in axes)
            axes = [None if n % size else a for a, n, size in zip(axes, shape, sizes, strict=False)]
        return NamedSharding(self.mesh, PartitionSpec(*[None] * is_stacked, *axes))

    def of_values(self, values: list[Any]) -> list[NamedSharding] | None:
        """Each keeps its layout. One that was made outside the distribution is replicated."""
        if self.mesh is None:
            return None
        devices, whole = self.devices, NamedSharding(self.mesh, PartitionSpec())
        return [v.sharding if v.sharding.device_set == devices else whole for v in values]


class Watch(JaxScope):
    """The scope around a whole step, which learns what the scopes inside it read and assign.

    Keras's `stateless_call` and its like open scopes that inherit nothing. In those, a variable
    that is not mapped would be a constant of the trace, and a change to it would be dropped.
    """

    def __init__(self, mapping: Iterable[tuple[keras.Variable, Any]]) -> None:
        super().__init__(mapping)
        self.unmapped: dict[int, keras.Variable] = {}  # That were read, in order.
        self.assigned_inside: dict[int, keras.Variable] = {}

    def inherited_value(self, variable: keras.Variable) -> Any:
        self.unmapped[id(variable)] = variable
        return super().inherited_value(variable)

    @contextlib.contextmanager
    def over(self, model: keras.Model) -> Iterator[None]:
        """Enters the scope, and meets the inner ones wherever they call into the model."""
        layers = [layer for layer in _keras.sublayers(model) if layer.built]
        with (
            self,
            wrapped(layers + [model] * has_call(model), "call", self._call),
            wrapped([model], "_compute_loss", self._call),
            wrapped([model], "compute_metrics", self._call),
            wrapped(all_optimizers(model), "apply", self._call),
        ):
            yield

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scope = _keras.current_scope()
        if type(scope) is keras.StatelessScope and "add_update" not in vars(scope):
            self._adopt(scope)
        return method(*args, **kwargs)

    def _adopt(self, scope: keras.StatelessScope) -> None:
        read, write = scope.get_current_value, scope.add_update

        def get_current_value(variable: keras.Variable) -> Any:
            value = read(variable)
            return self.get_current_value(variable) if value is None else value

        def add_update(update: tuple[keras.Variable, Any]) -> None:
            self.assigned_inside[id(update[0])] = update[0]
            write(update)

        vars(scope).update(get_current_value=get_current_value, add_update=add_update)


class Step:
    """The model's step as a pure function of the values of its state, and of what else it reads."""

    def __init__(self, model: keras.Model, method: str, around: Callable, read: list[Any]) -> None:
        self._model = model
        self._around = around  # Calls the step, and returns its logs.
        self._method = method
        self._groups = self._present_groups()
        self.variables = flat(self._groups)
        self.log_names: list[str] = []  # Of the last call, in their order.
        self.read = read  # Variables outside the state, whose values are arguments.
        self.unmapped: list[keras.Variable] = []  # Those that the last call read beside them.

    def is_current(self) -> bool:
        """Tells whether the model's state still has the same variables in the same places."""
        now, before = self._present_groups(), self._groups
        return [list(map(id, group)) for group in now] == [list(map(id, group)) for group in before]

    def values(self) -> tuple[list[Any], list[Any]]:
        return list(map(_stored, self.variables)), list(map(_stored, self.read))

    def __call__(self, values: Any, read: Any, batch: Any) -> Any:
        """Returns the logs and the state, with any new variables."""
        model, each = self._model, iter(values)
        state = tuple([next(each) for _ in group] for group in self._groups)
        watch = Watch(zip(self.variables + self.read, [*values, *read], strict=True))

        def step() -> Any:
            nonlocal values
            logs, values = self._checked(getattr(model, self._method)(state, batch))
            return logs

        with watch.over(model):
            logs = self._around(step)
            logs = {k: jax.tree.map(lambda x: getattr(x, "value", x), v) for k, v in logs.items()}
        self.log_names = list(logs)
        variables = flat(self._present_groups())
        refuse_outsiders(model, (watch.assigned | watch.assigned_inside).values(), variables)
        if watch.assigned:
            raise ValueError(
                f"`{self._method}` assigns to {listed(v.path for v in watch.assigned.values())}, "
                "which has no effect on JAX. Return the new values in its state."
            )
        known = set(map(id, variables))
        self.unmapped = [v for key, v in watch.unmapped.items() if key not in known]
        pairs = zip(variables, values, strict=False)
        values = [jnp.asarray(keras.ops.convert_to_tensor(x), v.dtype) for v, x in pairs]
        return logs, values

    def _present_groups(self) -> list[list[keras.Variable]]:
        return state_variables(self._model, self._method == "train_step")

    def _checked(self, result: Any) -> tuple[Any, list[Any]]:
        """A step that has made variables may not return them. It is run again."""
        lengths = [[len(g) for g in groups] for groups in (self._groups, self._present_groups())]
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        state = result[1] if is_pair and isinstance(result[1], tuple | list) else ()
        if [len(group) if hasattr(group, "__len__") else None for group in state] not in lengths:
            raise TypeError(
                f"On JAX, `{self._method}` must return `(logs, state)`, and `state` must hold as "
                f"many values as it came with: lists of {lengths[0]}."
            )
        return result[0], flat(state)


class TracedStep:
    """One trace of a step, and the compiled call that runs it on the batches of a block."""

    def __init__(self, step: Step, spec: BatchSpec, leaves: Any, placement: Placement) -> None:
        self.step = step
        self._placement = placement
        self._capacity = spec.capacity
        self._jaxpr, self._outputs = jax.make_jaxpr(
            lambda values, read, leaves: step(values, read, traced_batch(spec.structure, leaves)),
            return_shape=True,
        )(*step.values(), leaves)
        logs = self._outputs[0]
        self.has_brief_logs = sum(log.size for log in jax.tree.leaves(logs)) <= _MOST_LOGGED_NUMBERS
        self.loops = spec.capacity > 1 and self.has_brief_logs and suits_loop(self._jaxpr)
        self._compiled: Any = None
        self._shardings: tuple[Any, ...] = ()  # Of the step's `values`, on a mesh.

    def compile_once(self, inputs: list[Any], control: np.ndarray) -> bool:
        """Returns whether it did. The new state gets the layouts of the old, not XLA's choice."""
        if self._compiled is not None:
            return False
        options = {}
        if self._placement.mesh is not None:
            self._shardings = tuple(map(self._placement.of_values, self.step.values()))
            options["out_shardings"] = self._shardings[0], self._placement.of_batch((), False)
        function = jax.jit(self._loop if self.loops else self._once, donate_argnums=0, **options)
        arguments = self._placed(self.step.values())
        self._compiled = function.lower(*arguments, inputs, control).compile()
        return True

    @uninterruptible  # The old values are deleted before the new ones are assigned.
    def launch(self, inputs: list[Any], control: np.ndarray) -> Any:
        """Queues the steps, and returns their count and a table of logs.

        `inputs` are a block's columns if the step `loops`, and otherwise one batch. `control` has
        the start and the stop, and whether to halt at a loss that is not finite.
        """
        arguments = self._placed(_donatable(*self.step.values()))
        values, result = self._compiled(*arguments, inputs, control)
        for variable, value in zip(self.step.variables, values, strict=True):
            setattr(variable, _keras.STORAGE, value)
        return result

    def _placed(self, values: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        return jax.device_put(values, self._shardings) if self._shardings else values

    def _call(self, *arguments: Any) -> Any:
        outputs = jaxpr_as_fun(self._jaxpr)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self._outputs), outputs)

    def _once(self, values: Any, read: Any, leaves: Any, control: Any) -> Any:
        row, values = self._call(values, read, leaves)
        return values, (1, jax.tree.map(lambda log: jnp.asarray(log)[None], row))

    def _loop(self, values: Any, read: Any, columns: Any, control: Any) -> Any:
        # The bounds are values: `lax.scan` would compile again for each length.
        start, stop, halts = control

        def body(carry: Any) -> Any:
            _, count, values, table = carry
            row, values = self._call(values, read, [column[start + count] for column in columns])
            table = jax.tree.map(lambda column, log: column.at[count].set(log), table, row)
            goes_on = start + count + 1 < stop
            if isinstance(loss := row.get("loss"), jax.Array):
                goes_on &= (halts == 0) | jnp.isfinite(loss).all()
            return goes_on, count + 1, values, table

        def column(log: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.zeros((self._capacity, *log.shape), log.dtype)

        carry = True, jnp.int32(0), values, jax.tree.map(column, self._outputs[0])
        _, count, values, table = jax.lax.while_loop(lambda carry: carry[0], body, carry)
        return values, (count, table)


def _donatable(values: list[Any], read: list[Any]) -> tuple[list[Any], list[Any]]:
    """After `a.assign(b)`, two variables hold one array, which can be donated only once."""
    seen = set(map(id, read))
    for index, value in enumerate(values):
        if id(value) in seen:
            values[index] = copied(value)
        seen.add(id(value))
    return values, read
