"""What the user sees, in a pipe and on the screen of a terminal."""

import fcntl
import os
import pty
import re
import struct
import sys
import termios
import threading
import types

import numpy as np
import pytest
from helpers import Tape, after_step, constant_model, counting, in_new_process, targets

SETS = {"a": targets(1), "b": targets(2), "c": targets(3)}
LINE = (
    r"Epoch \d/3 - 100 steps - \d+\.\ds - loss: 4.0000 - "
    "val_a_loss: 1.0000 - val_b_loss: 4.0000 - val_c_loss: 9.0000"
)


def train(verbose):
    data = targets(2, rows=100)
    constant_model().fit_custom(
        *data, batch_size=1, epochs=3, validation_data=SETS, verbose=verbose
    )


@pytest.mark.parametrize("verbose", ["auto", 0, 2])
def test_a_pipe_gets_one_plain_line_an_epoch(capsys, verbose):
    train(verbose)
    captured = capsys.readouterr()
    assert re.fullmatch(f"({LINE}\n){{3}}" if verbose else "", captured.out)
    assert captured.err == ""


@pytest.mark.parametrize("verbose", ["auto", 0, 2])
def test_a_pipe_gets_a_line_a_minute_of_a_long_epoch(capsys, clock, verbose):
    slow = [after_step(lambda _: clock.sleep(25))]
    constant_model().fit_custom(*targets(2, rows=7), 1, 2, verbose, slow, engine="eager")
    told = re.findall("Epoch (.)/2 - step (.)/7 - loss: 4.0000\n", capsys.readouterr().out)
    assert told == [(epoch, step) for epoch in "12" for step in "36"] * (verbose == "auto")


def on_terminal(action, columns):
    """Returns all that was written, and the lines that are left on the screen."""
    controller, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    chunks = []

    def read():
        while not b"".join(chunks).endswith(b"\0"):
            chunks.append(os.read(controller, 4096))

    reader = threading.Thread(target=read)
    reader.start()
    with open(device, "w", encoding="utf-8") as terminal, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        patch.setattr(sys, "stderr", terminal)
        patch.setenv("COLUMNS", str(columns))
        try:
            action()
        finally:
            print("\0", end="", file=terminal, flush=True)
            reader.join()
        assert sys.stdout is sys.stderr is terminal
    os.close(controller)
    written, screen = b"".join(chunks).decode()[:-1], []
    for line in written.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        screen.append(shown.rstrip())
    return written, screen


@pytest.mark.slow
@pytest.mark.parametrize("columns", [40, 120])
def test_a_terminal_shows_a_bar_that_fits_and_keeps_only_the_lines(columns):
    written, screen = on_terminal(lambda: train(1), columns)
    bars = [part for part in re.split("[\r\n]", written) if " left" in part]
    assert bars
    assert max(map(len, bars)) <= columns
    assert columns == 40 or "loss: " in bars[0]
    assert re.fullmatch(f"({LINE}\n){{3}}", "\n".join(screen).replace("\n - ", " - "))
    assert max(map(len, screen)) < columns
    assert " left" not in on_terminal(lambda: train(2), columns)[0]


def test_an_unknown_length_shows_a_count_and_what_a_hook_prints_is_not_garbled(clock):
    def talk(batch):
        clock.sleep(1)  # Long enough for the bar to be drawn again.
        if batch == 1:
            print("half ", end="")
        elif batch == 2:
            print("and half")
        elif batch == 3:
            print("an error", file=sys.stderr)

    def action():
        Tape().fit_custom(counting(5), callbacks=[after_step(talk)], engine="eager")

    written, screen = on_terminal(action, 80)
    assert re.search(r"Epoch 1/1 step 3, \d\d:\d\d, .*step.*loss: 2.0000", written)
    assert screen[:2] == ["half and half", "an error"]
    assert screen[2].startswith("Epoch 1/1 - 5 steps - ")
    assert screen[3:] == [""]


def test_a_stdout_needs_only_write_and_flush(monkeypatch):
    written = []
    stdout = types.SimpleNamespace(write=written.append, flush=lambda: None)
    monkeypatch.setattr(sys, "stdout", stdout)
    train("auto")
    assert re.fullmatch(f"({LINE}\n){{3}}", "".join(written))


def show_terminal():
    print(on_terminal(lambda: train(1), 120)[0])


@pytest.mark.slow
def test_tqdms_variable_turns_off_the_bar_and_leaves_the_lines():
    assert re.fullmatch(f"({LINE}\n){{3}}\n", in_new_process(show_terminal, TQDM_DISABLE="1"))


def test_logs_of_several_numbers_are_shown(capsys):
    class Logging(Tape):
        def step(self, data):
            many = np.arange(12.0).reshape(3, 4)
            return {"f1": np.array([0.5, 0.25]), "many": many, "word": "text"}

    Logging().fit_custom(counting(1), engine="eager")
    assert capsys.readouterr().out.endswith("f1: [0.5000 0.2500] - many: 5.5000 (mean of 12)\n")
