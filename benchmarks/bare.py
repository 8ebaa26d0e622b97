"""How far `fit_custom` is from the least that JAX can do."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import models
from measuring import Ratio, in_turns, row, table, timed
from rows import ROWS, Trainer, arrays


def bare_loop(workload: models.Workload) -> Callable[[], Any]:
    """Returns a call that scans Keras's step over batches that are already on the device."""
    model, size = workload.model(mixed=False), workload.batch_size
    model.fit(*workload.data(1), size, verbose=0)
    weights = model.trainable_variables, model.non_trainable_variables
    groups = [*weights, model.optimizer.variables, model.metrics_variables]
    state = [[variable.value for variable in group] for group in groups]
    batches = jax.device_put([rows.reshape(-1, size, *rows.shape[1:]) for rows in workload.data()])

    def step(state: list[Any], batch: list[Any]) -> tuple[list[Any], None]:
        return list(map(list, model.train_step(state, tuple(batch))[1])), None

    scan = jax.jit(functools.partial(jax.lax.scan, step))
    return lambda: jax.block_until_ready(scan(state, batches))


def measure(names: list[str], rounds: int) -> None:
    table("row", "`fit_custom`, times as long as a bare loop")
    for name in names:
        if ROWS[name].feeding is arrays and 50 in ROWS[name].strides:  # So a loop suits it.
            calls = {
                "ours": ROWS[name].trainer("fit_custom"),
                "bare": bare_loop(ROWS[name].workload),
            }
            seconds = in_turns(
                calls, rounds, lambda c: c.time_steps() if isinstance(c, Trainer) else timed(c)
            )
            row(name, Ratio.of(*seconds.values()))
