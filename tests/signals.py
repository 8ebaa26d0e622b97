"""Sends Ctrl-C and SIGTERM to a run at random moments, again and again, and lets it finish."""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import pathlib
import random
import signal
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import keras
import numpy as np

import kerasloop
from kerasloop.checkpoint.store import Store

SIGNALS_PER_RUN = 10  # A longer run would spend its time on replays.
BEGUN, WORKS = "begun", "works"


class Case(NamedTuple):
    number: int
    to_group: bool
    workers: int
    times: int  # A millisecond apart.


CASES = [
    Case(number, to_group, workers, times)
    for number, counts in [(signal.SIGTERM, [1, 2]), (signal.SIGINT, [1, 2, 30])]
    for times in counts
    for to_group in (False, True)
    for workers in (0, 2)
]


def new_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(64, "relu") for _ in range(6)] + [keras.layers.Dropout(0.2)]
    model = kerasloop.mix_in(keras.Sequential([keras.Input((8,)), *stack, keras.layers.Dense(1)]))
    model.compile("adam", "mse")
    return model


def train(model: keras.Model, workers: int, steps: int, **options: Any) -> None:
    import torch

    torch.manual_seed(0)
    x = torch.randn(1600, 8)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(x, x[:, :1]),
        batch_size=8,
        shuffle=True,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    model.fit_custom(loader, max_steps=steps, verbose=0, **options)


def train_until_signalled(folder: pathlib.Path, workers: int, pipe: Connection) -> None:
    """Sends the number of each step that it makes. After Ctrl-C, it tries the model."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, teller = new_model(), keras.callbacks.Callback()
    teller.async_safe = True
    teller.on_train_batch_end = lambda *_, **__: pipe.send(int(model.optimizer.iterations))
    teller.on_train_begin = lambda *_: pipe.send(BEGUN)
    calls = [lambda: train(model, workers, 10**9, checkpoint=folder, callbacks=[teller])]
    while signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        try:
            calls.pop()() if calls else signal.signal(signal.SIGINT, signal.SIG_IGN)
        except KeyboardInterrupt:  # More may follow.
            continue
    outputs = model.predict(np.ones((1, 8)), verbose=0)
    if all(np.isfinite(array).all() for array in [outputs, *model.get_weights()]):
        pipe.send(WORKS)


def saved_step(folder: pathlib.Path) -> int:
    newest = Store(folder, keep=1).newest()
    return newest.state["progress"]["step"] if newest else 0


def signal_once(folder: pathlib.Path, case: Case, is_early: bool, delay: float) -> list[str]:
    """Returns what went wrong. An early signal may meet the replay, or the compiling."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch", "kerasloop"])
    pipe, childs_end = processes.Pipe(duplex=False)
    child = processes.Process(target=train_until_signalled, args=(folder, case.workers, childs_end))
    before = saved_step(folder)
    child.start()
    childs_end.close()
    told = [pipe.recv() for _ in range(1 if is_early else 2)]
    time.sleep(delay)
    with contextlib.suppress(ProcessLookupError):
        for _ in range(case.times):
            (os.killpg if case.to_group else os.kill)(child.pid, case.number)
            time.sleep(0.001)
    deadline = time.monotonic() + 120
    with pipe, contextlib.suppress(EOFError):
        while pipe.poll(0.1) or (child.is_alive() and time.monotonic() < deadline):
            told += [pipe.recv()] if pipe.poll() else []
    child.join(max(deadline - time.monotonic(), 0))
    ending = child.exitcode
    with contextlib.suppress(ProcessLookupError):  # Workers that outlive a SIGTERM to their parent.
        os.killpg(child.pid, signal.SIGKILL)
    child.join()
    made = max([before, *(one for one in told if isinstance(one, int))])
    is_interrupt = case.number == signal.SIGINT
    faults = {
        "lost steps": saved_step(folder) < made,
        "broken models": is_interrupt and WORKS not in told,
        "wrong endings": ending != (0 if is_interrupt else -case.number),
    }
    return [fault for fault, is_found in faults.items() if is_found]


def all_well(count: int) -> dict[str, int]:
    return {"signals": count}


def survive(root: pathlib.Path, cases: list[Case]) -> dict[str, int]:
    """Returns the number of signals, and that of each kind of fault."""
    rng, found = random.Random(0), collections.Counter(all_well(len(cases)))
    for start in range(0, len(cases), SIGNALS_PER_RUN):
        folder = root / str(start)
        folder.mkdir()
        for case in cases[start : start + SIGNALS_PER_RUN]:
            is_early, delay = rng.random() < 0.15, rng.uniform(0, 0.4)
            if faults := signal_once(folder, case, is_early, delay):
                print(case, faults, flush=True)
                found.update(faults)
        steps = saved_step(folder) + 10
        train(resumed := new_model(), 0, steps, checkpoint=folder)
        train(unbroken := new_model(), 0, steps)
        if not all(map(np.array_equal, resumed.get_weights(), unbroken.get_weights())):
            found["runs with other weights"] += 1
    return dict(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=100)
    count = parser.parse_args().signals
    with tempfile.TemporaryDirectory() as directory:
        chosen = list(itertools.islice(itertools.cycle(CASES), count))
        result = survive(pathlib.Path(directory), chosen)
    print(result)
    sys.exit(result != all_well(count))
