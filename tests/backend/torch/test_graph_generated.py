"""Drawn models of Keras's own parts: the engine "graph" gives the bits of `fit`."""

import dataclasses
import itertools

import keras
import numpy as np
import pytest
from helpers import Listed, assert_close, batches_of, values
from hypothesis import given, note, seed
from keras import constraints, layers, losses, metrics, regularizers
from keras.optimizers import schedules
from scripts import GENERATED, OPTIMIZERS, SEEDS, drawn

import kerasloop

pytestmark = [pytest.mark.slow, pytest.mark.generated, pytest.mark.filterwarnings("ignore")]

ROWS, BATCH_SIZE = 90, 2
# Each takes and gives sequences. `fit` itself draws from the generator of dropout without a seed.
BODIES = {
    "attention": lambda x: layers.MultiHeadAttention(2, 2, dropout=0.1, seed=2)(x, x),
    "causal": lambda x: layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True),
    "convolution": lambda x: layers.MaxPooling1D(2, 1, "same")(layers.Conv1D(4, 2, 1, "same")(x)),
    "separable": lambda x: layers.SeparableConv1D(4, 2, padding="same", activation="gelu")(x),
    "LSTM": lambda x: layers.LSTM(3, return_sequences=True, recurrent_dropout=0.2, seed=3)(x),
    "GRU": lambda x: layers.Bidirectional(layers.GRU(2, return_sequences=True))(x),
    "layer norm": lambda x: layers.LayerNormalization()(x),
    "noise": lambda x: layers.GaussianNoise(0.1, seed=4)(x),
    "spectral": lambda x: layers.SpectralNormalization(layers.Dense(4))(x),
    "activity": lambda x: layers.ActivityRegularization(l2=0.01)(x),
    "residual": lambda x: x + layers.PReLU()(x) * np.float32(0.5),
    "rescaling": lambda x: layers.Rescaling(0.5, 0.1)(x),
}
OPTIONS = {
    "plain": dict,
    "clipping": lambda: {"global_clipnorm": 0.5, "weight_decay": 0.1},
    "ema": lambda: {"use_ema": True},
    "accumulation": lambda: {"gradient_accumulation_steps": 2},
    "schedule": lambda: {"learning_rate": schedules.ExponentialDecay(0.01, 5, 0.8)},
}


def setting(find, name, value):
    return lambda model: setattr(find(model), name, value)


def named(name):
    return lambda model: model.get_layer(name)


CHANGES = {
    "nothing": lambda model: None,
    "dropout rate": setting(named("dropout"), "rate", 0.5),
    "activation": setting(named("hidden"), "activation", keras.activations.softplus),
    "momentum": setting(named("norm"), "momentum", 0.5),
    "freeze": setting(named("hidden"), "trainable", False),
    "freeze the norm": setting(named("norm"), "trainable", False),
    "freeze a weight": setting(lambda model: model.get_layer("hidden").bias, "trainable", False),
    "thaw": setting(named("norm"), "trainable", True),
    "regularizer": setting(lambda model: model.get_layer("hidden").kernel.regularizer, "l2", 0.5),
    "constraint": setting(
        lambda m: m.get_layer("hidden").kernel, "constraint", constraints.NonNeg()
    ),
    "optimizer": setting(lambda model: model.optimizer, "clipvalue", 0.01),
    "loss": setting(lambda model: model.loss, "reduction", "sum"),
    "weights": lambda model: model.set_weights([one / 2 for one in model.get_weights()]),
    "predict": lambda model: model.predict(np.ones((2, 5, 3)), verbose=0),
}


@dataclasses.dataclass
class Case:
    bodies: list[str]
    optimizer: str
    options: str
    policy: str
    changes: dict[int, str]  # By the call of the hook that makes each.
    hook: str
    is_stream: bool
    validates: bool
    engine: str


def case_from(random):
    hook = random.choice(["on_train_batch_end", "on_train_batch_begin", "on_epoch_begin"])
    calls = random.sample(range(2, 80) if "batch" in hook else range(1, 4), 2)
    case = Case(
        bodies=random.sample(list(BODIES), 2),
        optimizer=random.choice([name for name in OPTIMIZERS if name != "MultiOptimizer"]),
        options=random.choice(list(OPTIONS)),
        policy=random.choice(["float32", "float32", "mixed_bfloat16"]),
        changes=dict(zip(calls, random.sample(list(CHANGES), 2), strict=True)),
        hook=hook,
        is_stream=random.choice([True, False]),
        validates=random.choice([True, False]),
        engine=random.choice(["auto", "auto", "graph"]),
    )
    return within_what_fit_takes(case)


def within_what_fit_takes(case):
    if any("freeze" in change for change in case.changes.values()):
        # These take only the variables that they were built for.
        case.optimizer = (
            "Adam" if case.optimizer in ("Nadam", "ScheduleFreeAdamW") else case.optimizer
        )
        case.options = case.options.replace("ema", "plain").replace("accumulation", "plain")
    case.policy = "float32" if "activity" in case.bodies else case.policy
    # In `fit`, even a validation moves the seed of a recurrent layer: a listed difference.
    case.validates &= "LSTM" not in case.bodies
    return case


def model_of(case):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(case.policy)
    x = inputs = keras.Input((5, 3))
    for body in case.bodies:
        x = BODIES[body](x)
    x = layers.Dense(4, "tanh", kernel_regularizer=regularizers.L2(), name="hidden")(x)
    x = layers.Dropout(0.2, seed=1, name="dropout")(layers.BatchNormalization(name="norm")(x))
    model = keras.Model(inputs, layers.Dense(3, "softmax")(layers.GlobalMaxPooling1D()(x)))
    optimizer = getattr(keras.optimizers, case.optimizer)(**OPTIONS[case.options]())
    logged = ["accuracy", metrics.SparseCategoricalCrossentropy()]
    model.compile(optimizer, losses.SparseCategoricalCrossentropy(), metrics=logged)
    return model


def outcome(case, is_ours):
    model, calls, rng = model_of(case), itertools.count(), np.random.default_rng(0)
    x, y = rng.normal(size=(ROWS + 1, 5, 3)).astype("float32"), rng.integers(3, size=ROWS + 1)
    data = {"x": Listed(batches_of(x, y, BATCH_SIZE))} if case.is_stream else {"x": x, "y": y}
    data |= {"batch_size": None if case.is_stream else BATCH_SIZE, "shuffle": False}
    data |= {"validation_data": (x[:12], y[:12])} if case.validates else {}

    def change(*_, **__):
        CHANGES[case.changes.get(next(calls), "nothing")](model)

    options = {"callbacks": [keras.callbacks.LambdaCallback(**{case.hook: change})], "verbose": 0}
    if is_ours:
        history = kerasloop.mix_in(model).fit_custom(
            **data, epochs=4, engine=case.engine, **options
        )
        reads_values = case.optimizer == "Nadam" or case.options == "accumulation"
        reads_values |= "spectral" in case.bodies
        assert history.engine == ("eager" if reads_values else "graph")
    else:
        history = model.fit(**data, epochs=4, **options)
    return history, values(model.variables + model.optimizer.variables)


def compare(case):
    assert_close(outcome(case, is_ours=True), outcome(case, is_ours=False), tolerance=0)


def test_a_drawn_model_trains_with_the_bits_of_fit():
    @GENERATED
    @seed(SEEDS[0])
    @given(drawn(case_from, SEEDS[0]))
    def check(case):
        note(case)
        compare(case)

    check()


@pytest.mark.parametrize("change", list(CHANGES)[1:])
def test_each_change_takes_effect_at_the_step_where_it_does_in_fit(change):
    changes = {2: "freeze the norm"} if change == "thaw" else {}
    hook = "on_train_batch_end"
    compare(Case([], "SGD", "plain", "float32", changes | {50: change}, hook, False, False, "auto"))
