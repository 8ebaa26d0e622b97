"""A step that is traced once for a shape of batch, and compiled into a loop over a block."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend.core import jaxpr_as_fun

from kerasloop.backend.jax.analysis import suits_loop
from kerasloop.backend.jax.placement import Placement
from kerasloop.backend.jax.state import (
    Watch,
    assign,
    copied,
    flat,
    refuse_outsiders,
    state_variables,
)
from kerasloop.backend.jax.tensors import traced_batch
from kerasloop.backend.protocol import NO_READINGS, flat_logs
from kerasloop.data.block import BatchSpec
from kerasloop.updates.plain_numbers import Numbers
from kerasloop.updates.probe import Probe, no_probe
from kerasloop.utils.checks import listed
from kerasloop.utils.interrupts import uninterruptible

_MOST_LOGGED_NUMBERS = 4096  # A block keeps the logs of every step.


class Step:
    """The model's step as a pure function of the values of its state, and of what else it reads."""

    def __init__(
        self, model: keras.Model, method: str, probe: Probe | None, read: list[keras.Variable]
    ) -> None:
        self._model = model
        self._probe = probe or no_probe
        self.readings = NO_READINGS  # Those of the last call, without their values.
        self._method = method
        self._groups = self._present_groups()
        self.variables = flat(self._groups)
        self.read = read  # Variables outside the state, whose values are arguments.
        self.unmapped: list[keras.Variable] = []  # Those that the last call read beside them.

    def is_current(self) -> bool:
        """Tells whether the model's state still has the same variables in the same places."""
        now, before = self._present_groups(), self._groups
        return [list(map(id, group)) for group in now] == [list(map(id, group)) for group in before]

    def values(self) -> tuple[list[Any], list[Any]]:
        return [v.value for v in self.variables], [v.value for v in self.read]

    def __call__(self, values: Any, read: Any, batch: Any) -> Any:
        """Returns the logs with the readings' values, and the state, with any new variables."""
        model, each = self._model, iter(values)
        state = tuple([next(each) for _ in group] for group in self._groups)
        watch = Watch(zip(self.variables + self.read, [*values, *read], strict=True))

        def step() -> dict[str, Any]:
            nonlocal values
            logs, values = self._checked(getattr(model, self._method)(state, batch))
            return jax.tree.map(lambda log: getattr(log, "value", log), flat_logs(logs))

        with watch.over(model):
            logs, readings = self._probe(step)
        self.readings = readings._replace(values=None)
        variables = flat(self._present_groups())
        refuse_outsiders(
            model, [*watch.assigned.values(), *watch.assigned_inside.values()], variables
        )
        if watch.assigned:
            raise ValueError(
                f"`{self._method}` assigns to {listed(v.path for v in watch.assigned.values())}, "
                "which has no effect on JAX. Return the new values in its state."
            )
        known = set(map(id, variables))
        self.unmapped = [v for key, v in watch.unmapped.items() if key not in known]
        pairs = zip(variables, values, strict=False)
        values = [jnp.asarray(keras.ops.convert_to_tensor(x), v.dtype) for v, x in pairs]
        return (logs, jnp.stack(readings.values) if readings.values else None), values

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

    def __init__(
        self, step: Step, spec: BatchSpec, leaves: list[Any], placement: Placement
    ) -> None:
        self.step = step
        self.numbers: Numbers = {}  # The model's plain ones, as the trace holds them.
        self._placement = placement
        self._capacity = spec.capacity
        self._jaxpr, self._outputs = jax.make_jaxpr(
            lambda values, read, leaves: step(values, read, traced_batch(spec.structure, leaves)),
            return_shape=True,
        )(*step.values(), leaves)
        self._row = logs, _ = self._outputs[0]
        self.log_names = list(logs)
        self.has_brief_logs = sum(log.size for log in jax.tree.leaves(logs)) <= _MOST_LOGGED_NUMBERS
        self.loops = spec.capacity > 1 and self.has_brief_logs and suits_loop(self._jaxpr)
        self._compiled: Any = None
        self._shardings: tuple[Any, ...] = ()  # Of the step's `values`, on a mesh.

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def prepare(self, inputs: list[Any], start: int, stop: int, halts: bool) -> Callable[[], Any]:
        """Returns a call that queues the steps, and returns where they end and a table of logs.

        `inputs` are a block's columns if the step `loops`, and otherwise one batch.
        """
        control = np.array([start, stop, halts], np.int32)
        if not self.is_compiled:
            self._compile(inputs, control)

        return lambda: self._launch(inputs, control)

    @uninterruptible  # The old values are deleted before the new ones are assigned.
    def _launch(self, inputs: list[Any], control: np.ndarray) -> Any:
        arguments = self._placed(_donatable(*self.step.values()))
        values, result = self._compiled(*arguments, inputs, control)
        assign(self.step.variables, values)
        return result

    def _compile(self, inputs: list[Any], control: np.ndarray) -> None:
        """The new state gets the layouts of the old, or XLA would choose its own."""
        options = {}
        if self._placement.mesh is not None:
            self._shardings = tuple(map(self._placement.of_values, self.step.values()))
            options["out_shardings"] = self._shardings[0], self._placement.of_batch((), False)
        function = jax.jit(self._loop if self.loops else self._once, donate_argnums=0, **options)
        self._compiled = function.lower(
            *self._placed(self.step.values()), inputs, control
        ).compile()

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
            if isinstance(loss := row[0].get("loss"), jax.Array):
                goes_on &= (halts == 0) | jnp.isfinite(loss).all()
            return goes_on, count + 1, values, table

        def column(log: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.zeros((self._capacity, *log.shape), log.dtype)

        carry = True, jnp.int32(0), values, jax.tree.map(column, self._row)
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
