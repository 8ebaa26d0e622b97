"""The choice of an engine. The clock has no part in it, so that a seeded run repeats."""

import logging
from typing import NamedTuple

import tensorflow as tf

from kerasloop import _keras
from kerasloop.backend.tensorflow import _tf
from kerasloop.backend.tensorflow.analysis import Analysis, has_accelerator
from kerasloop.backend.tensorflow.traced_step import TracedStep
from kerasloop.data.block import Block, BlockSlice
from kerasloop.data.source import Source
from kerasloop.mixin_state import MixinState
from kerasloop.utils.checks import warn

logger = logging.getLogger("kerasloop")

# XLA saves the dispatch of every operation, but oneDNN is quicker at small products. With so many
# multiplications for each operation of the step, the two about cancel.
_MOST_RECURRENT = 20_000


class Choice(NamedTuple):
    """An engine, and why it runs."""

    engine: str
    reason: str


class EngineSelector:
    """The engine of one runner: the one that the user named, or else the best that is safe."""

    def __init__(self, mixin: MixinState, method: str, argument: str, source: Source) -> None:
        self.engine: str | None = None  # Not known before the first trace, unless it is eager.
        self.asked: Choice | None = None
        self._mixin = mixin
        self._method = method
        self._argument = argument
        self._has_replicas = _tf.strategy_of(mixin.model) is not None
        inputs = getattr(mixin.model, "inputs", None) or []
        declared = any(None in getattr(tensor, "shape", ())[1:] for tensor in inputs)
        self._shapes_vary = declared if source.shapes_vary is None else source.shapes_vary
        self.read_options()

    def read_options(self) -> None:
        asked = asked_engine(self._mixin, self._argument)
        if (asked and asked.engine) != (self.asked and self.asked.engine):
            self.asked, self.engine = asked, None
            if asked and asked.engine == "eager":
                self._choose(asked)

    def may_use_xla(self, is_usual: bool) -> bool:
        if self.engine == "graph" or self._has_replicas:
            return False
        return self.asked.engine == "xla" if self.asked else is_usual and not self._shapes_vary

    def decide(self, traced: TracedStep, batches: BlockSlice, is_usual: bool) -> None:
        """Starts on XLA if that is best, and leaves it for good at a batch that it cannot run."""
        if self.asked:
            choice = self.asked
        elif batches.start >= batches.block.finite_batches:
            choice = Choice("graph", "a batch holds NaN or an infinity, which XLA treats otherwise")
        elif self.engine == "xla" and is_usual:
            choice = Choice("xla", "")
        else:
            choice = faster_engine(traced.analysis, self._shapes_vary or not is_usual)
        if choice.engine == "xla" and (refusal := self._refusal(traced, batches.block)):
            if self.asked:
                self._warn(f"In spite of {choice.reason}, the step runs on the graph: {refusal}.")
            choice = Choice("graph", refusal)
        if choice.engine != self.engine:
            self._choose(choice)

    def restore(self, saved: str | None) -> None:
        asked = self.asked and self.asked.engine
        if saved is None or saved == self.engine:
            return
        if asked in (None, saved) or (asked, saved) == ("xla", "graph"):
            self._choose(Choice(saved, "the checkpoint was made on it"))
        else:
            self._warn(
                f"This resume is not exact: the run began on the {saved} engine and goes on with "
                f"{asked}, which rounds and draws differently. Pass engine={saved!r}."
            )

    def _refusal(self, traced: TracedStep, block: Block) -> str | None:
        if self._has_replicas:
            return "XLA does not run a loop across replicas"
        if not (self.asked or self.engine or _keras.supports_xla(self._mixin.model)):
            return "Keras allows no XLA with one of the layers, or with deterministic operations"
        if not (self.asked or traced.obstacle()) and traced.unchecked:
            return f"XLA would not notice a bad input to its {traced.unchecked} op"
        return traced.xla_refusal(block)

    def _choose(self, choice: Choice) -> None:
        self.engine = choice.engine
        logger.info("%s runs on the %s engine: %s.", self._method, *choice)

    def _warn(self, message: str) -> None:
        if self._method == "train_step":  # Validation would only repeat it.
            warn(message)


def asked_engine(mixin: MixinState, engine: str) -> Choice | None:
    """Returns the engine that the user named, here or in `compile`."""
    model = mixin.model
    if engine != "auto":
        return Choice(engine, f"engine={engine!r}")
    if model.run_eagerly:
        return Choice("eager", "run_eagerly=True")
    if tf.config.functions_run_eagerly():
        return Choice("eager", "run_functions_eagerly(True)")
    # Keras keeps only its verdict. What the mixin did not see shows only if it differs from that.
    is_stated = mixin.jit_compile not in (None, "auto")
    if is_stated or model.jit_compile != _keras.automatic_jit_compile(model):
        return Choice("xla" if model.jit_compile else "graph", f"jit_compile={model.jit_compile}")
    return None


def faster_engine(step: Analysis, shapes_vary: bool) -> Choice:
    if shapes_vary:
        return Choice("graph", "shapes vary, and XLA would compile again for each")
    if has_accelerator():
        return Choice("xla", "there is an accelerator, where Keras chooses XLA too")
    if not step.suits_xla_loop:
        return Choice("graph", "on a CPU, XLA is slow at convolutions of this size")
    if step.recurrent > _MOST_RECURRENT * step.operations and _tf.uses_onednn():
        return Choice("graph", "with oneDNN, the graph is quick at recurrent layers of this size")
    return Choice("xla", "it has no work at which XLA is slow")
