"""Which engine runs a step. Never the clock decides, so that a seeded run repeats."""

from typing import NamedTuple

import keras
import tensorflow as tf

from kerasloop import _keras
from kerasloop.engine.analysis import CONVOLUTIONS, PRODUCTS, RANDOM_NUMBERS, RECURRENCE, Analysis

ENGINES = ("auto", "xla", "graph", "eager")

# On a CPU, XLA saves the dispatch of every operation, but does some work more slowly than the
# graph. With so much of one kind of work for each operation of the step, the two about cancel.
BREAK_EVEN = {PRODUCTS: 5_000_000, RECURRENCE: 30_000, CONVOLUTIONS: 3_000, RANDOM_NUMBERS: 200}


class Choice(NamedTuple):
    """An engine, and why it runs."""

    engine: str
    reason: str


def asked_engine(model: keras.Model, engine: str) -> Choice | None:
    """Returns the engine that the user named, here or in `compile`."""
    if engine != "auto":
        return Choice(engine, f"engine={engine!r}")
    if model.run_eagerly:
        return Choice("eager", "run_eagerly=True")
    if tf.config.functions_run_eagerly():
        return Choice("eager", "run_functions_eagerly(True)")
    # Keras keeps only its verdict. What the mixin did not see shows only if it differs from that.
    is_stated = model._kerasloop.jit_compile not in (None, "auto")
    if is_stated or model.jit_compile != _keras.automatic_jit_compile(model):
        return Choice("xla" if model.jit_compile else "graph", f"jit_compile={model.jit_compile}")
    return None


def faster_engine(step: Analysis, shapes_vary: bool) -> Choice:
    if shapes_vary:
        return Choice("graph", "shapes vary, and XLA would compile again for each")
    if _has_accelerator():
        return Choice("xla", "there is an accelerator, where Keras chooses XLA too")
    loads = {
        kind: step.work[kind] / max(1, step.operations) / BREAK_EVEN[kind] for kind in BREAK_EVEN
    }
    load, heaviest = sum(loads.values()), max(loads, key=loads.__getitem__)
    if load > 1:
        return Choice("graph", f"XLA is slow at so many {heaviest} (load {load:.2f})")
    return Choice("xla", f"its operations are small (load {load:.2f})")


def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())
