"""What becomes of the files of callbacks at a resume."""

import csv

import keras
import pytest
from helpers import (
    EAGER,
    Kill,
    constant_model,
    disk_full_at,
    in_new_process,
    needs_keras,
    raising,
    regression,
    saved_steps,
    targets,
    two_layers,
)
from keras.src.utils import file_utils

from kerasloop import Checkpoint

builtin = keras.callbacks
X, Y = regression(12)


def logged(folder, name, target, epochs, *callbacks, append=True, **options):
    """Returns the epoch and the loss of each row in the shared file."""
    logger = builtin.CSVLogger(folder / "log.csv", append=append)
    options |= {"callbacks": [logger, *callbacks], "checkpoint": folder / name, **EAGER}
    constant_model().fit_custom(*targets(target), epochs=epochs, **options)
    with open(folder / "log.csv", newline="") as file:
        return [(int(row["epoch"]), float(row["loss"])) for row in csv.DictReader(file)]


@pytest.mark.parametrize("append", [True, False])
@pytest.mark.parametrize("other", [1, 3])  # With 1, the rows of both runs are alike.
def test_a_resume_removes_no_row_of_another_run(tmp_path, append, other):
    logged(tmp_path, "a", 1, 2, append=append)
    both = logged(tmp_path, "b", other, 5)
    assert len(both) == 7
    assert logged(tmp_path, "a", 1, 2, append=append) == both
    assert logged(tmp_path, "a", 1, 3, append=append) == [*both, (2, 1)]


def test_a_resume_removes_its_own_unsaved_row_and_not_a_like_one_of_the_next_phase(tmp_path):
    with pytest.raises(Kill):
        logged(tmp_path, "a", 1, 3, raising(Kill, 3, "on_epoch_end"))
    sets = {"validation_data": targets(0)}
    assert len(logged(tmp_path, "b", 2, 4, initial_epoch=2, **sets)) == 5
    assert logged(tmp_path, "a", 1, 3) == [(0, 1), (1, 1), (2, 4), (3, 4), (2, 1)]


@pytest.mark.parametrize("append", [True, False])
def test_a_lost_file_gets_its_rows_back(tmp_path, append):
    logged(tmp_path, "a", 1, 2, append=append)
    text = (tmp_path / "log.csv").read_bytes()
    (tmp_path / "log.csv").unlink()
    logged(tmp_path, "a", 1, 2, append=append)
    assert (tmp_path / "log.csv").read_bytes() == text


@pytest.mark.parametrize("cut", [1, 5, 9])
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_row_that_a_kill_has_torn_is_written_once(tmp_path, cut, is_saved):
    with pytest.raises(Kill):
        logged(tmp_path, "a", 3, 4, raising(Kill, *[(2, "on_epoch_end"), (3,)][is_saved]))
    (tmp_path / "log.csv").write_bytes((tmp_path / "log.csv").read_bytes()[:-cut])
    assert logged(tmp_path, "a", 3, 4) == [(epoch, 9) for epoch in range(4)]


def test_the_last_row_of_another_writer_needs_no_line_end(tmp_path):
    (tmp_path / "log.csv").write_text("epoch,loss\n7,0.5")
    assert logged(tmp_path, "a", 1, 1) == [(7, 0.5), (0, 1)]


def test_a_full_disk_leaves_the_old_rows_when_a_column_is_added(tmp_path):
    text = "epoch,old\n" + "".join(f"{epoch},0.5\n" for epoch in range(1000))
    (path := tmp_path / "log.csv").write_text(text)
    model, logger = constant_model(), builtin.CSVLogger(path, append=True)
    with disk_full_at(2048):
        model.fit_custom(*targets(1), callbacks=[logger], **EAGER)
    assert (path.read_text(), list(tmp_path.iterdir())) == (text, [path])


def test_and_the_model_that_was_saved_before(tmp_path):
    model, saver = two_layers(), builtin.ModelCheckpoint(path := tmp_path / "model.keras")
    model.fit_custom(X, Y, callbacks=[saver], **EAGER)
    with disk_full_at(2048):
        model.fit_custom(X, Y, callbacks=[saver], **EAGER)
    assert (saved_steps(path), list(tmp_path.iterdir())) == (1, [path])


def test_a_name_that_is_not_ascii_resumes_where_files_are_not_utf_8(tmp_path, monkeypatch):
    def windows_open(path, mode):
        return open(path, mode, encoding=None if "b" in mode else "cp1252")

    monkeypatch.setattr(file_utils, "open", windows_open, raising=False)
    files = []
    for folder, calls in [(tmp_path / "resumed", (1, 3)), (tmp_path / "unbroken", (3,))]:
        for epochs in calls:
            logger = builtin.CSVLogger(folder / "log.csv")
            options = {"validation_data": {"été": targets(2)}, "checkpoint": folder, **EAGER}
            constant_model().fit_custom(*targets(1), epochs=epochs, callbacks=[logger], **options)
        files.append((folder / "log.csv").read_bytes())
    assert files[0] == files[1]
    assert b"val_\xe9t\xe9_loss" in files[0]


def resume_with_orbax(root):
    """Is killed before its first save and after another, each time with Orbax further on."""

    def train(*callbacks):
        saver = builtin.OrbaxCheckpoint(f"{root}/orbax", save_freq=3, save_on_background=False)
        options = {"callbacks": [saver, *callbacks], "checkpoint": Checkpoint(f"{root}/run")}
        two_layers().fit_custom(X, Y, 1, 2, **options, **EAGER)
        return saver.checkpointer.latest.step

    for at in (4, 19, 4):
        with pytest.raises(Kill):
            train(raising(Kill, at))
    print(train())


@pytest.mark.slow
@needs_keras("3.14")
def test_orbax_goes_on_after_a_crash(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    # In a process of its own, since Orbax leaves threads behind.
    assert in_new_process(resume_with_orbax, tmp_path).split()[-1] == "24"
