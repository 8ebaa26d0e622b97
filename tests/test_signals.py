"""Ctrl-C, SIGTERM and SIGKILL."""

import asyncio
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import kills
import pytest
from helpers import EAGER, Calls, Tape, after_step, child_environment, counting
from runs import Before, Interrupter

pytestmark = pytest.mark.slow

CHILD = """
import sys, time, helpers, keras
class Telling(keras.callbacks.Callback):
    async_safe = True
    def on_train_batch_end(self, batch, logs=None):
        print(batch + 1, flush=True)
model = helpers.Tape()
def batches():
    for index, batch in enumerate(helpers.counting()):
        if index == 700:
            print("waiting", flush=True)
            time.sleep(300)
        yield batch
model.fit_custom(batches(), callbacks=[Telling()], checkpoint=sys.argv[1], verbose=0)
"""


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


def test_a_signal_breaks_into_a_source_that_begins_to_hang_only_later(tmp_path):
    def signal_and_dawdle():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.8)

    def hanging():
        yield from counting(1)
        time.sleep(60)
        woke.append(True)

    model, woke = Tape(), []
    options = {"steps_per_epoch": 2, "checkpoint": tmp_path, "max_block_steps": 1, **EAGER}
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(hanging(), callbacks=[Before(2, signal_and_dawdle)], **options)
    assert (model.trained(), woke) == ([0], [])
    assert len(list(tmp_path.glob("kerasloop-0*"))) == 1


def test_a_signal_that_does_not_wake_the_main_thread_still_breaks_into_a_source(tmp_path):
    def hanging():
        yield from counting(1)
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        time.sleep(20)
        woke.append(True)

    model, woke = Tape(), []
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(hanging(), checkpoint=tmp_path, max_block_steps=1, **EAGER)
    assert (model.trained(), woke) == ([0], [])
    assert len(list(tmp_path.glob("kerasloop-0*"))) == 1


def test_a_source_that_dies_of_the_same_signal_loses_no_step(tmp_path):
    def dying():
        yield from counting(2)
        time.sleep(0.2)
        signal.raise_signal(signal.SIGINT)
        raise BrokenPipeError

    model = Tape()
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(dying(), checkpoint=tmp_path, max_block_steps=1, **EAGER)
    saved = Tape()
    saved.load_weights(next(tmp_path.glob("kerasloop-0*/model.weights.h5")))
    assert saved.trained() == model.trained() == [0, 1]


def test_a_source_can_terminate_a_process_that_it_forked_and_training_goes_on(tmp_path):
    forking = multiprocessing.get_context("fork")
    ready = forking.Event()
    helper = forking.Process(target=lambda: (ready.set(), time.sleep(20)), daemon=True)

    def batches():
        helper.start()
        ready.wait()
        helper.terminate()
        helper.join(10)
        helper.kill()
        time.sleep(1.5)  # Long enough to be broken into, were the signal taken for the run's own.
        yield from counting(3)

    model = Tape()
    model.fit_custom(batches(), checkpoint=tmp_path, **EAGER)
    assert (helper.exitcode, model.trained()) == (-signal.SIGTERM, [0, 1, 2])


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_an_event_loop_hears_once_of_each_signal_during_a_run_and_after(tmp_path, number):
    async def main():
        asyncio.get_running_loop().add_signal_handler(number, heard.append, number)
        sender = Interrupter(2, number=number)
        Tape().fit_custom(counting(3), callbacks=[sender], checkpoint=tmp_path, **EAGER)
        signal.raise_signal(number)
        await asyncio.sleep(0.1)

    heard = []
    asyncio.run(main())
    assert heard == [number, number]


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


def test_kills_at_random_moments_leave_a_whole_checkpoint(tmp_path):
    assert kills.survive(tmp_path, count=3) == {"kills": 3, "unreadable": 0, "same_weights": True}
