"""Applying an update's gradients, also where batches weigh by counts or leave variables idle."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras import ops

from kerasloop import _keras, backend
from kerasloop.updates.losses import MAIN, Gradients, Logs, Member, summed
from kerasloop.updates.replicas import Replicas
from kerasloop.updates.variables import is_overwritten, members
from kerasloop.utils.wrapping import wrapped

Key = tuple[str, str, int]  # An optimizer, a term, and a variable's index, or -1 for the count.


class Accumulation:
    """What Keras's gradient accumulation lacks in order to weigh each batch by its counts.

    An optimizer's accumulator holds the mean gradient so far, times the batches that wait. It is
    handed whatever keeps that true of the weighted mean. These variables hold each term's count,
    and the mean gradient of each term but the main one, which is the remainder.
    """

    def __init__(self, model: keras.Model) -> None:
        self.variables: dict[Key, keras.Variable] = {}
        self._model = model

    def variable(self, key: Key, shape: Any = (), dtype: str = "float32") -> keras.Variable:
        if key not in self.variables:
            # -1 is unknown: a loaded file or Keras's own step may have left batches waiting.
            start = keras.initializers.Constant(-1 if key[1:] == (MAIN, -1) else 0)
            with backend.outside_step(self._model):
                made = keras.Variable(start, shape, dtype, trainable=False, autocast=False)
            self.variables[key] = made
        return self.variables[key]

    def has_counted(self, names: list[str]) -> bool:
        return any(owner.partition("/")[0] in names for owner, _, _ in self.variables)

    def apply(
        self, member: Member, by_term: dict[str, Gradients], counts: Logs, replicas: Replicas
    ) -> None:
        """Hands the gradients to the update's optimizer. Without `counts`, all batches weigh 1."""
        gradients, inner = dict(enumerate(summed(member, by_term))), members(member.optimizer)
        with contextlib.ExitStack() as stack:
            if any(len(found) < len(gradients) for found in by_term.values()):
                stack.enter_context(wrapped(inner, _keras.DROP_MISSING, _dropping_quietly))
            for number, optimizer in enumerate(inner):
                places = accumulated(member, optimizer)
                idle = {place: one for place, one in places.items() if gradients[place] is None}
                stack.enter_context(_sparing(optimizer, idle.values()))
                # Without a gradient, Keras would drop what earlier batches gave the variable.
                gradients |= {place: ops.zeros_like(one.value) for place, (_, one) in idle.items()}
                if counts and places:
                    gradients |= self._weighed(member, number, by_term, counts, stack)
            replicas.apply(member, list(gradients.values()))

    def _weighed(
        self, member: Member, number: int, by_term: Logs, counts: Logs, stack: contextlib.ExitStack
    ) -> Gradients:
        """Returns what to hand one of its optimizers. The stack's end notes that it took them."""
        optimizer, name = members(member.optimizer)[number], f"{member.name}/{number}"
        steps, scale = optimizer.gradient_accumulation_steps, member.optimizer.scale_loss(1.0)
        applied = ops.copy(_keras.application_counter(optimizer).value)
        waiting = ops.cast(applied % steps, "float32")
        shares, changes, weighed = {}, list[Any](), {}
        for term in sorted({*counts, *(key[1] for key in self.variables if key[0] == name)}):
            seen, count = self.variable((name, term, -1)), counts.get(term, 0.0)
            total = count + ops.where(seen < 0, count * waiting, seen * ops.sign(waiting))
            shares[term] = ops.where(total > 0, ops.divide_no_nan(count, total), 1)
            changes.append((seen, total))
        for place, (index, held) in accumulated(member, optimizer).items():
            cast, means = functools.partial(ops.cast, dtype=held.dtype), {}
            found = {t: one[place] for t, one in by_term.items() if one.get(place) is not None}
            for term in shares:
                if term != MAIN and (term in found or (name, term, index) in self.variables):
                    mean = self.variable((name, term, index), held.shape, held.dtype)
                    means[term] = mean * cast(waiting > 0)
            means[MAIN] = held / cast(ops.maximum(waiting, 1)) - sum(means.values())
            for term, mean in means.items():
                gradient = backend.dense_if_needed(found.get(term, 0.0)) / cast(scale)
                means[term] = mean + cast(shares[term]) * (gradient - mean)
            changes += [(self.variables[name, t, index], means[t]) for t in means if t != MAIN]
            weighed[place] = (cast(waiting + 1) * sum(means.values()) - held.value) * cast(scale)
        stack.callback(_assign_if_applied, optimizer, applied, changes)
        if optimizer.use_ema:  # Keras moves the averages with each batch, and not with each update.
            waits = ops.logical_and(waiting + 1 < steps, applied >= steps)
            moved = [*_keras.averages(optimizer), *_keras.trained_variables(optimizer)]
            keep = functools.partial(_keeping, [(one, waits) for one in moved if one is not None])
            stack.enter_context(wrapped([optimizer], _keras.APPLY_GRADIENTS, keep))
        return weighed


def accumulated(member: Member, optimizer: keras.Optimizer) -> dict[int, Any]:
    """Returns by a variable's place in the update its index and accumulator in the optimizer."""
    pairs = zip(
        _keras.trained_variables(optimizer), _keras.accumulators(optimizer)[1], strict=False
    )
    own = {id(v): (index, held) for index, (v, held) in enumerate(pairs) if not is_overwritten(v)}
    return {place: own[id(v)] for place, v in enumerate(member.variables) if id(v) in own}


def _sparing(optimizer: keras.Optimizer, idle: Iterable[Any]) -> contextlib.ExitStack:
    """Keeps these variables and their momenta, unless an earlier batch has left them a gradient."""
    kept, stack = list[Any](), contextlib.ExitStack()
    for index, held in idle:
        is_empty = ops.all(held.value == 0)
        kept += [(variable, is_empty) for variable in _keras.moved_by_step(optimizer, index)]
    for method in _keras.MOVING_METHODS if kept else ():
        stack.enter_context(wrapped([optimizer], method, functools.partial(_keeping, kept)))
    return stack


def _keeping(kept: list[Any], method: Callable[..., Any], *args: Any) -> None:
    """Calls the method, and then puts back each variable whose condition is true."""
    before = [ops.copy(variable.value) for variable, _ in kept]
    method(*args)
    for (variable, condition), value in zip(kept, before, strict=True):
        variable.assign(ops.where(condition, value, variable.value))


def _assign_if_applied(optimizer: keras.Optimizer, applied: Any, changes: list[Any]) -> None:
    """A loss scaler hands on no gradient that has overflowed."""
    is_applied = _keras.application_counter(optimizer) > applied
    for variable, value in changes:
        variable.assign(ops.where(is_applied, value, variable.value))


def _dropping_quietly(_: Any, gradients: Any, variables: Any) -> tuple[list[Any], list[Any]]:
    places = [place for place, gradient in enumerate(gradients) if gradient is not None]
    return [gradients[place] for place in places], [variables[place] for place in places]
