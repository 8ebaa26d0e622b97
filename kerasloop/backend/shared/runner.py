"""What the runners for JAX and PyTorch have in common."""

import abc
import inspect
import logging
from typing import Any

import keras
import numpy as np

from kerasloop.backend.protocol import MOST_READ_ONLY_NUMBERS, Effects
from kerasloop.backend.shared import building
from kerasloop.checkpoint.schema import RunnerState
from kerasloop.data.block import Block
from kerasloop.data.source import Source
from kerasloop.mixin_state import MixinState
from kerasloop.updates import optimizers
from kerasloop.updates.probe import Probe
from kerasloop.utils.checks import warn
from kerasloop.utils.introspection import is_overridden

logger = logging.getLogger("kerasloop")


class BaseRunner(abc.ABC):
    """The base of a `Runner` with an eager engine and a compiled one, chosen as `fit` chooses."""

    compiled_engine: str
    step_arguments: tuple[str, ...]  # Those of Keras's own steps on this backend.

    def __init__(self, mixin: MixinState, method: str, engine: str, source: Source) -> None:
        self.step_seconds = 0.0
        self.watches_effects = False
        self.probe: Probe | None = None
        self._mixin = mixin
        self._model = mixin.model
        self._method = method
        self._source = source
        self._asked = None if engine == "auto" else engine
        self._last_cache: dict[Any, Any] | None = None
        self._checks_scaling = method == "train_step" and is_overridden(self._model, method)
        self._check_signature()

    @property
    def engine(self) -> str:
        compiles = self._model.jit_compile and not self._model.run_eagerly
        return self._asked or (self.compiled_engine if compiles else "eager")

    def needs_batch(self) -> bool:
        return not building.is_built(self._model)

    def build(self, block: Block | None) -> None:
        if block is None:
            building.build_optimizer(self._model)
        else:
            self._build_on(self._batch_at(block, 0))

    def state(self) -> RunnerState:
        return {"engine": self.engine, "shapes": {"exact": [], "loose": None, "short": []}}

    def restore(self, state: RunnerState) -> None:
        if (saved := state["engine"]) == self.engine:
            return
        is_stated = self._model.run_eagerly or self._mixin.jit_compile not in (None, "auto")
        if not (self._asked or is_stated):
            self._asked = saved
        elif self._method == "train_step":  # Validation would only repeat it.
            warn(
                f"This resume is not exact: the run began on the {saved} engine and goes on with "
                f"{self.engine}, which rounds differently. Pass engine={saved!r}."
            )

    @abc.abstractmethod
    def _batch_at(self, block: Block, index: int) -> Any:
        """Returns one batch as the step takes it."""

    def _build_on(self, batch: Any) -> None:
        building.build(self._mixin, batch, self._method, eagerly=self.engine == "eager")

    def _cache(self, block: Block, index: int) -> dict[Any, Any]:
        """Returns the place for compiled steps. Builds what a new `compile` has left unbuilt."""
        cache: dict[Any, Any] = self._mixin.traces_of(self._method, dict)
        if cache is not self._last_cache:
            self._build_on(self._batch_at(block, index))
            self._last_cache, self.step_seconds = cache, 0.0
            logger.info("%s runs on the %s engine.", self._method, self.engine)
        return cache

    def _checking_scaling(self) -> Any:
        """Watches the first call of a custom step for a loss that it forgets to scale."""
        checked = optimizers.all_optimizers(self._model) if self._checks_scaling else []
        self._checks_scaling = False
        return optimizers.warning_if_unscaled(checked)

    def _check_signature(self) -> None:
        try:
            inspect.signature(getattr(self._model, self._method)).bind(*self.step_arguments)
        except TypeError:
            raise TypeError(
                f"On the backend {keras.config.backend()}, a custom step must be "
                f"`{self._method}(self, {', '.join(self.step_arguments)})`, as for `fit`. To train "
                "with the same code on every backend, write its losses as `kerasloop.Update`s."
            ) from None


def has_strings(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind == "O"


def strings_error(source: Source) -> TypeError:
    return TypeError(
        f"The batches of {source.name} hold strings, and the backend {keras.config.backend()} has "
        "no tensors of strings. Encode or drop them in the source, or use the backend tensorflow."
    )


def sorted_effects(changed: list[Any], read: list[tuple[str, Any]]) -> Effects:
    """Returns the effects of a step that changes some variables, and reads others by name."""
    is_small = [np.prod(variable.shape) <= MOST_READ_ONLY_NUMBERS for _, variable in read]
    pairs = list(zip(read, is_small, strict=True))
    saved = [variable for (_, variable), small in pairs if small]
    return Effects(None, changed, saved, [name for (name, _), small in pairs if not small])
