"""Checkpoints on the disk: damage, refusals, locks, and folders of all kinds."""

import errno
import fcntl
import json
import multiprocessing
import os
import shutil

import keras
import numpy as np
import pytest
from helpers import (
    FIT_ENGINES,
    Tape,
    after_step,
    assert_close,
    batches_of,
    counting,
    disk_full_at,
    regression,
    run_python,
    saves,
    two_layers,
    user_warnings,
    values,
)

import kerasloop
from kerasloop import Checkpoint

X, Y = regression(8)
FILES = ["manifest.json", "model.weights.h5", "state.bin", "state.json"]


def train(folder, epochs, **options):
    model = Tape()
    model.fit_custom(
        counting(),
        steps_per_epoch=2,
        epochs=epochs,
        checkpoint=folder,
        engine="eager",
        verbose=0,
        **options,
    )
    return model


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-3])


@pytest.mark.parametrize("damage", [flip, truncate, lambda path: path.unlink()])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_checkpoint_is_skipped_and_all_damaged_is_an_error(tmp_path, name, damage):
    train(tmp_path, 2)
    damage(saves(tmp_path)[-1] / name)
    steps = []
    with user_warnings() as warned:
        model = train(tmp_path, 3, callbacks=[after_step(steps.append)])
    assert (model.trained(), len(steps), len(warned)) == (list(range(6)), 4, 1)
    assert "damaged" in warned[0]
    for folder in saves(tmp_path):
        damage(folder / name)
    with pytest.raises(ValueError, match="Every checkpoint is damaged"):
        train(tmp_path, 4)
    assert len(saves(tmp_path)) == 2


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    train(tmp_path, 2)
    manifest = saves(tmp_path)[-1] / "manifest.json"
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match=r"format version 99.* Upgrade kerasloop"):
        train(tmp_path, 3)
    assert manifest.exists()


@pytest.mark.parametrize("room", [4096, 4 << 20])  # Too little for the weights, or for the rest.
def test_a_failed_write_leaves_the_last_checkpoint_whole(tmp_path, room):
    class Large(keras.callbacks.Callback):
        def state_dict(self):
            return np.zeros(1 << 20)

        def load_state_dict(self, state):
            raise AssertionError("No save with this callback succeeds.")

    folder = Checkpoint(tmp_path, keep=1)
    train(folder, 1)
    with disk_full_at(room, "earlier saves are whole"):
        train(folder, 2, callbacks=[Large()])
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "kerasloop-00000001",
        "kerasloop.lock",
    ]
    assert train(folder, 2).trained() == [0, 1, 2, 3]


def test_only_the_newest_are_kept_and_only_our_own_files_are_deleted(tmp_path):
    folder = tmp_path / "a [run] {é}?"
    train(Checkpoint(folder, keep=3), 1)
    theirs = [folder / "kerasloop-notes", folder / "checkpoint-1", saves(folder)[0] / "notes"]
    for path in theirs:
        path.write_text("mine")
    shutil.copytree(
        saves(folder)[0], folder / "kerasloop-partial", ignore=shutil.ignore_patterns("notes")
    )
    train(Checkpoint(folder, keep=3), 6)
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    whole = [path for path in saves(folder) if sorted(p.name for p in path.iterdir()) == FILES]
    assert [path.name[-1] for path in whole] == ["4", "5", "6"]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(RuntimeError, match="Another run is using"):
        train(tmp_path, 1, callbacks=[after_step(lambda _: train(tmp_path, 1))])
    assert train(tmp_path, 1).trained() == [0, 1]


def is_locked(folder):
    """Asks from another process, with nothing of kerasloop's."""
    script = "import fcntl, sys; fcntl.flock(open(sys.argv[1]), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    try:
        run_python("-c", script, folder / "kerasloop.lock")
    except AssertionError as error:
        return "BlockingIOError" in str(error)
    return False


@pytest.mark.slow
def test_the_lock_holds_when_a_callback_copies_the_folder(tmp_path):
    def copy(*_):
        shutil.copytree(tmp_path / "run", tmp_path / "copy", dirs_exist_ok=True)
        seen.append(is_locked(tmp_path / "run"))

    seen = []
    train(tmp_path / "run", 2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=copy)])
    assert (seen, is_locked(tmp_path / "run")) == ([True, True], False)
    assert train(tmp_path / "copy", 2).trained() == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_forked_worker_neither_drops_the_lock_nor_keeps_it(tmp_path):
    def has_the_lock_open():
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        os._exit(str(tmp_path / "kerasloop.lock") in links)

    def fork(*_):
        worker = multiprocessing.get_context("fork").Process(target=has_the_lock_open)
        worker.start()
        worker.join()
        seen.append((worker.exitcode, is_locked(tmp_path)))

    seen = []
    train(tmp_path, 1, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=fork)])
    assert seen == [(0, True)]


def lacking(monkeypatch, number, module, *calls):
    """Stands in for a file system that does not have these calls."""

    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    for call in calls:
        monkeypatch.setattr(module, call, refuse)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_folder_without_locks_warns_trains_and_resumes(tmp_path, monkeypatch, number):
    lacking(monkeypatch, number, fcntl, "flock", "lockf")
    for epochs in (1, 3):
        steps = []
        with user_warnings() as warned:
            model = train(tmp_path, epochs, callbacks=[after_step(steps.append)])
        assert ["cannot be locked" in text for text in warned] == [True]
    assert (model.trained(), len(steps)) == (list(range(6)), 4)


def test_a_folder_that_cannot_rename_link_or_sync_trains_and_resumes(tmp_path, monkeypatch):
    lacking(monkeypatch, errno.EOPNOTSUPP, os, "rename", "replace", "link", "symlink", "fsync")
    steps = []
    with user_warnings() as warned:
        train(tmp_path, 2)
        model = train(tmp_path, 4, callbacks=[after_step(steps.append)])
    assert (model.trained(), len(steps), warned) == (list(range(8)), 4, [])
    assert len(saves(tmp_path)) == 2


@pytest.mark.parametrize("left", [[], ["unfinished"], ["unfinished", *FILES[1:]]])
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_save_that_was_cut_short_is_no_damage_even_if_it_was_the_first(tmp_path, left, epochs):
    train(tmp_path, epochs)
    cut = saves(tmp_path)[-1]
    (cut / "unfinished").touch()
    for path in [path for path in cut.iterdir() if path.name not in left]:
        path.unlink()
    steps = []
    with user_warnings() as warned:
        model = train(tmp_path, epochs, callbacks=[after_step(steps.append)])
    assert (model.trained(), len(steps), warned) == (list(range(2 * epochs)), 2, [])
    assert (cut.exists(), len(saves(tmp_path))) == (False, epochs)


@pytest.mark.parametrize("name", ["kerasloop-00000001", "kerasloop-partial"])
def test_deleting_follows_no_link(tmp_path, name):
    train(tmp_path / "theirs", 1)
    (theirs,) = saves(tmp_path / "theirs")
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / name).symlink_to(theirs)
    assert train(Checkpoint(tmp_path / "ours", keep=1), 3).trained() == list(range(6))
    assert sorted(path.name for path in theirs.iterdir()) == FILES


def wider():
    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]))
    model.compile("adam", "mse")
    return model


def frozen():
    model = two_layers(optimizer="adam", seed=1)
    model.layers[0].trainable = False
    return model


@pytest.mark.parametrize("engine", FIT_ENGINES)
@pytest.mark.parametrize(
    ("make", "changes", "name"),
    [
        (wider, {}, "model's weights"),
        (lambda: two_layers(optimizer="rmsprop", seed=1), {}, "optimizers: .*Adam.*RMSprop"),
        (frozen, {}, "frozen weights"),
        (None, {"x": X[:7], "y": Y[:7]}, "data length: that was 8 and is now 7"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_before_any_change(
    tmp_path, make, changes, name, engine
):
    log = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    options = {
        "x": X,
        "y": Y,
        "batch_size": 4,
        "checkpoint": tmp_path,
        "callbacks": [log],
        "verbose": 0,
    }
    two_layers(optimizer="adam").fit_custom(**options, engine="eager")
    model = make() if make else two_layers(optimizer="adam", seed=1)
    before, text = values(model.weights), (tmp_path / "log.csv").read_text()
    with pytest.raises(ValueError, match=f"another run. It differs in the {name}"):
        model.fit_custom(**options | changes, epochs=2, engine=engine)
    assert_close(values(model.weights), before, tolerance=0)
    assert ((tmp_path / "log.csv").read_text(), int(model.optimizer.iterations)) == (text, 0)


def test_a_stream_of_another_batch_size_is_refused(tmp_path):
    options = {"checkpoint": tmp_path, "verbose": 0, "engine": "eager"}
    Tape().fit_custom(lambda: batches_of(X, Y, 4), **options)
    with pytest.raises(ValueError, match="batch size: that was 4 and is now 2"):
        Tape().fit_custom(lambda: batches_of(X, Y, 2), epochs=2, **options)


def test_the_weights_file_is_one_that_keras_reads(tmp_path):
    model, plain = two_layers(), two_layers(mixed=False, seed=1)
    model.fit_custom(X, Y, checkpoint=tmp_path, verbose=0, engine="eager")
    plain.load_weights(saves(tmp_path)[-1] / "model.weights.h5")
    assert_close(plain, model, tolerance=0)
