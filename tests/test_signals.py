"""Ctrl-C, SIGTERM and SIGKILL."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import kills
import pytest
from helpers import Calls, Tape, after_step, child_environment, counting
from runs import Before, Interrupter

QUIET = {"verbose": 0, "engine": "eager"}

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
    options = {"steps_per_epoch": 2, "checkpoint": tmp_path, "max_block_steps": 1, **QUIET}
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(hanging(), callbacks=[Before(2, signal_and_dawdle)], **options)
    assert (model.trained(), woke) == ([0], [])
    assert len(list(tmp_path.glob("kerasloop-0*"))) == 1


def test_ctrl_c_without_a_checkpoint_keeps_the_history_and_skips_on_train_end():
    model, calls = Tape(), Calls()
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        model.fit_custom(
            counting(), steps_per_epoch=4, epochs=9, callbacks=[Interrupter(6), calls], verbose=0
        )
    assert (model.history.epoch, int(model.count), calls.of("train_end")) == ([0], 6, [])
    assert signal.getsignal(signal.SIGINT) is before


def test_a_handler_of_the_users_own_runs_after_the_save_and_training_goes_on(tmp_path):
    seen = []

    def handler(*_):
        seen.append((int(model.count), len(list(tmp_path.glob("kerasloop-0*")))))

    model, previous = Tape(), signal.signal(signal.SIGTERM, handler)
    try:
        stopper = Interrupter(2, number=signal.SIGTERM)
        model.fit_custom(counting(5), callbacks=[stopper], checkpoint=tmp_path, **QUIET)
    finally:
        assert signal.signal(signal.SIGTERM, previous) is handler
    assert (seen, int(model.count)) == ([(2, 1)], 5)


def test_off_the_main_thread_no_handler_is_set(tmp_path):
    seen, before = [], signal.getsignal(signal.SIGTERM)
    note = after_step(lambda _: seen.append(signal.getsignal(signal.SIGTERM)))
    options = {"callbacks": [note], "checkpoint": tmp_path, **QUIET}
    thread = threading.Thread(target=Tape().fit_custom, args=(counting(1),), kwargs=options)
    thread.start()
    thread.join()
    assert seen == [before]


def test_kills_at_random_moments_leave_a_whole_checkpoint(tmp_path):
    assert kills.survive(tmp_path, count=3) == {"kills": 3, "unreadable": 0, "same_weights": True}
