"""One call of `evaluate_custom`."""

import math
import time
from typing import Any

from kerasloop.arguments import EvaluationArguments, ValidationSet
from kerasloop.loop.assembly import Assembly, assembling
from kerasloop.loop.bypassed import warn_of_bypassed_evaluate
from kerasloop.loop.evaluator import Evaluator, Logs, log_keys
from kerasloop.loop.inner import InnerLoop
from kerasloop.loop.sources import open_set
from kerasloop.mixin_state import MixinState
from kerasloop.utils.private import check_names


def evaluate(mixin: MixinState, arguments: EvaluationArguments) -> Logs:
    if not mixin.model.compiled:
        raise ValueError("You must call `compile()` before `evaluate_custom()`.")
    sets = arguments.sets()
    with assembling(mixin, arguments.engine, has_checkpoint=False) as assembly:
        callbacks = assembly.callbacks(arguments.callbacks)
        warn_of_bypassed_evaluate(mixin)
        display = assembly.display(arguments.verbose, callbacks)
        sources = [open_set(mixin.model, one, is_validation=False) for one in sets]
        check_names()
        mixin.check_testable()
        loops = [assembly.inner_loop("test_step", source) for source in sources]
        evaluator = Evaluator(mixin.model, callbacks, display)
        results = {
            one.name: _evaluate_set(assembly, evaluator, one, inner, arguments.verbose)
            for one, inner in zip(sets, loops, strict=True)
        }
    keys = log_keys(results, lambda name: [f"{name}_" if name else ""])
    return {key: results[name][metric] for key, (name, metric) in keys.items()}


def _evaluate_set(
    assembly: Assembly, evaluator: Evaluator, one: ValidationSet, inner: InnerLoop, verbose: Any
) -> Logs:
    mixin, started = assembly.mixin, time.monotonic()

    def must_stop() -> bool:
        return assembly.between_blocks(evaluator.display, mixin.model.stop_evaluating)

    params = {
        "verbose": verbose,
        "epochs": 1,
        "steps": one.expected_steps(inner.feed.source.length),
    }
    with mixin.testing(keeps_state=mixin.is_training):
        inner.build()
        evaluator.callbacks.set_model(mixin.model, params)
        inner.feed.begin_epoch(one.steps or math.inf, wraps=False)
        logs, done = evaluator.run(one, inner, "Evaluating", must_stop)
    evaluator.display.epoch_line(one.name or "Evaluation", done, time.monotonic() - started, logs)
    assembly.cluster.barrier()
    return logs
