"""What saving costs a large model: the size, the pause and the peak memory, beside Keras's way."""

import concurrent.futures
import multiprocessing
import os
import pathlib
import resource
import statistics
import tempfile
import time
from typing import NamedTuple

import keras
import numpy as np
from measuring import Ratio, row, table

import kerasloop

WIDTH, EPOCHS = 2048, 3  # Each epoch has one save in its middle, and one at its end.
OURS, KERAS = "`Checkpoint`", "`ModelCheckpoint`"


class Case(NamedTuple):
    """A model, with so many steps between two saves that one is written before the next."""

    layers: int
    lora_rank: int | None
    steps: int


CASES = {"LoRA on 1 GB": Case(60, 8, 1), "Adam on 250 MB": Case(15, None, 24)}


class Result(NamedTuple):
    peak: float  # In MB, like the size.
    size: float  # That the last save added.
    pauses: list[float]


class Pauses(keras.callbacks.Callback):
    """Times what lies between each step and the next. It must be the first callback."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds, self.ended = [], None

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if self.ended:
            self.seconds.append(time.perf_counter() - self.ended)

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.ended = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        """Like a validation, this hook makes a save at an epoch's end take two copies."""

    def state_dict(self) -> None:
        """Keeps the times out of the checkpoint."""

    def load_state_dict(self, state: None) -> None:
        pass


def train(case: Case, side: str | None, folder: pathlib.Path) -> Result:
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(WIDTH) for _ in range(case.layers)]
    model = kerasloop.mix_in(keras.Sequential([keras.Input((WIDTH,)), *stack]))
    for layer in stack if case.lora_rank else ():
        layer.enable_lora(case.lora_rank)
    model.compile(keras.optimizers.Adam(1e-6), "mse")
    options = {"callbacks": [pauses := Pauses()], "epochs": EPOCHS, "verbose": 0}
    if side == OURS:
        options["checkpoint"] = kerasloop.Checkpoint(folder, case.steps)
    elif side:
        path = folder / "0/model.weights.h5"
        saver = keras.callbacks.ModelCheckpoint(path, save_freq=case.steps, save_weights_only=True)
        options["callbacks"].append(saver)
    x = np.random.normal(size=(8 * 2 * case.steps, WIDTH))
    model.fit_custom(x, x, 8, **options)
    saves = [path for path in folder.glob("*") if path.is_dir()]
    files = max(saves, key=os.path.getmtime).rglob("*") if saves else ()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    size = sum(path.stat().st_size for path in files)
    return Result(peak / 1e6, size / 1e6, pauses.seconds[case.steps - 1 :: case.steps])


def one_round(case: Case) -> dict[str | None, Result]:
    """Each call has a process, forked from a small server so that it inherits no peak."""
    os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    context, results = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload([])
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for side in (None, OURS, KERAS):
            with tempfile.TemporaryDirectory() as directory:
                results[side] = pool.submit(train, case, side, pathlib.Path(directory)).result()
    return results


def measure(rounds: int) -> None:
    median = statistics.median
    pauses = "first pause, s", "later, s", f"times shorter than {KERAS}'s"
    table("model", "MB a save", "extra peak, MB", *pauses)
    for name, case in CASES.items():
        found = [one_round(case) for _ in range(rounds)]
        extra = median(one[OURS].peak - one[None].peak for one in found)
        first = median(one[OURS].pauses[0] for one in found)
        later = [median(one[OURS].pauses[2::2]) for one in found]  # In the middle of an epoch.
        usual = [median(one[KERAS].pauses[1:]) for one in found]
        sizes = f"{found[0][OURS].size:.0f}", f"{extra:.0f}"
        row(name, *sizes, f"{first:.2f}", f"{median(later):.3f}", Ratio.of(usual, later))
