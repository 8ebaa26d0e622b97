"""Peak memory beside `fit`, growth with the data, and what long use leaves behind."""

import concurrent.futures
import gc
import multiprocessing
import os
import resource
import weakref

import keras
import models
import numpy as np
import psutil
from measuring import Ratio, in_turns, row, table
from rows import ROWS, Trainer, generator

CASES = {
    "tabular": models.TABULAR,
    "tabular, ten times the data": models.Workload((30,), models.dense(64, 64), 18_000, 32),
    "224 by 224 images": models.Workload((224, 224, 3), models.convolutional(8, 8, 8), 20, 16),
}


def peak_mebibytes(name: str, side: str) -> float:
    workload = CASES[name]
    model = workload.model(mixed=side == "fit_custom")
    # Made in place, so that making the data is not itself the peak.
    x = np.ones((workload.batches * workload.batch_size, *workload.shape), "float32")
    getattr(model, side)(x, np.arange(len(x)) % 10, workload.batch_size, verbose=0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_peaks() -> None:
    table("peak memory, MiB", "`fit`", "`fit_custom`")
    # On a GPU, the first process would otherwise take all the card's memory.
    os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    # Forked from a small server, since a process starts with the peak of its parent.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in CASES:
            peaks = pool.map(peak_mebibytes, [name] * 2, ["fit", "fit_custom"])
            row(name, *(f"{peak:.0f}" for peak in peaks))


def measure_growth(rounds: int) -> None:
    calls = {size: ROWS["tabular"].trainer("fit_custom", size) for size in (18_000, 1_800)}
    table("ten times the data", "times as long")
    row("tabular", Ratio.of(*in_turns(calls, rounds, Trainer.time_steps).values()))


def usage() -> tuple[int, int]:
    process = psutil.Process()
    return round(process.memory_info().rss / 2**20), process.num_threads()


def measure_endurance() -> None:
    table("long use", "MiB and threads, early", "at the end")
    model, (x, y) = models.TABULAR.model(mixed=True), models.TABULAR.data(100)
    seen = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(usage()))
    endless = generator(x, y, 32) | {"steps_per_epoch": 100_000}
    model.fit_custom(**endless, epochs=10, callbacks=[note], verbose=0)
    row(f"{int(model.optimizer.iterations):,} steps of an endless stream", seen[0], seen[-1])
    seen.clear()
    for _ in range(200):
        model.fit_custom(x, y, validation_data=(x, y), verbose=0)
        seen.append(usage())
    row("200 calls", seen[9], seen[-1])
    dropped = weakref.ref(model)
    del model, note
    gc.collect()
    row("a dropped model", "", "freed" if dropped() is None else "NOT freed")
