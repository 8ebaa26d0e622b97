"""Two replicas in this process, beside one device."""

import contextlib

import keras
import numpy as np
import pytest
import replicated
import runs
import tensorflow as tf
from helpers import assert_close, needs_keras, two_layers, two_replicas, user_warnings
from keras import layers, losses, ops
from keras.optimizers import SGD, Adam
from replicated import X, Y

import kerasloop
from kerasloop import Update, _tf

RNG = np.random.default_rng(0)
# Nearly all that is masked or ignored lies in the second half.
TOKENS = RNG.integers(1, 4, size=(7, 5)) * (RNG.random((7, 5)) < np.linspace(1.3, 0.1, 7)[:, None])
LABELS = np.where(TOKENS > 0, TOKENS - 1, 255)
TARGETS, WEIGHTS = RNG.random((7, 5, 3)), np.arange(7.0)[:, None] ** 2


@pytest.mark.slow
@pytest.mark.parametrize("case", replicated.CASES)
def test_two_replicas_match_one_device(case):
    inside = case in (replicated.uneven, replicated.accumulating)  # Whose step builds optimizers.
    found = replicated.train(case, two_replicas().scope, inside=inside)
    replicated.assert_like_one_device(found, case)


@pytest.mark.slow
def test_two_replicas_resume_exactly(tmp_path):
    with contextlib.suppress(KeyboardInterrupt):
        replicated.resumable(two_replicas(), tmp_path, [runs.Interrupter(7)])
    resumed, unbroken = (replicated.resumable(two_replicas(), f) for f in (tmp_path, None))
    assert resumed == unbroken


def by_objects(model, data, training):
    """Keras would divide each of these by the number of replicas, and so would kerasloop."""
    y_pred = model(data[0])
    extra = losses.MeanAbsoluteError()(data[1], y_pred) + losses.Huber(reduction="sum")(
        data[1], y_pred
    )
    return model.compute_loss(data[0], data[1], y_pred) + extra


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [{"body": "sgd", "head": "adam"}, {"default": by_objects}])
def test_plain_fit_with_updates_matches_one_device(optimizer):
    def fitted(scope):
        with scope():
            updates = {k: Update("sgd", loss=v) if callable(v) else v for k, v in optimizer.items()}
            model = two_layers(optimizer=updates)
        model.fit(X[:8], Y[:8], 4, shuffle=False, verbose=0)
        return model

    assert_close(fitted(two_replicas().scope), fitted(contextlib.nullcontext))


def tagger(scope, loss, masks=False, outputs=1, update=None, kind=keras.Model, **dense):
    keras.utils.set_random_seed(0)
    with scope():
        tokens = keras.Input((5,), dtype="int32")
        hidden = layers.Dense(3, "tanh", **dense)(layers.Embedding(4, 3, mask_zero=masks)(tokens))
        heads = [layers.Dense(3, "softmax", name=f"head{i}")(hidden) for i in range(outputs)]
        model = kerasloop.mix_in(kind(tokens, heads if outputs > 1 else heads[0]))
        optimizer = {"default": Update(SGD(0.5), loss=update)} if update else SGD(0.5)
        model.compile(optimizer, loss)
    return model


def compared(y, sample_weight=None, rows=7, **options):
    """Returns the weights and logs of one step on replicas and on one device, and any warnings."""
    found = []
    with user_warnings() as warned:
        for scope in (two_replicas().scope, contextlib.nullcontext):
            model = tagger(scope, **options)
            data = keras.tree.map_structure(
                lambda a: a if a is None else a[:rows], (y, sample_weight)
            )
            history = model.fit_custom(
                TOKENS[:rows],
                data[0],
                7,
                1,
                0,
                sample_weight=data[1],
                shuffle=False,
                engine="graph",
            )
            found.append([model.get_weights(), history.history])
    return *found, " ".join(warned)


IGNORING = losses.SparseCategoricalCrossentropy(ignore_class=255)
MSE = losses.MeanSquaredError
EQUAL = {
    "ignore_class": {"y": LABELS, "loss": IGNORING},
    "a mask and an activity regularizer": pytest.param(
        {"y": TARGETS, "loss": "mse", "masks": True, "activity_regularizer": "l2"},
        marks=needs_keras("3.14"),
    ),
    "no reduction": {"y": TARGETS, "loss": MSE(None)},
    "no reduction, and one row": {"y": TARGETS, "loss": MSE(None), "rows": 1},
    "dice by row": {"y": TARGETS, "loss": losses.Dice(axis=(1, 2)), "kernel_regularizer": "l2"},
    "dice of one row": {"y": TARGETS, "loss": "dice", "rows": 1},
    "several outputs, each reduced in its own way": {
        "y": (LABELS, TARGETS, TARGETS),
        "sample_weight": (WEIGHTS, WEIGHTS / 9, WEIGHTS),
        "loss": [IGNORING, MSE("sum"), MSE("mean_with_sample_weight")],
        "masks": True,
        "outputs": 3,
    },
    "loss objects in an update": {
        "y": TARGETS,
        "loss": "mse",
        "update": by_objects,
        "masks": True,
        "kernel_regularizer": "l2",
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("options", EQUAL.values(), ids=list(EQUAL))
def test_a_loss_is_that_of_one_device(options):
    replicas, alone, warned = compared(**options)
    assert_close(replicas, alone)
    assert not warned


def test_a_loss_that_couples_rows_warns_and_is_the_mean_of_the_replicas():
    (_, logs), _, warned = compared(TARGETS, loss="dice")
    assert "for Dice and Tversky, pass `axis`" in warned
    y_pred = tagger(contextlib.nullcontext, "dice")(TOKENS)
    first, second = (losses.dice(TARGETS[rows], y_pred[rows]) for rows in (slice(4), slice(4, 7)))
    assert_close(logs["loss"], [(4 * first + 3 * second) / 7])
    with two_replicas().scope():
        model = two_layers(loss=losses.Circle())
    with pytest.warns(match="circle loss compares each row only with those of its own replica"):
        model.evaluate_custom(X[:8], np.arange(8) % 2, verbose=0)


def test_an_overridden_compute_loss_keeps_the_rule_of_fit_and_says_so():
    class Penalized(keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            penalty = ops.mean(y_pred**2) / tf.distribute.get_strategy().num_replicas_in_sync
            return super().compute_loss(x, y, y_pred) + penalty

    replicas, alone, warned = compared(LABELS, loss=IGNORING, kind=Penalized, bias_regularizer="l1")
    assert_close(replicas, alone)
    assert "must be divided by the number of replicas" in warned


def test_metrics_are_made_for_a_custom_loss_and_after_a_hook_compiles_again():
    def loss(model, data, training):
        model.compute_metrics(*data, y_pred := model(data[0]))
        return model.compute_loss(*data, y_pred)

    def history(scope):
        keras.utils.set_random_seed(0)
        with scope():
            model = kerasloop.mix_in(keras.Sequential([layers.Dense(1, kernel_regularizer="l2")]))
            model.compile({"default": Update("sgd", loss=loss)}, "mse", metrics=["mae"])
            hook = keras.callbacks.LambdaCallback(
                on_epoch_end=lambda *_: model.compile("sgd", "mse", metrics=["mae"])
            )
            return model.fit_custom(X, Y, 23, 2, 0, [hook], engine="graph")

    assert_close(history(two_replicas().scope), history(contextlib.nullcontext))


def test_a_later_strategy_in_the_process_trains_too():
    for metrics in ([], ["mae"]):  # So that their reductions differ in size.
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = two_layers(metrics=metrics)
        model.fit_custom(X, Y, verbose=0)
    alone = two_layers()
    alone.fit_custom(X, Y, verbose=0)
    assert_close(model, alone)


def test_keras_is_left_as_it_was_after_an_error_in_a_replica():
    before = dict(vars(keras.src.losses.loss))
    with pytest.raises(ZeroDivisionError):
        model = tagger(two_replicas().scope, "mse", update=lambda *_: 1 / 0)
        model.fit_custom(TOKENS, TARGETS, verbose=0)
    assert vars(keras.src.losses.loss) == before


class Noting(tf.distribute.ReductionToOneDevice):
    """Cross-device operations that note the shapes and the devices of each call."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def batch_reduce_implementation(self, reduce_op, value_destination_pairs, options):
        totals = super().batch_reduce_implementation(reduce_op, value_destination_pairs, options)
        self.calls.append(totals)
        return totals


def test_gradients_take_one_batched_reduction_and_each_device_applies_its_own_copy():
    noting = Noting()
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], noting).scope():
        model = two_layers(optimizer=Adam(), metrics=["mae"])
    model.fit_custom(X[:8], Y[:8], verbose=0)
    gradients, metrics = noting.calls[-2:]
    assert [total.shape for total in gradients[:4]] == [w.shape for w in model.weights]
    assert len(metrics) == len(model.metrics_variables)
    for total in gradients[:4]:
        for device, copy in zip(("CPU:0", "CPU:1"), total.values, strict=True):
            assert any(use.device.endswith(device) for use in copy.consumers())


# Distributed datasets


def network(*middle, convolves=True):
    keras.utils.set_random_seed(0)
    first = layers.Conv1D(4, 2) if convolves else layers.Dense(4)
    stack = [keras.Input((None, 3)), first, *middle, layers.GlobalMaxPooling1D()]
    model = kerasloop.mix_in(keras.Sequential([*stack, layers.Dense(2, "softmax")]))
    model.compile(SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


SERIES, CLASSES = RNG.normal(size=(21, 4, 3)).astype("float32"), RNG.integers(2, size=21)
ROWS = tf.data.Dataset.from_tensor_slices((SERIES, CLASSES))


def per_replica(strategy):
    def share(context):
        first = 4 * context.input_pipeline_id
        return ROWS.window(8).flat_map(
            lambda *a: tf.data.Dataset.zip(a).skip(first).take(4).batch(4)
        )

    mode = tf.distribute.InputReplicationMode.PER_REPLICA
    options = tf.distribute.InputOptions(False, mode)
    return strategy.distribute_datasets_from_function(share, options)


DISTRIBUTED = {
    "whole": lambda strategy: strategy.experimental_distribute_dataset(ROWS.batch(8)),
    "function": lambda strategy: strategy.distribute_datasets_from_function(
        lambda _: ROWS.batch(4)
    ),
    "per replica": per_replica,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DISTRIBUTED)
def test_a_distributed_dataset_trains_as_its_global_batches_do(kind):
    options = {"epochs": 2, "verbose": 0, "class_weight": {0: 2.0}, "engine": "graph"}
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])  # It keeps its input options.
    with strategy.scope():
        model = network()
    data = DISTRIBUTED[kind](strategy)
    history = model.fit_custom(data, validation_data=data, **options)
    alone = network()
    assert_close(history, alone.fit_custom(ROWS.batch(8), validation_data=ROWS.batch(8), **options))
    assert_close(model, alone)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "synchronized"), [("graph", True), ("eager", False)])
def test_a_replica_without_rows_adds_nothing(engine, synchronized):
    """Keras's eager maximum fails on no rows, and a synchronized layer would count any row."""

    def trained(scope, data):
        keras.utils.set_random_seed(0)
        with scope():
            norms = [layers.BatchNormalization(synchronized=True)] * synchronized
            recurrent = layers.LSTM(3, return_sequences=True, bias_regularizer="l2")
            # oneDNN's convolution gives no rows the wrong shape, on which `fit` fails too.
            model = network(*norms, recurrent, convolves=not (synchronized and _tf.uses_onednn()))
        history = model.fit_custom(data, verbose=0, engine=engine, record_steps=True)
        return model.get_weights(), history.history, dict(history.steps)

    parts = two_replicas().distribute_datasets_from_function(lambda _: ROWS.take(11).batch(4))
    alone = trained(contextlib.nullcontext, ROWS.take(11).batch(8))
    assert_close(trained(two_replicas().scope, parts), alone)


@pytest.mark.slow
def test_a_replica_without_rows_takes_masks_strings_and_ragged_and_sparse_tensors():
    def loss(model, data, training):
        words, bag, name, tokens, labels = data
        size = tf.reduce_sum(words, axis=1) + tf.cast(tf.strings.length(name), "int64")
        size += tf.reduce_sum(tf.sparse.to_dense(bag), axis=1)
        return {"default": IGNORING(labels, model(tokens)), "size": size}

    words = tf.ragged.boolean_mask(TOKENS, TOKENS > 0)
    parts = words, words.to_sparse(), TOKENS[:, 0].astype(str), TOKENS, LABELS
    rows = tf.data.Dataset.from_tensor_slices(parts).take(5)
    model, alone = (
        tagger(s, None, update=loss) for s in (two_replicas().scope, contextlib.nullcontext)
    )
    data = two_replicas().distribute_datasets_from_function(lambda _: rows.batch(2))
    assert_close(model.fit_custom(data, verbose=0), alone.fit_custom(rows.batch(4), verbose=0))
    assert_close(model, alone)


@pytest.mark.slow
def test_parts_may_differ_in_length_and_an_empty_one_leaves_the_moving_means_alone():
    def parts():
        return ((SERIES[: 2 + i, : 2 + i], CLASSES[: 2 + i]) for i in range(3))

    specs = tf.TensorSpec((None, None, 3)), tf.TensorSpec([None], tf.int64)
    data = two_replicas().distribute_datasets_from_function(
        lambda _: tf.data.Dataset.from_generator(parts, output_signature=specs)
    )
    with two_replicas().scope():
        model, normalized = network(), network(layers.BatchNormalization())
    alone = network()
    values = [
        alone.test_on_batch(x, y)[0] * len(y) for x, y in parts() if not alone.reset_metrics()
    ]
    assert_close(model.evaluate_custom(data, verbose=0)["loss"], sum(values) / 9)
    normalized.fit_custom(data, verbose=0)
    assert np.isfinite(
        [copy.numpy() for copy in normalized.layers[1].moving_mean.value.values]
    ).all()


@pytest.mark.slow
def test_parts_of_many_sizes_share_a_few_traces():
    traces = []

    def loss(model, data, training):
        traces.append(data[0].shape)
        return ops.mean((model(data[0]) - data[1]) ** 2)

    sizes = np.random.default_rng(0).integers(1, 12, size=41)
    parts = tf.data.Dataset.from_tensor_slices(sizes).map(
        lambda n: (tf.constant(X)[:n], tf.constant(Y)[:n])
    )
    whole = [np.concatenate([np.arange(n) for n in sizes[i : i + 2]]) for i in range(0, 41, 2)]
    with two_replicas().scope():
        model = two_layers(optimizer={"default": Update("sgd", loss=loss)}, loss=None)
    model.fit_custom(two_replicas().distribute_datasets_from_function(lambda _: parts), verbose=0)
    assert len(traces) < len(whole)
    alone = two_layers()
    alone.fit_custom(lambda: [(X[rows], Y[rows]) for rows in whole], verbose=0)
    assert_close(model, alone)


@pytest.mark.slow
def test_a_custom_step_takes_a_distributed_dataset_as_in_fit():
    class Own(kerasloop.CustomFitModel, keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    def trained(method):
        keras.utils.set_random_seed(0)
        with two_replicas().scope():
            model = Own([keras.Input((3,)), layers.Dense(1, kernel_regularizer="l2")])
            model.compile("sgd", "mse")
        rows = tf.data.Dataset.from_tensor_slices((X[:9], Y[:9])).batch(4)
        data = two_replicas().experimental_distribute_dataset(rows)
        getattr(model, method)(data, shuffle=False, verbose=0)
        return model

    assert_close(trained("fit_custom"), trained("fit"))


@pytest.mark.slow
def test_a_distributed_dataset_resumes_exactly(tmp_path):
    def run(steps, checkpoint):
        keras.utils.set_random_seed(0)
        with two_replicas().scope():
            model = network(layers.Dropout(0.5))
        data = two_replicas().distribute_datasets_from_function(lambda _: ROWS.shuffle(21).batch(3))
        history = model.fit_custom(data, max_steps=steps, checkpoint=checkpoint, verbose=0)
        return runs.outcome(model, history)["variables"]

    run(6, tmp_path)
    assert run(10, tmp_path) == run(10, None)


def test_replicas_draw_different_masks():
    with two_replicas().scope():
        dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = kerasloop.mix_in(keras.Sequential([keras.Input((64,)), layers.Dropout(0.5), dense]))
        model.compile(SGD(1.0), lambda y, y_pred: -y_pred)
    model.fit_custom(np.ones((2, 64)), np.ones((2, 1)), verbose=0)
    assert set(dense.kernel.numpy().ravel()) == {0, 1, 2}  # The number of masks that kept an input.


def test_they_count_a_regularizer_once():
    with two_replicas().scope():
        model = kerasloop.mix_in(keras.Model())
        model.w = model.add_weight((), "ones", regularizer=keras.regularizers.L2(0.5))
        model.compile({"w": Update(SGD(0.1), loss=lambda m, *_: 0 * m.w + sum(m.losses))})
    history = model.fit_custom(np.ones((3, 1)), verbose=0)
    assert_close([model.w.numpy(), history.history["loss"]], [0.9, [0.5]])


def test_a_bad_value_is_found_in_the_part_of_its_replica():
    series = SERIES.copy()
    series[13, 1, 2] = np.inf
    rows = tf.data.Dataset.from_tensor_slices((series[:, 1], CLASSES)).batch(8)
    with two_replicas().scope():
        model = two_layers(loss=lambda y, y_pred: y_pred[:, 0] * 0 + 1)
        model.layers[0].activation = ops.square
    with pytest.warns(match=r"batch 1 .* infinity in x at \[1, 2\], in the part of replica 1"):
        model.fit_custom(two_replicas().experimental_distribute_dataset(rows), verbose=0)


def test_what_cannot_be_read_as_a_distributed_dataset_is_refused():
    with two_replicas().scope():
        model = two_layers(optimizer={"default": Update("sgd", loss=by_objects)})
    distribute, rows = two_replicas().experimental_distribute_dataset, ROWS.batch(2)
    for data, message in [
        (iter(distribute(rows)), "the distributed dataset itself"),
        (lambda: distribute(rows), "the distributed dataset itself"),
        (kerasloop.Zip({"a": distribute(rows)}), "cannot hold a distributed dataset"),
        (distribute(rows.repeat()), "is endless"),
        (distribute(rows.take(0)), "it is empty"),
        (
            two_replicas().distribute_datasets_from_function(
                lambda _: rows.map(lambda x, y: x[:0])
            ),
            "it is empty",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model.fit_custom(data, verbose=0)


def test_other_strategies_are_refused():
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    with strategy.scope():
        model = two_layers()
    with pytest.raises(ValueError, match="made under `OneDeviceStrategy`"):
        model.fit_custom(X, Y)
    model = two_layers()
    with strategy.scope(), pytest.raises(ValueError, match="compile the model in its scope"):
        model.fit_custom(X, Y)
