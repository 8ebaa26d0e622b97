"""Ctrl-C, SIGTERM and SIGKILL."""

import asyncio
import contextlib
import itertools
import multiprocessing
import signal
import subprocess
import sys
import threading
import time

import kills
import pytest
from helpers import (
    EAGER,
    Calls,
    Tape,
    after_step,
    child_environment,
    counting,
    numbered,
    saved_step,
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


def test_a_step_for_which_a_hook_has_acted_is_made_before_the_save(tmp_path):
    model, counter = Tape(), Before(None, None)
    options = {"callbacks": [counter], "checkpoint": tmp_path, "max_block_steps": 1, **EAGER}
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(signalling(3, []), max_steps=9, **options)
    assert counter.steps == int(model.count) == saved_step(tmp_path) == 4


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


def test_a_second_ctrl_c_in_a_source_waits_for_no_batch_that_was_read():
    def stubborn():
        yield from counting(5)
        steps.append(int(model.count))
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGINT)

    model, steps = Tape(), []
    with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "perf_counter", itertools.count(step=1e-6).__next__)  # Long reads.
        model.fit_custom(stubborn(), **EAGER)
    assert steps == [int(model.count)] == [1]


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


def test_a_second_ctrl_c_does_not_wait_and_saves_nothing(tmp_path):
    def twice(batch):
        for count in (1, 2):
            signal.raise_signal(signal.SIGINT)
            survived.append(count)

    survived, before = [], signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        Tape().fit_custom(counting(3), callbacks=[after_step(twice)], checkpoint=tmp_path, **EAGER)
    assert (survived, list(tmp_path.glob("kerasloop-0*"))) == ([1], [])
    assert signal.getsignal(signal.SIGINT) is before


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
