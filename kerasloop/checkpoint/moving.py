"""What lets a run go on with other devices, batches or accumulation, or in a later phase."""

import contextlib
import copy
import types
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasloop import _keras, backend
from kerasloop.data.cluster import Cluster
from kerasloop.mixin_state import MixinState
from kerasloop.updates.variables import changed_since, innermost_optimizers, numbers_of
from kerasloop.utils.codec import State
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.wrapping import patched


def own_state(saved: State, cluster: Cluster) -> State:
    """Returns this worker's. Among other replicas, the first takes over all that was counted."""
    workers = saved["workers"]
    own = workers[min(cluster.rank, len(workers) - 1)]
    if (saved["replicas"], len(workers)) == (cluster.replicas, cluster.size):
        return own
    for steps in (
        [own["training"], *own["validation"].values()] if len(workers) != cluster.size else ()
    ):
        _forget_batches(steps["data"])
    variables = {}
    for key, (first, *_) in workers[0]["variables"].items():
        if key.startswith(("waiting/", "accumulated/")):
            first = np.mean([worker["variables"][key][0] for worker in workers], axis=0)
        variables[key] = [first] * max(len(cluster.local_replicas), 1)
        # On JAX, all replicas share each metric.
        if key.startswith(("metric/", "ordered-metric/")) and saved["backend"] != "jax":
            total = sum(value for worker in workers for value in worker["variables"][key])
            variables[key] = [np.zeros_like(first) if n else total for n in cluster.local_replicas]
    return own | {"variables": variables}


def _forget_batches(state: State) -> None:
    """A worker's share will be another, so its batches prove nothing."""
    state.update(fingerprint=None, next_fingerprint=None, first_fingerprints=None)
    for member in state["members"].values():
        _forget_batches(member)


def sharing_change(saved: State, now: State) -> tuple[bool, bool]:
    """Tells whether the data has another number of shares, and whether its place is then lost."""
    before, has_mark = saved["data"], saved["training"]["data"]["mark"] is not None
    is_reshared = before.get("shares") != now.get("shares")
    keeps_place = "batches" in now and now["batches"] == before.get("batches") and not has_mark
    return is_reshared, is_reshared and not keeps_place


def batch_sizes(signature: State) -> Any:
    """Returns that of arrays, or those of a `Zip`'s by name. A stream has its own."""
    members = {key: batch_sizes(one) for key, one in signature.get("members", {}).items()}
    return signature["batch_size"] if "rows" in signature else members or None


class Phase:
    """What callbacks have done to begin a phase: frozen or thawed layers, and a new `compile`."""

    def __init__(self, mixin: MixinState) -> None:
        self._model, self._mixin = mixin.model, mixin
        self._of_script = self._arguments()

    def state_dict(self) -> State:
        model, first, compiled = self._model, self._of_script, {}
        is_new = model.optimizer is not first["optimizer"] and not is_overridden(model, "compile")
        for name, value in self._arguments().items() if is_new else ():
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                if value is not first[name]:
                    compiled[name] = keras.saving.serialize_keras_object(value)
        traced = self._mixin.traces_of("train_step").trainable
        return {"trainable": _keras.trainable_flags(model), "traced": traced, "compiled": compiled}

    def load_state_dict(self, state: State) -> None:
        """What Keras cannot make again stays the script's. If it differs, that shows as an edit."""
        model, arguments = self._model, dict(self._of_script)
        if self.differs(state):
            _keras.with_trainable_flags(model, state["trainable"])
            model.train_function = None
        known = {type(one).__name__: type(one) for one in innermost_optimizers(model)}
        with backend.outside_step(model):
            # A loss scaler takes its config apart, and a resume loads that twice.
            for name, config in copy.deepcopy(state["compiled"]).items():
                with contextlib.suppress(Exception):
                    arguments[name] = keras.saving.deserialize_keras_object(config, known)
            if state["compiled"]:
                model.compile(**arguments | {"auto_scale_loss": False})  # It has any loss scaler.
        self.pin(state)

    def pin(self, state: State) -> None:
        """On TensorFlow, as in `fit`, a trace outlasts the freezing or thawing of a layer."""
        if state["traced"] != state["trainable"]:
            self._mixin.traces_of("train_step").pin(state["traced"])

    def differs(self, state: State) -> bool:
        now = _keras.trainable_flags(self._model)
        return len(now) == len(state["trainable"]) and now != state["trainable"]

    def _arguments(self) -> dict[str, Any]:
        jit_compile = "auto" if self._mixin.jit_compile is None else self._mixin.jit_compile
        given = {"optimizer": self._model.optimizer, "jit_compile": jit_compile}
        return _keras.compile_config(self._model).config | given


def accumulation_of(model: keras.Model) -> list[int]:
    return [one.gradient_accumulation_steps or 1 for one in innermost_optimizers(model)]


@contextlib.contextmanager
def listed_as_saved(model: keras.Model, saved: list[int]) -> Iterator[None]:
    """Makes each optimizer list accumulators among its variables if, and only if, it had some."""
    with contextlib.ExitStack() as stack:
        for optimizer, before in zip(innermost_optimizers(model), saved, strict=False):
            if optimizer.built and (before > 1) != bool(optimizer.gradient_accumulation_steps):
                start, own = _keras.accumulators(optimizer)
                variables, weights = optimizer.variables, _keras.trained_variables(optimizer)
                variables[start : start + len(own)] = [] if own else map(_nowhere, weights)
                stack.enter_context(patched(optimizer, **{_keras.VARIABLES: variables}))
        yield


def keep_update_counts(model: keras.Model, saved: list[int]) -> None:
    """Gradients that wait join the next update, if the optimizer still accumulates."""
    steps = zip(innermost_optimizers(model), saved, accumulation_of(model), strict=False)
    for optimizer, before, now in (one for one in steps if one[1] != one[2]):
        updates, waiting = divmod(_keras.applications(optimizer), before)
        kept = min(waiting, now - 1)
        _keras.application_counter(optimizer).assign(updates * now + kept)
        for accumulator in _keras.accumulators(optimizer)[1]:
            accumulator.assign(accumulator * (kept / max(waiting, 1)))


def _nowhere(weight: keras.Variable) -> Any:
    """Returns a stand-in for an accumulator, which drops its value."""
    return types.SimpleNamespace(dtype=weight.dtype, shape=weight.shape, assign=lambda _: None)


@contextlib.contextmanager
def retracing_if_changed(model: keras.Model, always: bool = False) -> Iterator[None]:
    """Surrounds a restore. A trace holds the layers' attributes, but not their variables."""
    layers, numbers = _keras.all_layers(model), numbers_of(model)
    before = [(layer, dict(vars(layer))) for layer in layers]
    yield
    pairs = ((old.get(name), new) for layer, old in before for name, new in vars(layer).items())
    is_unknown = any(is_overridden(layer, "load_own_variables") for layer in layers)
    if always or is_unknown or changed_since(numbers) or not all(_is_same(*x) for x in pairs):
        model.train_function = model.test_function = model.predict_function = None


def _is_same(old: Any, new: Any) -> bool:
    """`Normalization` derives new tensors from its weights whenever they are loaded."""
    if old is not new and keras.ops.is_tensor(old) and keras.ops.is_tensor(new):
        return np.array_equal(*map(keras.ops.convert_to_numpy, (old, new)))
    return old is new or (isinstance(new, int | float | str) and [old] == [new])
