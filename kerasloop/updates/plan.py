"""The plans of the two steps: which losses each calls, and which variables each loss moves."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasloop import _keras, backend
from kerasloop.updates.group import optimizers_by_name
from kerasloop.updates.losses import Member, SharedLoss
from kerasloop.updates.ownership import DEFAULT, function_of, loss_identity, owned_variables
from kerasloop.updates.update import FUNCTIONS, Update
from kerasloop.updates.variables import (
    forward_pass,
    has_call,
    keeping_numbers,
    mark_built_if_without_call,
)
from kerasloop.utils.introspection import is_overridden, updates_of
from kerasloop.utils.wrapping import patched


class Planner:
    """The maker of those plans. It first builds the layers that the losses call.

    If an update has `validate=False`, the two steps `differ`: each takes its own kind of batch,
    and so must be built and planned apart.
    """

    def __init__(self, model: keras.Model, dry_run: Callable[..., None]) -> None:
        self._model = model
        self._dry_run = dry_run
        self._updates = updates_of(model) or {DEFAULT: Update(model.optimizer or "sgd")}  # To test.
        self._optimizers = optimizers_by_name(model)
        self._tested = [name for name, update in self._updates.items() if update.validate]
        self.identities = {name: loss_identity(model, u) for name, u in self._updates.items()}
        self.differ = len(self._tested) < len(self._updates)
        self.is_testing = False  # Set only if the steps differ.
        self.built_for_fit: set[bool] = set()  # By `is_testing`, what Keras's `fit` has built.
        self.plan: list[SharedLoss] | None = None  # Of training.
        self._planned_for: list[int] = []  # The ids of the weights that were trainable.
        self._test_plan: list[SharedLoss] | None = None

    @property
    def tests_only_metrics(self) -> bool:
        has_loss = self._model.loss or is_overridden(self._model, "compute_loss")
        return not (self._tested or has_loss)

    @property
    def has_compiled_loss(self) -> bool:
        """Whether the present kind of step calls the model, for its compiled loss or metrics."""
        return None in self._present_identities().values()

    def testing(self, is_testing: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Surrounds whatever builds for one kind of step, runs it or reads its logs."""
        return patched(self, is_testing=is_testing) if self.differ else contextlib.nullcontext()

    def check(self) -> None:
        """Raises now whatever is already known to be wrong."""
        for name, field in itertools.product(self._updates, FUNCTIONS):
            self._function(name, field)
        if self._is_built():
            owned_variables(self._model, self._updates)
            mark_built_if_without_call(self._model)

    def check_testable(self) -> None:
        model = self._model
        has_metrics = _keras.compiled_metrics(model) or is_overridden(model, "compute_metrics")
        if not (self._tested or has_call(model)) or (self.tests_only_metrics and not has_metrics):
            raise ValueError(
                "There is nothing to validate or evaluate: every update has `validate=False`. "
                "Give the model a `call`, and pass `loss` or `metrics` to `compile`."
            )

    def for_testing(self, data: Any) -> list[SharedLoss]:
        if not self.differ:
            self.for_training(data)  # Which builds, and notices a layer that was frozen.
        if self._test_plan is None:
            if self.differ:
                self.check_testable()
                if not self._is_built():
                    self.build_layers(data)
            self._test_plan = self._make_test_plan()
        return self._test_plan

    def for_training(self, data: Any) -> list[SharedLoss]:
        """Plans again after a layer is frozen, as Keras's own step looks at each trace."""
        if self.plan is None or self._planned_for != self._trainable_ids():
            if self.plan is None and not self._is_built():
                self.build_layers(data)
            mark_built_if_without_call(self._model)
            plan = self._make_plan()
            if len(plan) > 1 and backend.is_eager(self._model):
                self._dry_run(data, plan)
            self.plan, self._planned_for, self._test_plan = plan, self._trainable_ids(), None
        return self.plan

    def build_layers(self, data: Any) -> None:
        """Calls each loss of the present kind of step, and changes nothing."""
        distinct, training = self._distinct_losses(), not self.is_testing

        def call_each(batch: Any) -> None:
            for identity, loss in distinct.items():
                try:
                    loss(batch, training) if loss else forward_pass(self._model, batch)
                except Exception:  # A loss need not take a batch that it will never get.
                    own = (self._member(n, {}) for n, i in self.identities.items() if i == identity)
                    if not loss or any(wants(member, batch) is not False for member in own):
                        raise

        with keeping_numbers(self._model):
            backend.build_by_calling(self._model, call_each, data)

    def _present_identities(self) -> dict[str, Any]:
        """Returns the loss of each update that takes part in the present kind of step."""
        if not self.is_testing:
            return self.identities
        return {name: self.identities[name] for name in self._tested} or {DEFAULT: None}

    def _trainable_ids(self) -> list[int]:
        return list(map(id, self._model.trainable_weights))

    def _is_built(self) -> bool:
        waits_for_call = self.has_compiled_loss and not self._model.built
        return not waits_for_call and all(layer.built for layer in _keras.sublayers(self._model))

    def _distinct_losses(self) -> dict[Any, Callable[..., Any] | None]:
        """Returns those of the present kind of step, by identity."""
        return {
            identity: identity and self._function(name, "loss")
            for name, identity in self._present_identities().items()
        }

    def _function(self, name: str, field: str) -> Any:
        return function_of(self._model, name, self._updates[name], field)

    def _member(self, name: str, owned: dict[str, Any]) -> Member:
        after, when = self._function(name, "after"), self._function(name, "when")
        optimizer, every = self._optimizers.get(name), self._updates[name].every
        return Member(name, optimizer, owned.get(name, []), every, after, when=when)

    def _make_plan(self) -> list[SharedLoss]:
        owned, functions = owned_variables(self._model, self._updates), self._distinct_losses()
        neighbours = itertools.groupby(
            (name for name in self._updates if owned[name]),
            key=lambda name: (self.identities[name], self._updates[name].repeat),
        )
        plan = [
            SharedLoss([self._member(name, owned) for name in names], functions[loss], loss, repeat)
            for (loss, repeat), names in neighbours
        ]
        if not (plan or self.has_compiled_loss):
            raise ValueError("Every update is frozen, so there is nothing to train or to log.")
        if self.has_compiled_loss and all(shared.loss for shared in plan):
            plan.append(SharedLoss([], None))  # It moves nothing, but the logs need it.
        return plan

    def _make_test_plan(self) -> list[SharedLoss]:
        """Has each distinct loss once, with the updates that log it."""
        identities, owned = self._present_identities(), {}
        if not self.differ:  # As in training, a frozen update is left out.
            identities = {name: one.identity for one in self.plan or () for name in one.names}
        with contextlib.suppress(ValueError):  # Training's layers may not be built yet.
            owned = owned_variables(self._model, self._updates)
        plan = []
        for identity, loss in self._distinct_losses().items():
            names = [name for name, its in identities.items() if its == identity]
            members = [self._member(name, owned) for name in names] if loss else []
            if members or loss is None:
                plan.append(SharedLoss(members, loss, identity))
        return plan


def wants(member: Member, data: Any) -> Any:
    """Returns what the update's `when` says: a Python bool, unless only a running step can tell."""
    answer = member.when(data) if member.when else True
    if not (isinstance(answer, bool | int) or math.prod(getattr(answer, "shape", [0])) == 1):
        raise TypeError(
            f"`when` of the update {member.name!r} must return one truth value. It returned "
            f"{answer!r}. For one of each row, use `ops.any` or `ops.all`."
        )
    if backend.is_tracing() and (ops.is_tensor(answer) or isinstance(answer, keras.Variable)):
        return ops.cast(ops.reshape(answer, ()), "bool")
    return bool(ops.convert_to_numpy(answer))
