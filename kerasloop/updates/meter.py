"""Measuring one training step for `record_steps`: its losses, rates and gradient norms."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasloop import _keras, backend
from kerasloop.backend.base import Scope
from kerasloop.updates.group import has_group, optimizers_by_name
from kerasloop.updates.losses import Member, summed
from kerasloop.updates.variables import RATE, by_rate_key, is_overwritten, weights_by_layer
from kerasloop.utils.wrapping import patched, wrapped

LAYERS = "layers"
NORM = "gradient_norm"
_STATELESS_APPLY = inspect.signature(keras.Optimizer.stateless_apply)
Measures = dict[str, Any]  # Float32 scalars, by their keys in `history.steps`.


class Meter:
    """The collector of a step's measures. Outside `around` it measures nothing.

    `UpdateStep` hands it the measures of its updates. In any other step, it listens to the
    optimizers and to the means that track the losses.
    """

    def __init__(self, model: keras.Model) -> None:
        self.mode: bool | str = False  # The value of `record_steps`.
        self._model = model
        self._listens = False
        self._trace: Any = None  # The one in which the step runs.
        self._seen: dict[str, list[Any]] = {}
        self._hidden: set[str] = set()
        self._layers: dict[int, str] = {}  # By the id of a weight.

    def around(self, step: Callable[[], Any], mode: bool | str) -> tuple[Any, Measures]:
        """Returns the step's result, and the mean of each measure that it showed."""
        self._trace, self._seen, self._hidden = backend.current_trace(), {}, set()
        if mode == LAYERS and not self._layers:  # Inside the step, `torch.compile` would notice.
            self._find_layers()
        with patched(self, mode=mode, _listens=True), self._listening():
            result = step()
        seen, self._seen = self._seen, {}
        with backend.probing():
            means = {k: v[0] if len(v) == 1 else sum(v) / len(v) for k, v in seen.items()}
        return result, _with_short_keys({k: v for k, v in means.items() if k not in self._hidden})

    def expected_keys(self) -> list[str]:
        """Returns the keys of a step that hides nothing, but for those of the layers."""
        optimizers = optimizers_by_name(self._model).items()
        return [key for name, optimizer in optimizers for key in self._keys(name, optimizer, [])]

    def loss_key(self, name: str) -> str:
        return f"{name}_loss" if has_group(self._model) else "loss"

    # For `UpdateStep`

    def not_listening(self) -> contextlib.AbstractContextManager[Any]:
        return patched(self, _listens=False) if self.mode else contextlib.nullcontext()

    def losses(self, objectives: dict[str, Any]) -> Measures:
        """Returns by update one replica's term of the loss for `measure`."""
        return {name: _mean(loss) for name, loss in objectives.items()} if self.mode else {}

    def measure(self, member: Member, loss: Any, by_term: dict[str, Any]) -> Measures:
        """Call before the gradients are applied."""
        if not self.mode:
            return {}
        with backend.probing():
            gradients = summed(member, by_term)
        measures = self._of_update(member.name, member.optimizer, gradients, member.variables)
        return {self.loss_key(member.name): _mean(loss)} | measures

    def filled(self, members: Iterable[Member], value: float) -> Measures:
        """Returns what `measure` would for these, with one value for all."""
        if not self.mode:
            return {}
        keys = (key for m in members for key in self._keys(m.name, m.optimizer, m.variables))
        return dict.fromkeys(keys, np.float32(value))

    def add(self, measures: Measures) -> None:
        if measures and not self._can_leave():
            self._hidden.update(measures)
        for key, value in measures.items():
            if key not in self._hidden:
                self._seen.setdefault(key, []).append(value)

    # Listening to other steps

    def _listening(self) -> contextlib.ExitStack:
        stack, optimizers = contextlib.ExitStack(), optimizers_by_name(self._model)
        for name, one in optimizers.items():
            for method, wrapper in (("apply", self._apply), ("stateless_apply", self._stateless)):
                stack.enter_context(wrapped([one], method, functools.partial(wrapper, name, one)))
        keys = {"loss", *map(self.loss_key, optimizers)}
        for metric in self._model.metrics:
            if type(metric) is keras.metrics.Mean and metric.name in keys:
                track = functools.partial(self._track, metric.name)
                stack.enter_context(wrapped([metric], "update_state", track))
        return stack

    def _track(self, key: str, update_state: Any, values: Any, sample_weight: Any = None) -> Any:
        if self._listens and len(getattr(sample_weight, "shape", ())):
            self._hidden.add(key)  # Its plain mean would be another number.
        elif self._listens:
            self.add({key: _mean(values)})
        return update_state(values, sample_weight)

    def _apply(
        self, name: str, optimizer: Any, apply: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        variables = None if trainable_variables is None else list(trainable_variables)
        if self._listens:
            trained = _keras.trained_variables(optimizer) if variables is None else variables
            self.add(self._of_update(name, optimizer, grads, trained))
        with self.not_listening():
            return apply(grads, variables)

    def _stateless(self, name: str, optimizer: Any, apply: Any, *args: Any, **kwargs: Any) -> Any:
        _, state, grads, _ = _STATELESS_APPLY.bind(optimizer, *args, **kwargs).args
        if self._listens:
            trained = _keras.trained_variables(optimizer)
            with Scope(zip(optimizer.variables, state, strict=False)):
                self.add(self._of_update(name, optimizer, grads, trained))
        with self.not_listening():
            return apply(*args, **kwargs)

    def _can_leave(self) -> bool:
        """No tensor leaves a branch, a loop or an inner function. A replica has only its part."""
        return backend.current_trace() == self._trace and backend.replica_count() == 1

    # Keys and values

    def _of_update(self, name: str, optimizer: Any, gradients: Any, variables: Any) -> Measures:
        pairs = zip(gradients, variables, strict=False)
        kept = [(g, v) for g, v in pairs if g is not None and not is_overwritten(v)]
        with backend.probing():
            scale = type(optimizer).scale_loss(optimizer, 1.0)  # Not a call that the step makes.
            is_scaled = not isinstance(scale, float) or scale != 1
            unscaled = [ops.divide(g, scale) if is_scaled else g for g, _ in kept]
            terms = collections.defaultdict(list)
            for square, (_, variable) in zip(backend.squared_norms(unscaled), kept, strict=True):
                for key in self._norm_keys(name, [variable]):
                    terms[key].append(square)
            norms = {key: _root_of_sum(terms[key]) for key in self._norm_keys(name, variables)}
            rates = self._rated(name, optimizer).items()
            return {key: _mean(one.learning_rate) for key, one in rates} | norms

    def _keys(self, name: str, optimizer: keras.Optimizer, variables: Any) -> list[str]:
        rates, norms = self._rated(name, optimizer), self._norm_keys(name, variables)
        return [self.loss_key(name), *rates, *norms]

    def _key(self, measure: str, name: str) -> str:
        return f"{measure}_{name}" if has_group(self._model) else measure

    def _rated(self, name: str, optimizer: keras.Optimizer) -> dict[str, keras.Optimizer]:
        return by_rate_key(optimizer, self._key(RATE, name))

    def _norm_keys(self, name: str, variables: Any) -> list[str]:
        key = self._key(NORM, name)
        layers = dict.fromkeys(map(self._layer_of, variables if self.mode == LAYERS else ()))
        return [key, *(f"{key}/{layer}" for layer in layers if layer)]

    def _layer_of(self, variable: Any) -> str:
        if id(variable) not in self._layers:
            self._layers[id(variable)] = ""  # Unless the model holds it.
            self._find_layers()
        return self._layers[id(variable)]

    def _find_layers(self) -> None:
        for layer, weights in weights_by_layer(self._model).items():
            self._layers |= dict.fromkeys(map(id, weights), layer)


def _mean(values: Any) -> Any:
    """Returns a new tensor, which no later step changes in place."""
    with backend.probing():
        return ops.mean(ops.cast(ops.stop_gradient(ops.convert_to_tensor(values)), "float32"))


def _root_of_sum(squares: list[Any]) -> Any:
    return ops.sqrt(sum(squares[1:], squares[0])) if squares else ops.zeros((), "float32")


def _with_short_keys(measures: Measures) -> Measures:
    """A layer's key names its update only if several updates train the layer."""
    layers = {key: key.partition("/")[2] for key in measures}
    counts = collections.Counter(filter(None, layers.values()))
    return {
        f"{NORM}/{layers[key]}" if counts[layers[key]] == 1 else key: value
        for key, value in measures.items()
    }
