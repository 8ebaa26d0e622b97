"""Which steps a callback's batch hooks see, and where they cut a block."""

import threading
from importlib.util import find_spec

import numpy as np
from helpers import (
    SlowTape,
    Tape,
    after_step,
    assert_close,
    counting,
    regression,
    two_layers,
    values,
)
from keras import callbacks as builtin

import kerasloop

X, Y = regression()


def test_a_batch_hook_sees_each_step_and_acts_at_once():
    model, seen = two_layers(), []

    def act(batch):
        seen.append((int(model.optimizer.iterations), values(model.weights)))
        model.optimizer.learning_rate = 0.01 * (batch < 2)
        model.stop_training = batch == 4

    history = model.fit_custom(X, Y, 2, epochs=3, callbacks=[after_step(act)], verbose=0)
    assert ([steps for steps, _ in seen], history.epoch) == ([1, 2, 3, 4, 5], [0])
    assert_close(seen[4][1], seen[2][1], tolerance=0)
    assert not np.array_equal(seen[2][1][0], seen[1][1][0])


class Late(builtin.Callback):
    """Notes where blocks end, without cutting any."""

    async_safe = True

    def __init__(self):
        super().__init__()
        self.losses, self.block_ends = [], set()

    def on_train_batch_end(self, batch, logs=None):
        assert threading.current_thread() is threading.main_thread()
        self.losses.append((batch, logs["loss"]))
        self.block_ends.add(int(self.model.count))


def test_async_safe_hooks_get_every_step_and_idle_builtin_hooks_cut_no_block(tmp_path):
    late = Late()
    callbacks = [
        builtin.ModelCheckpoint(tmp_path / "model.weights.h5", save_weights_only=True),
        builtin.BackupAndRestore(tmp_path / "backup"),
        *([builtin.TensorBoard(tmp_path, write_graph=False)] if find_spec("tensorflow") else []),
        builtin.TerminateOnNaN(),
        builtin.EarlyStopping("loss"),
        kerasloop.callbacks.ForOptimizer("default", builtin.ReduceLROnPlateau("loss")),
        late,
    ]
    Tape().fit_custom(
        np.arange(1000.0)[:, None], batch_size=1, shuffle=False, callbacks=callbacks, verbose=0
    )
    assert late.losses == [(step, step) for step in range(1000)]
    assert len(late.block_ends) < 200


def test_slow_steps_make_short_blocks():
    """A busy machine only makes them shorter."""
    late = Late()
    SlowTape().fit_custom(np.ones((120, 1)), batch_size=1, callbacks=[late], verbose=0)
    assert max(np.diff([0, *sorted(late.block_ends)])) <= 51  # Half a second of 10 ms steps.


def test_a_subclass_of_a_builtin_callback_keeps_its_own_batch_hook(tmp_path):
    seen = []

    class Own(builtin.ModelCheckpoint):
        def on_train_batch_end(self, batch, logs=None):
            seen.append(int(self.model.count))

    saver = Own(tmp_path / "a.weights.h5", save_weights_only=True)
    Tape().fit_custom(counting(30), callbacks=[saver], verbose=0)
    assert seen == list(range(1, 31))
