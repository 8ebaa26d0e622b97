"""XLA takes values that the graph refuses. The automatic engine must not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Tape, assert_close
from keras import layers

import kerasloop

TABLE = np.arange(12, dtype="float32").reshape(4, 3)


class Applying(Tape):
    """Applies an operation to the first number of each batch, or to that plus a weight."""

    def __init__(self, operation, through_weight=False):
        super().__init__()
        self.operation, self.through_weight = operation, through_weight
        self.zero = self.add_weight((), "zeros", dtype="int32", trainable=False)
        self.rows = tf.Variable(TABLE)

    def train_step(self, data):
        number = data[0, 0] + (self.zero if self.through_weight else 0)
        result = tf.reduce_sum(tf.cast(self.operation(self, number), "float32"))
        return super().train_step(data) | {"result": result}


def matrix(n):
    return tf.eye(2) * tf.cast(n, "float32")


def listed(n):
    return tf.TensorArray("float32", 4).unstack(TABLE).read(n)


# The operation, a value that the graph refuses, and whether a batch can be checked for it.
OPERATIONS = {
    "gather_nd": (lambda m, n: tf.gather_nd(TABLE, [[0, n]]), 3, True),
    "gather_nd in weights": (lambda m, n: tf.gather_nd(m.rows + 0, [[n, 0]]), 255, True),
    "gather by batch": (lambda m, n: tf.gather(TABLE, tf.fill((4,), n), batch_dims=1), 3, True),
    "take_along_axis": (lambda m, n: keras.ops.take_along_axis(TABLE, [[n]] * 4, 1), 7, True),
    "scatter_nd": (lambda m, n: tf.scatter_nd([[n]], [1.0], (4,)), 4, True),
    "tensor scatter": (lambda m, n: tf.tensor_scatter_nd_add(TABLE, [[n, 0]], [1.0]), -1, True),
    "variable scatter": (lambda m, n: m.rows.scatter_nd_add([[n, 0]], [1.0]), 4, True),
    "segment sum": (lambda m, n: tf.math.unsorted_segment_sum([1.0], [n], 4), 4, True),
    "floor division": (lambda m, n: 7 // n, 0, True),
    "remainder": (lambda m, n: 7 % n, 0, True),
    "power": (lambda m, n: 2**n, -1, True),
    "index": (lambda m, n: tf.constant(TABLE)[n], 4, False),
    "slice": (lambda m, n: tf.slice(TABLE, [n, 0], [2, 3]), 3, False),
    "inverse": (lambda m, n: tf.linalg.inv(matrix(n)), 0, False),
    "sequence length": (lambda m, n: tf.reverse_sequence(TABLE[:1], [n], 1, 0), 4, False),
    "tensor array": (lambda m, n: listed(n), 4, False),
}


@pytest.mark.slow
@pytest.mark.parametrize("through_weight", [False, True])
@pytest.mark.parametrize("name", OPERATIONS)
def test_what_the_graph_refuses_is_an_error(name, through_weight):
    operation, bad, is_checked = OPERATIONS[name]
    model = Applying(operation, through_weight)
    with pytest.raises(tf.errors.InvalidArgumentError):
        numbers = np.array([[1], [2], [1], [bad], [2]], "int32")
        model.fit_custom(numbers, batch_size=1, shuffle=False, verbose=0)
    assert model.trained()[:3] == [1, 2, 1]
    assert len(model.trained()) <= 4  # The graph may or may not have begun to record the bad one.
    assert model.history.engine == ("xla" if is_checked and not through_weight else "graph")


SEEDS = keras.random.SeedGenerator(0)
INDICES = {
    "a constant": (lambda m, n: 3, "xla"),
    "the weights": (lambda m, n: tf.argmax(m.rows[:, 0]), "graph"),
    "the batch and a weight": (lambda m, n: n % 4, "graph"),
    "a seed": (lambda m, n: keras.random.randint((), 0, 4, seed=SEEDS), "graph"),
}


@pytest.mark.parametrize("name", INDICES)
def test_an_index_that_does_not_follow_from_the_batch_takes_the_graph(name):
    index, engine = INDICES[name]
    model = Applying(lambda m, n: tf.gather(TABLE, index(m, n)), through_weight=True)
    assert model.fit_custom(np.ones((1, 1), "int32"), verbose=0).engine == engine


def test_a_run_that_began_on_xla_with_such_an_index_goes_on_there(tmp_path):
    for epochs, engine in [(1, "xla"), (2, "auto")]:
        model = Applying(lambda m, n: tf.gather(TABLE, n % 4), through_weight=True)
        options = {"epochs": epochs, "engine": engine, "checkpoint": tmp_path, "verbose": 0}
        assert model.fit_custom(np.ones((1, 1), "int32"), **options).engine == "xla"


@pytest.mark.slow
def test_common_layers_metrics_and_optimizers_keep_xla():
    stack = [layers.Embedding(5, 2, mask_zero=True), layers.GRU(2), layers.Dense(1, "sigmoid")]
    model = kerasloop.mix_in(keras.Sequential([keras.Input((3,), dtype="int32"), *stack]))
    optimizer = keras.optimizers.Adam(gradient_accumulation_steps=2, use_ema=True)
    model.compile(optimizer, "bce", metrics=["accuracy", "auc", "precision"])
    assert model.fit_custom(np.ones((4, 3), int), np.ones((4, 1)), verbose=0).engine == "xla"


@pytest.mark.slow
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("first", [layers.GlobalMaxPooling1D, layers.ReLU])
def test_a_feature_that_is_not_finite_trains_as_in_fit(first, bad):
    x, y = np.random.normal(size=(40, 3, 2)), np.random.normal(size=(40, 1))
    x[25, 1, 0] = bad
    results = []
    for method in ("fit", "fit_custom"):
        keras.utils.set_random_seed(0)
        stack = [first(), layers.Flatten(), layers.Dense(2, "relu"), layers.Dense(1)]
        model = kerasloop.mix_in(keras.Sequential([keras.Input((3, 2)), *stack]))
        model.compile("sgd", "mse")
        history = getattr(model, method)(x, y, batch_size=2, epochs=2, shuffle=False, verbose=0)
        results.append([model, history])
    assert_close(*results, equal_nan=True)
    assert history.engine == "graph"
