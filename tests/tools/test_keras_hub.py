"""KerasHub tasks, whose own `fit` preprocesses."""

import copy
import string

import keras
import keras_hub
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import (
    BACKEND,
    FIT_ENGINE,
    Crash,
    Kill,
    assert_close,
    only_on,
    raising,
    saved_step,
    two_replicas,
    user_warnings,
    values,
)
from keras_hub import models

import kerasloop

RNG = np.random.default_rng(0)
LABELS = RNG.integers(2, size=22)
# Floats, since KerasHub 0.32 resizes integers in one way for arrays and in another for datasets.
IMAGES = RNG.integers(256, size=(22, 6, 6, 3), dtype="uint8").astype("float32")
WORDS = list(string.ascii_lowercase[:8])
TEXTS = [" ".join(RNG.choice(WORDS, size=RNG.integers(1, 9))).upper() for _ in LABELS]
IN_ORDER = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}


def image_task(preprocessor=None, kind=models.ImageClassifier):
    keras.utils.set_random_seed(0)
    converter = keras_hub.layers.ImageConverter(image_size=(8, 8), scale=1 / 255, offset=-0.5)
    backbone = models.ResNetBackbone(
        [64], [3], [64], [1], [1], "basic_block", image_shape=(8, 8, 3)
    )
    preprocessor = preprocessor() if preprocessor else models.ImageClassifierPreprocessor(converter)
    return compiled(kind(backbone, 2, preprocessor=preprocessor))


def text_parts(dropout):
    keras.utils.set_random_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = models.DistilBertTokenizer(vocabulary, lowercase=True)
    return models.DistilBertBackbone(len(vocabulary), 1, 2, 4, 8, dropout, 8), tokenizer


def text_task(dropout=0.1 * (BACKEND != "torch")):  # There `fit` would draw other masks.
    backbone, tokenizer = text_parts(dropout)
    preprocessor = models.DistilBertTextClassifierPreprocessor(tokenizer, sequence_length=8)
    return compiled(models.DistilBertTextClassifier(backbone, 2, preprocessor, dropout=dropout))


def compiled(task, optimizer=None):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = optimizer or keras.optimizers.SGD(0.05, 0.5)
    task.compile(optimizer=optimizer, loss=loss, metrics=["accuracy"], jit_compile=False)
    return task


def mixed(task):
    # On TensorFlow, XLA would draw other dropout masks than `fit`.
    kerasloop.mix_in(task).jit_compile = BACKEND == "jax"
    return task


def batches_of(x):
    return ((x[at : at + 4], LABELS[at : at + 4]) for at in range(0, len(x), 4))


def dataset_of(x):
    return tf.data.Dataset.from_tensor_slices((x, LABELS)).batch(4)


TASKS = pytest.mark.parametrize(
    ("make", "x"), [(image_task, IMAGES), (text_task, TEXTS)], ids=["images", "text"]
)


@TASKS
def test_every_source_gives_the_weights_and_logs_of_fit(make, x):
    expected, weights = make(), {0: 0.5, 1: 2.0}
    options = IN_ORDER | {"class_weight": weights, "validation_data": (x[:6], LABELS[:6])}
    history = expected.fit(x, LABELS, **options)
    for data in [(x, LABELS), (dataset_of(x),), (lambda: batches_of(x),)]:
        model = mixed(make())
        with user_warnings() as warned:
            assert_close(model.fit_custom(*data, **options), history, tolerance=1e-4)
        assert_close(model, expected, tolerance=1e-4)
        assert warned == []


@only_on("tensorflow")
def test_each_part_of_a_distributed_dataset_is_preprocessed():
    """The last batch leaves the second replica no rows."""
    expected = text_task(dropout=0)
    history = expected.fit(TEXTS, LABELS, **IN_ORDER)
    with two_replicas().scope():
        model = mixed(text_task(dropout=0))
    data = two_replicas().distribute_datasets_from_function(lambda _: dataset_of(TEXTS).rebatch(2))
    assert_close(model.fit_custom(data, **IN_ORDER), history, tolerance=1e-4)
    assert_close(model, expected, tolerance=1e-4)


@TASKS
def test_each_member_of_a_zip_is_preprocessed_and_so_is_an_evaluation(make, x):
    def loss(model, data, training):
        inputs, labels = data["labelled"]
        unlabelled = 0 * keras.ops.mean(model(data["unlabelled"]))
        return model.compute_loss(inputs, labels, model(inputs, training=training)) + unlabelled

    update = kerasloop.Update(keras.optimizers.SGD(0.05, 0.5), loss=loss, validate=False)
    expected, model = make(), compiled(mixed(make()), {"default": update})
    expected.fit(x, LABELS, **IN_ORDER)
    model.jit_compile = expected.jit_compile
    model.fit_custom(kerasloop.Zip({"unlabelled": (x[:8],), "labelled": (x, LABELS)}), **IN_ORDER)
    assert_close(model, expected, tolerance=1e-4)
    logs = expected.evaluate(x, LABELS, verbose=0, return_dict=True)
    assert_close(model.evaluate_custom(x, LABELS, verbose=0), logs, tolerance=1e-4)


@TASKS
def test_named_sets_and_two_optimizers_on_a_generator(make, x):
    optimizers = {"backbone": keras.optimizers.SGD(0.0), "default": keras.optimizers.SGD(0.1)}
    model = compiled(mixed(make()), optimizers)
    before = values(model.trainable_weights)
    sets = {"all": dataset_of(x), "some": (x[:5], LABELS[:5]), "drawn": lambda: batches_of(x)}
    logs = model.fit_custom(batches_of(x), validation_data=sets, verbose=0).history
    whole, some = model.evaluate(x, LABELS, verbose=0), model.evaluate(*sets["some"], verbose=0)
    assert_close([logs[f"val_{name}_loss"][0] for name in sets], [whole[0], some[0], whole[0]])
    pairs = zip(model.trainable_weights, before, strict=True)
    moved = [weight.path for weight, value in pairs if not np.array_equal(weight, value)]
    assert moved == [w.path for w in model.trainable_weights if not is_in(w, model.backbone)]


def test_text_in_any_container_gives_the_same_loss():
    frame = pd.DataFrame({"text": TEXTS, "label": LABELS}, index=np.arange(22)[::-1] * 2)
    sets = {
        "series": (frame["text"], frame["label"]),
        "string series": (frame["text"].astype("string"), frame["label"].astype("category")),
        "unicode": (np.array(TEXTS), list(LABELS)),
        "bytes": (np.array(TEXTS, "S"), LABELS),
        "tensor": (tf.constant(TEXTS), LABELS),
        "slices": lambda: [(frame["text"].iloc[:], frame["label"].iloc[:])],
    }
    model = mixed(text_task())
    logs = model.fit_custom(*sets["series"], validation_data=sets, verbose=0).history
    loss, _ = model.evaluate(TEXTS, LABELS, verbose=0)
    assert_close([logs[f"val_{name}_loss"] for name in sets], [[loss]] * len(sets))


def is_in(weight, layer):
    return id(weight) in map(id, layer.weights)


def with_lora():
    model = text_task()
    model.backbone.enable_lora(2)
    return compiled(model)


def test_lora_trains_as_in_fit():
    expected, model = with_lora(), mixed(with_lora())
    assert_close(
        model.fit_custom(TEXTS, LABELS, **IN_ORDER), expected.fit(TEXTS, LABELS, **IN_ORDER)
    )
    assert_close(model, expected)
    factors = [weight for weight in model.trainable_weights if "lora_kernel_b" in weight.path]
    assert factors
    assert all(np.any(factor.numpy()) for factor in factors)


def augmenting():
    keras.utils.set_random_seed(0)
    steps = [keras.layers.Resizing(8, 8), keras.layers.RandomBrightness(0.5)]
    return image_task(lambda: keras.layers.Pipeline([*steps, keras.layers.Rescaling(1 / 255)]))


@pytest.mark.parametrize(
    ("make", "x", "stop"),
    [
        (image_task, IMAGES, (Kill, 2, "on_test_begin")),
        (with_lora, TEXTS, (Kill, 11)),
        (augmenting, IMAGES, (Kill, 2, "on_test_begin")),
        (augmenting, IMAGES, (Crash, 11, "on_train_batch_begin")),
    ],
)
def test_a_resume_is_exact(tmp_path, make, x, stop):
    def train(checkpoint=None, *callbacks):
        model = compiled(mixed(make()), {"backbone": "adam", "default": "sgd"})
        options = {"validation_data": {"a": (x, LABELS)}, "checkpoint": checkpoint, "verbose": 0}
        history = model.fit_custom(x, LABELS, 4, 3, callbacks=callbacks, **options)
        return values(model.variables + model.optimizer.variables), history

    with user_warnings() as warned:
        with pytest.raises(stop[0]):
            train(kerasloop.Checkpoint(tmp_path, 9), raising(*stop))
        assert saved_step(tmp_path) == 9
        assert_close(train(tmp_path), train(), tolerance=0)
    assert warned == []


def test_validation_leaves_the_augmentation_of_training_alone():
    plain, validated = mixed(augmenting()), mixed(augmenting())
    plain.fit_custom(IMAGES, LABELS, **IN_ORDER)
    validated.fit_custom(IMAGES, LABELS, validation_data=(IMAGES, LABELS), **IN_ORDER)
    assert_close(validated, plain, tolerance=0)


def masked_lm():
    backbone, tokenizer = text_parts(dropout=0)
    preprocessor = models.DistilBertMaskedLMPreprocessor(tokenizer, 8, mask_selection_length=2)
    return models.DistilBertMaskedLM(backbone, preprocessor)


def hiding_its_seed():
    layer = keras.layers.RandomCrop(8, 8)
    return image_task(lambda: lambda images: layer(tf.image.resize(images, (9, 9))))


@pytest.mark.parametrize(
    ("make", "data"), [(masked_lm, [TEXTS]), (hiding_its_seed, [IMAGES, LABELS])]
)
def test_randomness_that_cannot_be_saved_is_warned_of(tmp_path, make, data):
    model = mixed(make())
    with pytest.warns(UserWarning, match="not be exact: the task's preprocessing draws"):
        history = model.fit_custom(*data, checkpoint=tmp_path, verbose=0)
    assert np.isfinite(history.history["loss"][0])


def test_preprocessing_in_plain_python_runs_too():
    def scaled(images):
        return np.pad(np.asarray(images), [(0, 0), (1, 1), (1, 1), (0, 0)]) / np.float32(255)

    expected, model = image_task(lambda: None), mixed(image_task(lambda: scaled))
    history = expected.fit(scaled(IMAGES), LABELS, **IN_ORDER)
    assert_close(model.fit_custom(IMAGES, LABELS, **IN_ORDER), history, tolerance=1e-4)


def test_outputs_of_varying_shape_keep_their_order():
    def cropped(images):
        side = 4 + tf.cast(images[0, 0, 0, 0], "int32") % 3
        return tf.cast(images[:, :side, :side], "float32") / 255

    def make():
        keras.utils.set_random_seed(0)
        backbone = models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
        backbone.trainable = False  # Batch statistics of so few pixels would blow up rounding.
        return compiled(models.ImageClassifier(backbone, 2, preprocessor=cropped))

    expected, model = make(), mixed(make())
    data, options = dataset_of(IMAGES.astype("uint8")).repeat(3), {"epochs": 2, "verbose": 0}
    assert_close(model.fit_custom(data, **options), expected.fit(data, **options), tolerance=1e-4)


class RandomSide(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, images):
        side = keras.random.randint((), 5, 7, seed=self.seeds)
        return images[:, :side, :side] / 255


def test_random_preprocessing_does_not_depend_on_the_length_of_blocks():
    def train(**options):
        keras.utils.set_random_seed(0)
        backbone = models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
        model = mixed(compiled(models.ImageClassifier(backbone, 2, preprocessor=RandomSide())))
        return model.fit_custom(IMAGES[:20], LABELS[:20], **IN_ORDER, **options)

    assert_close(train(), train(max_block_steps=1), tolerance=0)


@keras.saving.register_keras_serializable(package="tests")
class Inverting(models.ImageClassifier):
    def fit(self, x, *args, **kwargs):
        return super().fit(255 - x, *args, **kwargs)


def test_replace_fit_preprocesses_once_below_an_overriding_fit():
    expected, model = image_task(kind=Inverting), image_task(kind=Inverting)
    model = compiled(copy.deepcopy(kerasloop.replace_fit(model, engine=FIT_ENGINE)))
    # These are KerasHub's places for the batch size, the weights and the validation data.
    arguments = IMAGES, LABELS, 4, LABELS + 0.5, (IMAGES, LABELS)
    options = {"epochs": 2, "shuffle": False, "verbose": 0}
    with user_warnings() as warned:
        history = model.fit(*arguments, **options)
    assert_close(history, expected.fit(*arguments, **options), tolerance=1e-4)
    assert (history.engine, warned) == (FIT_ENGINE, [])
    with pytest.warns(UserWarning, match=r"`Inverting\.fit`"):
        model.fit_custom(IMAGES, LABELS, verbose=0)


def test_a_task_with_two_optimizers_saves_loads_and_trains_on(tmp_path):
    model = compiled(kerasloop.replace_fit(text_task(0)), {"backbone": "adam", "default": "sgd"})
    model.fit(batches_of(TEXTS), validation_data={"a": (TEXTS, LABELS)}, verbose=0)
    model.save(tmp_path / "task.keras")
    # Keras restores no optimizer of a class that overrides `compile`, as every task does.
    tasks = keras.models.load_model(tmp_path / "task.keras", compile=False), model
    tasks = [compiled(mixed(task), {"backbone": "adam", "default": "sgd"}) for task in tasks]
    assert_close(*(task.fit_custom(TEXTS, LABELS, **IN_ORDER) for task in tasks))


def test_a_batch_that_cannot_be_preprocessed_names_its_source():
    sets = {"flat": (IMAGES.reshape(22, -1), LABELS)}
    with pytest.raises(Exception, match="while preprocessing the validation set 'flat'"):
        mixed(image_task()).fit_custom(IMAGES, LABELS, validation_data=sets, verbose=0)
