"""`record_steps`, beside loops that are written by hand."""

import collections
import contextlib

import keras
import native
import numpy as np
import pytest
import runs
from adversarial import small, wgan
from helpers import (
    AUTO_ENGINE,
    BACKEND,
    BLOCKWISE,
    EAGER,
    ENGINES,
    PLAIN_ENGINE,
    Crash,
    Kill,
    Tape,
    assert_close,
    batches_of,
    counting,
    needs_keras,
    only_on,
    raising,
    regression,
    saves,
    scalars,
    two_layers,
    values,
)
from keras import layers, ops
from keras.optimizers import SGD, Adam, LossScaleOptimizer, schedules

import kerasloop
from kerasloop import Update
from kerasloop.checkpoint.parts import CHUNK_STEPS

X, Y = regression(22)  # Ends on a short batch.
FIT = {"batch_size": 4, "shuffle": False, "verbose": 0}


def norm(gradients):
    dense = [
        native.library.convert_to_tensor(g) if hasattr(g, "dense_shape") else g for g in gradients
    ]
    return np.sqrt(sum(np.sum(g.astype(float) ** 2) for g in values(dense)))


def descend(optimizer, loss, part):
    """Applies the optimizer once, and returns what should be recorded."""
    found, gradients = native.value_and_gradients(lambda: {0: loss()}, 0, part.trainable_weights)
    row = {"loss": values([found[0]])[0], "learning_rate": values([optimizer.learning_rate])[0] + 0}
    of = dict(zip(map(id, part.trainable_weights), gradients, strict=True))
    row["gradient_norm"] = norm(gradients)
    for layer in filter(lambda layer: layer.weights, getattr(part, "layers", [part])):
        row[f"gradient_norm/{layer.name}"] = norm([of[id(weight)] for weight in layer.weights])
    optimizer.apply(gradients, part.trainable_weights)
    return row


def mean_square(model, x, y):
    return lambda: ops.mean((model(ops.array(x)) - ops.array(y)) ** 2)


def columns(rows):
    return {key: np.array([row.get(key, np.nan) for row in rows]) for key in rows[0]}


def by_hand(model, optimizer, x=X, y=Y):
    return columns([descend(optimizer, mean_square(model, *b), model) for b in batches_of(x, y)])


def named(name, rows):
    """Returns the mean of one update's repeats, under its keys."""
    keys = {"loss": f"{name}_loss"} | {k: f"{k}_{name}" for k in ("learning_rate", "gradient_norm")}
    return {keys.get(key, key): np.mean([row[key] for row in rows]) for key in rows[0]}


def decaying(**options):
    return Adam(schedules.ExponentialDecay(0.05, 2, 0.5), **options)


OPTIONS = {
    "clipping": {"global_clipnorm": 0.1, "weight_decay": 0.1},
    "accumulation": {"gradient_accumulation_steps": 2, "clipvalue": 0.1},
}


@pytest.mark.parametrize(
    ("engine", "options", "scaling"),
    [
        *((engine, "clipping", None) for engine in ENGINES),
        (AUTO_ENGINE, "accumulation", "fixed"),
        (AUTO_ENGINE, "clipping", "dynamic"),
    ],
)
def test_one_optimizer(engine, options, scaling):
    def train(**more):
        optimizer = decaying(**OPTIONS[options], loss_scale_factor={"fixed": 64}.get(scaling))
        if scaling == "dynamic":  # So large that a scaled gradient's square would overflow.
            optimizer = LossScaleOptimizer(optimizer, 2.0**100, dynamic_growth_steps=2)
        model = two_layers(optimizer=optimizer, metrics=["mae"])
        return model, model.fit_custom(X[:20], Y[:20], engine=engine, **FIT, **more)

    (model, history), (plain, plain_history) = train(record_steps="layers"), train()
    expected = by_hand(two_layers(), decaying(**OPTIONS[options]), X[:20], Y[:20])
    assert_close(history.steps, expected)
    assert_close([model, history], [plain, plain_history], tolerance=0)
    assert plain_history.steps == {}


def test_each_call_records_what_it_is_asked_to_and_a_callback_sees_it_so_far():
    model, lengths = two_layers(optimizer=SGD(0.1)), []
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, _: 0.1 / 2**epoch)
    watcher = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: lengths.append(len(model.history.steps["loss"]))
    )
    model.fit_custom(X, Y, **FIT)
    history = model.fit_custom(
        X, Y, epochs=2, callbacks=[halving, watcher], record_steps=True, **FIT
    )
    assert (list(history.steps), lengths) == (["loss", "learning_rate", "gradient_norm"], [6, 12])
    assert_close(history.steps["learning_rate"], np.repeat([0.1, 0.05], 6))
    means = np.average(history.steps["loss"].reshape(2, 6), 1, weights=[4] * 5 + [2])
    assert_close(means, np.array(history.history["loss"]))
    with pytest.raises(ValueError, match="`record_steps` must be one of False, True, 'layers'"):
        model.fit_custom(X, Y, record_steps="layer")


@pytest.mark.parametrize("engine", BLOCKWISE)
def test_updates_with_losses_of_their_own(engine):
    (model, plain, twin), rows = (wgan(repeat=3, every=2) for _ in range(3)), []
    for_critic, for_generator = Adam(0.01, epsilon=1e-3), Adam(0.02)
    for step, (real, _) in enumerate(batches_of(ops.array(X[:16]), Y)):

        def of_critic(real=real):
            fake = twin.fake(real)
            slopes = native.slopes(twin.critic, (real + fake) / 2)
            penalty = ops.mean((ops.sqrt(ops.sum(slopes**2, axis=1)) - 1) ** 2)
            return ops.mean(twin.critic(fake) - twin.critic(real)) + 10 * penalty

        rows += [named("critic", [descend(for_critic, of_critic, twin.critic) for _ in range(3)])]
        if step % 2 == 0:
            loss = lambda real=real: twin.generator_loss(real, True)  # noqa: E731
            rows[-1] |= named("generator", [descend(for_generator, loss, twin.generator)])
    history = model.fit_custom(X[:16], engine=engine, record_steps=True, **FIT)
    expected = {key: column for key, column in columns(rows).items() if "/" not in key}
    assert_close(history.steps, expected, 1e-4, equal_nan=True)
    assert np.isnan(history.steps["generator_loss"]).tolist() == [False, True] * 2
    assert_close([history, model], [plain.fit_custom(X[:16], engine=engine, **FIT), plain], 0)


@pytest.mark.parametrize("engine", dict.fromkeys(["eager", AUTO_ENGINE]))
def test_updates_that_share_the_compiled_loss(engine):
    """They share their gradients too, so the body's are of the head before it moves."""
    scaled = LossScaleOptimizer(SGD(0.05), 8.0) if engine != "eager" else SGD(0.05)
    updates = {"body": Update(scaled, every=2, repeat=2), "head": Update(decaying(), repeat=2)}
    history = two_layers(optimizer=updates).fit_custom(
        X[:12], Y[:12], engine=engine, record_steps="layers", **FIT
    )
    twin, for_body, for_head, rows = two_layers(), SGD(0.05), decaying(), []
    body, head = twin.layers
    for step, batch in enumerate(batches_of(X[:12], Y[:12])):
        seen = collections.defaultdict(list)
        for _ in range(2):
            before = head.get_weights()
            seen["head"].append(descend(for_head, mean_square(twin, *batch), head))
            after = head.get_weights()
            if step % 2 == 0:
                head.set_weights(before)
                seen["body"].append(descend(for_body, mean_square(twin, *batch), body))
                head.set_weights(after)
        rows.append({k: v for name in seen for k, v in named(name, seen[name]).items()})
    assert_close(history.steps, columns(rows), equal_nan=True)


@pytest.mark.parametrize("engine", ["auto", *ENGINES[:-1]])
def test_a_sparse_gradient_with_repeated_rows_has_the_norm_of_the_dense_one(engine):
    def embedder():
        keras.utils.set_random_seed(0)
        table, pool = layers.Embedding(9, 2, name="table"), layers.GlobalAveragePooling1D()
        stack = [keras.Input((3,), dtype="int32"), table, pool, layers.Dense(1, name="head")]
        model = kerasloop.mix_in(keras.Sequential(stack))
        model.compile(SGD(0.5), "mse")
        return model

    tokens, model = np.random.randint(4, size=(12, 3), dtype="int32"), embedder()
    history = model.fit_custom(tokens, Y[:12], engine=engine, record_steps="layers", **FIT)
    assert_close(history.steps, by_hand(embedder(), SGD(0.5), tokens, Y[:12]))
    assert history.engine == engine.replace("auto", PLAIN_ENGINE)


def test_layers_are_named_apart_and_a_frozen_update_has_only_nan():
    def tower(name):
        return keras.Sequential(
            [layers.Dense(3, name="same"), layers.Dense(3, name=f"{name}2")], name=name
        )

    parts = [tower("a"), tower("b"), layers.Dense(3, name="iced"), layers.Dense(1, name="split")]
    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,)), *parts]))
    parts[2].trainable = False
    model.compile({"iced": "sgd", "bias": Update("sgd", [parts[3].bias]), "default": "sgd"}, "mse")
    steps = model.fit_custom(X[:4], Y[:4], record_steps="layers", **EAGER).steps
    shared = ["gradient_norm_bias/split", "gradient_norm_default/split"]
    own = [f"gradient_norm/{name}" for name in ("a/same", "a2", "b/same", "b2")]
    assert {key for key in steps if "/" in key} == {*shared, *own}
    assert [key for key in steps if np.isnan(steps[key]).all()] == [
        "iced_loss",
        "learning_rate_iced",
        "gradient_norm_iced",
    ]


@needs_keras("3.15")
def test_a_resume_follows_the_new_numbers_of_a_multi_optimizers_members(tmp_path):
    for epochs in (1, 2):
        choice = keras.optimizers.OptimizerMap(SGD(0.25), {".*body.*": Adam(0.5)})
        model = two_layers(optimizer=keras.optimizers.MultiOptimizer(choice))
        options = {"epochs": epochs, "checkpoint": tmp_path, "record_steps": True}
        steps = model.fit_custom(X, Y, **options, **EAGER).steps
    assert sorted(v.tolist() for k, v in steps.items() if "rate" in k) == [[0.25] * 2, [0.5] * 2]


@needs_keras("3.15")
def test_a_multi_optimizer_has_one_norm_and_each_members_rate():
    choice = keras.optimizers.OptimizerMap(SGD(0.1, name="a"), {".*body.*": SGD(0.2, name="b")})
    model = two_layers(optimizer=keras.optimizers.MultiOptimizer(choice))
    steps = model.fit_custom(X[:4], Y[:4], record_steps=True, **EAGER).steps
    first = by_hand(two_layers(), SGD(), X[:4], Y[:4])
    rates = {"learning_rate_a": np.array([0.1]), "learning_rate_b": np.array([0.2])}
    assert_close(steps, rates | {key: first[key] for key in ("loss", "gradient_norm")})


# Custom steps


class Guided(kerasloop.CustomFitModel, native.CustomStep):
    tracks = False

    def __init__(self):
        super().__init__()
        keras.utils.set_random_seed(0)
        self.net = small(3, 1)
        self.compile(LossScaleOptimizer(SGD(0.1)), "mse")

    def call(self, x):
        return self.net(x)

    def logs(self, x, y, y_pred, weights, loss):
        if self.tracks:
            self.metrics[0].update_state(loss)
        return super().logs(x, y, y_pred, weights, loss)


@pytest.mark.parametrize("tracks", [False, True])
def test_a_custom_step_shows_what_it_gives_to_the_optimizer_and_the_tracker(tracks):
    model, twin = Guided(), Guided()
    model.tracks = tracks
    steps = model.fit_custom(X[:8], Y[:8], record_steps=True, **FIT).steps
    expected = by_hand(twin.net, SGD(0.1), X[:8], Y[:8])
    keys = ["learning_rate", "gradient_norm"] + ["loss"] * tracks
    assert_close(steps, {key: expected[key] for key in keys})


def test_recording_does_not_pass_for_the_scaling_that_a_step_forgot():
    model = Guided()
    model.tracks, model.scales_loss = True, False
    with pytest.warns(UserWarning, match="never calls its `scale_loss`"):
        model.fit_custom(X[:4], Y[:4], record_steps=True, **FIT)


def test_a_step_that_hides_everything_still_trains():
    model = Tape()
    assert model.fit_custom(counting(3), record_steps=True, verbose=0).steps == {}
    assert model.trained() == [0, 1, 2]


class Branching(Guided):
    """Applies its optimizer only if the first target is positive."""

    tracks = True

    def train_step(self, *arguments):
        step, is_positive = super().train_step, arguments[-1][1][0, 0] > 0
        if BACKEND == "jax":
            logs, state = step(*arguments)
            return logs, ops.cond(is_positive, lambda: step(*arguments)[1], lambda: state)
        ops.cond(is_positive, lambda: step(*arguments) and [], lambda: [])
        return {}


def test_what_a_step_does_in_a_branch_is_left_out_of_a_trace_and_is_nan_in_python():
    model, y = Branching(), np.repeat([[1.0], [-1], [1], [-1], [1]], 4, axis=0)
    model.compile(SGD(0.1), "mse")
    model(X), model.optimizer.build(model.trainable_weights)
    steps = model.fit_custom(X[:20], y, record_steps=True, **FIT).steps
    if BACKEND == "torch":
        assert_close(steps["learning_rate"], np.array([0.1, np.nan] * 2 + [0.1]), equal_nan=True)
    else:
        assert steps == {}


# Checkpoints


def resumable(folder, *callbacks, mode="layers", epochs=2):
    """Its layers get other numbers each time, as when a notebook's cell is run again."""
    keras.utils.set_random_seed(0)
    model = kerasloop.mix_in(small(3, 1))
    model.compile({"default": Update(decaying(), every=2)}, "mse")
    options = {"callbacks": callbacks, "checkpoint": kerasloop.Checkpoint(folder, every_steps=4)}
    steps = model.fit_custom(X, Y, 4, epochs, record_steps=mode, **options, **EAGER).steps
    assert not mode or f"gradient_norm/{model.layers[0].name}" in steps
    return list(steps.values())


@pytest.mark.parametrize("error", [Crash, Kill])
def test_a_resumed_record_is_that_of_an_unbroken_run(tmp_path, error):
    with contextlib.suppress(error):
        resumable(tmp_path, raising(error, at=10))
    unbroken = resumable(tmp_path / "unbroken")
    for _ in ("goes on", "is finished"):
        assert_close(resumable(tmp_path), unbroken, 0, equal_nan=True)


def test_calls_that_do_not_record_leave_nan_and_lose_nothing(tmp_path):
    for epochs, mode in enumerate([False, "layers", False, "layers"], 1):
        steps = resumable(tmp_path, mode=mode, epochs=epochs)
        assert bool(steps) == bool(mode)
    is_recorded = np.repeat([False, True] * 2, 6)
    unbroken = resumable(tmp_path / "unbroken", epochs=4)
    expected = [np.where(is_recorded, column, np.nan) for column in unbroken]
    assert_close(steps, expected, 0, equal_nan=True)


@only_on("tensorflow", "jax")  # Elsewhere so many steps take a while.
def test_a_save_writes_only_the_new_steps_and_survives_the_loss_of_old_ones(tmp_path):
    length = 3 * CHUNK_STEPS + 5
    assert_close(*runs.recorded(tmp_path, length, every_steps=5000, keep=9))
    sizes = [(folder / "state.bin").stat().st_size for folder in saves(tmp_path)]
    assert max(sizes) < min(sizes) + 3 * 4 * CHUNK_STEPS
    first, second, _ = sorted(tmp_path.glob("kerasloop-steps-*"))
    assert first.stat().st_mtime_ns <= (saves(tmp_path)[1] / "manifest.json").stat().st_mtime_ns
    first.unlink()
    second.write_bytes(second.read_bytes()[::-1])
    with pytest.warns(UserWarning, match=f"NaN for {2 * CHUNK_STEPS} earlier steps"):
        steps, expected = runs.recorded(tmp_path, length)
    expected["loss"][: 2 * CHUNK_STEPS] = np.nan
    assert_close(steps["loss"], expected["loss"], equal_nan=True)


@pytest.mark.parametrize("every", ["epoch", 3])
def test_tensorboard_gets_the_record(tmp_path, every):
    pytest.importorskip("tensorflow")
    model = two_layers(optimizer={"body": Update("sgd", every=2), "head": "sgd"})
    board = keras.callbacks.TensorBoard(tmp_path, update_freq=every)
    history = model.fit_custom(X, Y, epochs=2, callbacks=[board], record_steps="layers", **FIT)
    written = {k: v for k, v in scalars(tmp_path / "train").items() if k.startswith("step_")}
    due = range(1, 13) if every == "epoch" else range(3, 13, 3)
    assert written == {
        f"step_{key}": {step: column[step - 1] for step in due if not np.isnan(column[step - 1])}
        for key, column in history.steps.items()
    }
    assert len(written) == 8
