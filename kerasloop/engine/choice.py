"""Which engine runs a step. Never the clock decides, so that a seeded run repeats."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from kerasloop.engine.analysis import CONVOLUTIONS, PRODUCTS, RANDOM_NUMBERS, RECURRENCE, Analysis

ENGINES = ("auto", "xla", "graph", "eager")

# On a CPU, XLA saves the dispatch of every operation, but does some work more slowly than the
# graph. With so much of one kind of work for each operation of the step, the two about cancel.
BREAK_EVEN = {PRODUCTS: 5_000_000, RECURRENCE: 30_000, CONVOLUTIONS: 3_000, RANDOM_NUMBERS: 200}


class Choice(NamedTuple):
    engine: str
    reason: str


def asked_engine(model: keras.Model, engine: str, jit_compile: Any) -> Choice | None:
    """Returns the engine that the user named, here or in `compile`."""
    if engine != "auto":
        return Choice(engine, f"engine={engine!r}")
    if model.run_eagerly:
        return Choice("eager", "run_eagerly=True")
    if tf.config.functions_run_eagerly():
        return Choice("eager", "run_functions_eagerly(True)")
    if model.jit_compile and not (jit_compile == "auto" and _has_accelerator()):
        return Choice("xla", "jit_compile=True")
    if jit_compile is False:
        return Choice("graph", "jit_compile=False")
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
