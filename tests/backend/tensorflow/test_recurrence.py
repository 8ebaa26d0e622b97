"""Under XLA, recurrent layers are spared needless copies, and compute what they do in `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close
from keras import layers

import kerasloop
from kerasloop import _tf

ROWS, LENGTH = 8, 5
X = np.random.default_rng(0).normal(size=(ROWS, LENGTH, 2)).astype("float32")
X[::2, 3:] = 0
Y = X[:, 0, :1]


def trained(make_layers, method="fit_custom", kind=keras.Sequential):
    keras.utils.set_random_seed(0)
    model = kerasloop.mix_in(kind([keras.Input((LENGTH, 2)), *make_layers(), layers.Dense(1)]))
    model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=True)
    history = getattr(model, method)(X, Y, batch_size=4, shuffle=False, verbose=0)
    assert method == "fit" or history.engine == "xla"
    return model


def masked_with_dropout():
    cells = [layers.GRUCell(2, dropout=0.3, kernel_regularizer="l2"), layers.SimpleRNNCell(2)]
    return [layers.Masking(), layers.RNN(cells)]


def mixed_precision():
    return [layers.SimpleRNN(3, dtype="mixed_bfloat16")]


def whole_sequences():
    class OwnCell(layers.SimpleRNNCell):
        pass

    both_ways = layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True))
    own = layers.RNN(OwnCell(2), return_sequences=True)
    return [layers.Masking(), both_ways, own, layers.GlobalAveragePooling1D()]


@pytest.mark.slow
@pytest.mark.parametrize("make_layers", [masked_with_dropout, mixed_precision, whole_sequences])
def test_the_weights_are_those_of_fit(make_layers):
    assert_close(trained(make_layers), trained(make_layers, "fit"), 1e-6)


def test_no_loop_takes_a_variable_or_clears_a_list_and_the_layers_are_left_as_they_were():
    taken, written = [], []

    class Looking(keras.Sequential):
        def train_step(self, data):
            logs = super().train_step(data)
            for operation in data[0].graph.get_operations():
                if "While" in operation.type:
                    taken.append(sum(tensor.dtype == tf.resource for tensor in operation.inputs))
                    outputs = _tf.called_graphs(operation)[1].outputs
                    makers = [tensor.op.type for output in outputs for tensor in output.op.inputs]
                    written.append(makers.count("TensorListSetItem"))
            return logs

    model = trained(lambda: [layers.LSTM(2, return_sequences=True), layers.Flatten()], kind=Looking)
    assert taken == [0, 0]  # Forwards and backwards.
    assert written == [1, 0]
    assert "inner_loop" not in vars(model.layers[0])


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cell", "activation"])
def test_what_a_users_code_assigns_in_the_loop_is_kept(place):
    def counted(method):
        calls = keras.Variable(0.0, trainable=False)

        def counting(value):
            calls.assign_add(1.0)
            return value

        class Cell(layers.SimpleRNNCell):
            def call(self, sequence, states, training=False):
                return super().call(counting(sequence), states, training)

        cell = Cell(2) if place == "cell" else layers.SimpleRNNCell(2, activation=counting)
        trained(lambda: [layers.RNN(cell)], method)
        return float(calls)

    assert counted("fit_custom") == counted("fit") >= 2 * LENGTH
