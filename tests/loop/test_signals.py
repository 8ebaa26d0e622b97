"""Ctrl-C, SIGTERM and SIGKILL."""

import asyncio
import contextlib
import itertools
import multiprocessing
import shutil
import signal
import subprocess
import sys
import threading
import time

import kills
import numpy as np
import pytest
import signals
from helpers import (
    EAGER,
    Calls,
    Crash,
    Tape,
    after_step,
    child_environment,
    counting,
    numbered,
    on_host,
    only_on,
    regression,
    saved_step,
    two_layers,
)
from runs import Before, Interrupter

CHILD = """
import sys, threading, helpers, keras
class Telling(keras.callbacks.Callback):
    async_safe = True
    def on_train_batch_end(self, batch, logs=None):
        print(batch + 1, flush=True)
model = helpers.Tape()
def batches():
    for index, batch in enumerate(helpers.counting()):
        if index == 700:
            print("waiting", flush=True)
            while not threading.Event().wait(0.05):  # A signal may just miss one wait.
                pass
        yield batch
model.fit_custom(batches(), callbacks=[Telling()], checkpoint=sys.argv[1], verbose=0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_real_signal_loses_no_step_even_while_the_source_hangs(tmp_path, number):
    command = [sys.executable, "-c", CHILD, tmp_path]
    with subprocess.Popen(
        command, env=child_environment(), stdout=subprocess.PIPE, bufsize=0
    ) as child:
        try:
            lines = list(itertools.takewhile(b"waiting\n".__ne__, child.stdout))
            child.send_signal(number)
            lines += child.communicate(timeout=60)[0].split()
            assert child.returncode == -number
        finally:
            child.kill()
    saved, model = Tape(), Tape()
    saved.load_weights(next(tmp_path.glob("kerasloop-0*/model.weights.h5")))
    assert saved.trained() == list(range(int(lines[-1])))
    model.fit_custom(counting(1000), checkpoint=tmp_path, verbose=0)
    assert model.trained() == list(range(1000))


def signalling(at, reached, number=signal.SIGINT):
    """Yields batches, and notes each that it gets to after a signal just before one."""
    for index in range(9):
        if index == at:
            signal.raise_signal(number)
        reached.append(index)
        yield numbered(index)


@pytest.mark.parametrize("engine", ["eager", "auto"])
def test_a_signal_breaks_into_a_source_and_the_steps_so_far_are_saved(tmp_path, engine):
    model, reached = Tape(), []
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(signalling(3, reached), checkpoint=tmp_path, engine=engine, verbose=0)
    assert (reached, saved_step(tmp_path)) == ([0, 1, 2], int(model.count))
    model = Tape()
    model.fit_custom(counting(9), checkpoint=tmp_path, engine=engine, verbose=0)
    assert model.trained() == list(range(9))


def test_what_a_source_gives_after_catching_the_signal_is_not_trained_on(tmp_path):
    def forgiving():
        for index in range(9):
            batch = numbered(-1)
            with contextlib.suppress(BaseException):  # As a bare `except` would.
                if index == 3:
                    signal.raise_signal(signal.SIGINT)
                batch = numbered(index)
            yield batch

    model = Tape()
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(forgiving(), checkpoint=tmp_path, max_block_steps=1, **EAGER)
    assert (model.trained(), saved_step(tmp_path)) == ([0, 1, 2], 3)


def test_after_a_signal_no_source_is_entered():
    drawn, options = [], {"steps_per_epoch": 2, "epochs": 2, **EAGER}
    stopper, batches = Interrupter(2, "on_epoch_begin"), counting(drawn=drawn)
    with pytest.raises(KeyboardInterrupt):
        Tape().fit_custom(batches, callbacks=[stopper], **options)
    assert drawn == [0, 1]
    assert next(batches)[0][0, 0] == 2


def test_a_hook_that_has_acted_for_a_step_that_never_came_counts_once(tmp_path):
    def train(batches):
        model, counter = Tape(), Before(None, None)
        model.fit_custom(batches, max_steps=9, callbacks=[counter], checkpoint=tmp_path, **EAGER)
        return model.trained(), counter.steps

    with pytest.raises(KeyboardInterrupt):
        train(signalling(3, []))
    assert (saved_step(tmp_path), train(counting())) == (3, (list(range(9)), 9))


def test_an_iterator_that_lost_a_batch_to_a_signal_does_not_resume_in_silence(tmp_path):
    def batch(index):
        if index == 3:
            signal.raise_signal(signal.SIGINT)
        return numbered(index)

    model, batches = Tape(), map(batch, itertools.count())
    options = {"steps_per_epoch": 6, "checkpoint": tmp_path, "max_block_steps": 1, **EAGER}
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(batches, **options)
    with pytest.warns(UserWarning, match="This resume is not exact"):
        model.fit_custom(batches, **options)


@only_on("tensorflow", "jax")  # On PyTorch no source is read ahead.
def test_the_batches_before_a_signal_go_to_the_next_call(monkeypatch):
    def batch(index):
        if index == 5:
            signal.raise_signal(signal.SIGINT)
        return numbered(index)

    monkeypatch.setattr(time, "perf_counter", itertools.count(step=1e-6).__next__)  # Long reads.
    model, batches = Tape(), map(batch, range(9))
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(batches, max_block_steps=2, verbose=0)
    model.fit_custom(batches, verbose=0)
    assert model.trained() == [0, 1, 2, 3, 4, 6, 7, 8]


def test_a_signal_that_the_user_handles_leaves_the_source_alone(tmp_path):
    model, previous = Tape(), signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        model.fit_custom(signalling(3, [], signal.SIGTERM), checkpoint=tmp_path, **EAGER)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert model.trained() == list(range(9))


def test_a_process_that_a_source_forks_can_be_terminated_and_training_goes_on(tmp_path):
    def batches():
        worker.start()
        worker.join()
        yield from counting(3)

    model, forking = Tape(), multiprocessing.get_context("fork")
    worker = forking.Process(target=signal.raise_signal, args=[signal.SIGTERM])
    model.fit_custom(batches(), checkpoint=tmp_path, **EAGER)
    assert (worker.exitcode, model.trained()) == (-signal.SIGTERM, [0, 1, 2])


def test_an_event_loop_hears_once_of_a_signal_that_was_held(tmp_path):
    async def main():
        heard = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGUSR1):
            asyncio.get_running_loop().add_signal_handler(number, heard.put_nowait, number)
        sender = after_step(lambda batch: batch == 1 and signal.raise_signal(signal.SIGTERM))
        Tape().fit_custom(counting(3), callbacks=[sender], checkpoint=tmp_path, **EAGER)
        signal.raise_signal(signal.SIGUSR1)
        return [await heard.get(), await heard.get()]

    assert asyncio.run(main()) == [signal.SIGTERM, signal.SIGUSR1]


def test_ctrl_c_without_a_checkpoint_keeps_the_history_and_skips_on_train_end():
    model, calls = Tape(), Calls()
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(
            counting(), steps_per_epoch=4, epochs=9, callbacks=[Interrupter(6), calls], verbose=0
        )
    assert (model.history.epoch, int(model.count), calls.of("train_end")) == ([0], 6, [])
    assert signal.getsignal(signal.SIGINT) is before


def test_ctrl_c_many_times_in_a_row_still_saves(tmp_path, clock):
    hook = after_step(lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(5)])
    with pytest.raises(KeyboardInterrupt):
        Tape().fit_custom(counting(3), callbacks=[hook], checkpoint=tmp_path, **EAGER)
    assert saved_step(tmp_path) == 1


def test_it_also_waits_for_a_save_that_takes_seconds(tmp_path, clock):
    def save_slowly(store):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
            clock.sleep(1)
        Tape.save_own_variables(model, store)

    model = Tape()
    vars(model)["save_own_variables"] = save_slowly
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(counting(3), callbacks=[Interrupter(1)], checkpoint=tmp_path, **EAGER)
    assert saved_step(tmp_path) == 1


def test_a_second_ctrl_c_breaks_into_a_hook_that_is_stuck(tmp_path, clock):
    def stuck(batch):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        clock.sleep(1)
        threading.Event().wait()

    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        Tape().fit_custom(counting(3), callbacks=[after_step(stuck)], checkpoint=tmp_path, **EAGER)
    assert (saved_step(tmp_path), signal.getsignal(signal.SIGINT)) == (None, before)


@only_on("jax")
def test_no_ctrl_c_comes_between_donating_the_weights_and_assigning_them(clock, monkeypatch):
    def assign(variable, name, value):
        if is_armed and variable is kernel:
            is_armed.clear()
            for _ in range(3):
                signal.raise_signal(signal.SIGINT)
                clock.sleep(1)
        object.__setattr__(variable, name, value)

    model, is_armed = two_layers(), []
    kernel = model.weights[0]
    monkeypatch.setattr(type(kernel), "__setattr__", assign)
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(*regression(), 4, callbacks=[after_step(is_armed.append)], verbose=0)
    assert int(model.optimizer.iterations) == 2
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.parametrize("in_source", [False, True])
def test_a_save_that_fails_after_a_signal_is_shown(tmp_path, capsys, in_source):
    def spoil(index):
        if index == 2:
            shutil.rmtree(tmp_path / "run")
            signal.raise_signal(signal.SIGINT)

    batches = ((in_source and spoil(index)) or numbered(index) for index in range(9))
    callbacks = [] if in_source else [after_step(spoil)]
    with pytest.raises(KeyboardInterrupt):
        Tape().fit_custom(batches, callbacks=callbacks, checkpoint=tmp_path / "run", **EAGER)
    assert "FileNotFoundError" in capsys.readouterr().err


def test_the_error_of_a_dead_worker_waits_for_the_next_read(tmp_path):
    def complain(*_):
        raise Crash

    def batches():  # As a torch loader does, when it starts its workers.
        signal.signal(signal.SIGCHLD, complain)
        yield from counting()

    hook = after_step(lambda batch: batch == 2 and signal.raise_signal(signal.SIGCHLD))
    previous = signal.getsignal(signal.SIGCHLD)
    try:
        with pytest.raises(Crash, match="reading batch 3"):
            Tape().fit_custom(batches(), callbacks=[hook, Calls()], checkpoint=tmp_path, **EAGER)
    finally:
        assert signal.signal(signal.SIGCHLD, previous) is complain
    assert saved_step(tmp_path) == 3


@pytest.mark.slow
def test_sigterm_to_the_group_of_a_loader_with_workers_loses_nothing(tmp_path):
    pytest.importorskip("torch")
    case = signals.Case(signal.SIGTERM, to_group=True, workers=2, times=1)
    assert signals.survive(tmp_path, [case]) == signals.all_well(1)


def test_a_handler_of_the_users_own_runs_after_the_save_and_training_goes_on(tmp_path):
    seen = []

    def handler(*_):
        seen.append((int(model.count), len(list(tmp_path.glob("kerasloop-0*")))))

    model, previous = Tape(), signal.signal(signal.SIGTERM, handler)
    try:
        stopper = Interrupter(2, number=signal.SIGTERM)
        model.fit_custom(counting(5), callbacks=[stopper], checkpoint=tmp_path, **EAGER)
    finally:
        assert signal.signal(signal.SIGTERM, previous) is handler
    assert (seen, int(model.count)) == ([(2, 1)], 5)


@on_host
def test_off_the_main_thread_no_handler_is_set(tmp_path):
    seen, before = [], signal.getsignal(signal.SIGTERM)
    note = after_step(lambda _: seen.append(signal.getsignal(signal.SIGTERM)))
    options = {"callbacks": [note], "checkpoint": tmp_path, **EAGER}
    thread = threading.Thread(target=Tape().fit_custom, args=(counting(1),), kwargs=options)
    thread.start()
    thread.join()
    assert seen == [before]


@pytest.mark.slow
def test_kills_at_random_moments_leave_a_whole_checkpoint(tmp_path):
    assert kills.survive(tmp_path, count=3) == {"kills": 3, "unreadable": 0, "same_weights": True}
