"""Common uses of updates, each with a loop by hand. No number here depends on the backend."""

import collections
import functools
import itertools
import json

import keras
import numpy as np
from adversarial import Gan, small, wgan
from helpers import BACKEND, batches_of, regression, two_layers, values
from keras import ops
from keras.optimizers import SGD, Adam
from native import slopes, value_and_gradients

import kerasloop
from kerasloop import Update, Zip

X, Y = regression(12)
FIT = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}


def from_numpy(model):
    """Gives the model weights that are the same on every backend."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(rng.normal(0, 0.5, weight.shape))
    return model


def descend(optimizer, function, key, part):
    found, gradients = value_and_gradients(function, key, part.trainable_weights)
    optimizer.apply(gradients, part.trainable_weights)
    return found.items()


def by_hand(step):
    """Runs `step(x, y)`, which yields logs, and returns their epoch means."""
    history = collections.defaultdict(list)
    for _ in range(FIT["epochs"]):
        seen = collections.defaultdict(list)
        for x, y in batches_of(X, Y):
            for key, value in step(ops.array(x), ops.array(y)):
                seen[key].append(float(ops.convert_to_numpy(value)))
        for key, numbers in seen.items():
            history[key].append(np.mean(numbers))
    return dict(history)


def with_total(history, *names):
    return history | {"loss": np.sum([history[f"{name}_loss"] for name in names], axis=0).tolist()}


class FineTuning:
    data = X, Y

    @staticmethod
    def model():
        optimizers = {"body": Adam(0.01), "default": SGD(0.1)}
        return from_numpy(two_layers(optimizer=optimizers, metrics=["mae"]))

    @staticmethod
    def reference(model):
        slow, fast = Adam(0.01), SGD(0.1)

        def step(x, y):
            def losses():
                error = model(x) - y
                return {"loss": ops.mean(error**2), "mae": ops.mean(abs(error))}

            found, gradients = value_and_gradients(losses, "loss", model.weights)
            slow.apply(gradients[:2], model.layers[0].weights)
            fast.apply(gradients[2:], model.layers[1].weights)
            return found.items()

        return by_hand(step)


class SharedPass:
    data = (X,)

    @staticmethod
    def model():
        model = from_numpy(Gan())
        critic = Update(SGD(0.5), loss=model.both_losses)
        model.compile({"critic": critic, "generator": Update(SGD(0.3), loss=Gan.both_losses)})
        return model

    @staticmethod
    def reference(model):
        def step(x, _):
            rates, moves = {"critic": 0.5, "generator": 0.3}, []
            for name, rate in rates.items():
                weights = getattr(model, name).weights
                found, gradients = value_and_gradients(
                    lambda: model.both_losses(x, True), name, weights
                )
                moves += [(w, rate * g) for w, g in zip(weights, gradients, strict=True)]
            for weight, move in moves:
                weight.assign_sub(move)
            return [(f"{key}_loss" if key in rates else key, value) for key, value in found.items()]

        return with_total(by_hand(step), "critic", "generator")


class WganGp:
    data = (X,)

    @staticmethod
    def model():
        return from_numpy(wgan())

    @staticmethod
    def reference(model):
        for_critic, for_generator = Adam(0.01, epsilon=1e-3), Adam(0.02)

        def step(real, _):
            def of_critic():
                fake = model.fake(real)
                lengths = ops.sqrt(ops.sum(slopes(model.critic, (real + fake) / 2) ** 2, axis=1))
                penalty = ops.mean((lengths - 1) ** 2)
                distance = ops.mean(model.critic(fake) - model.critic(real))
                return {"critic_loss": distance + 10 * penalty, "penalty": penalty}

            def of_generator():
                return {"generator_loss": -ops.mean(model.critic(model.fake(real)))}

            for _ in range(5):
                yield from descend(for_critic, of_critic, "critic_loss", model.critic)
            yield from descend(for_generator, of_generator, "generator_loss", model.generator)

        return with_total(by_hand(step), "critic", "generator")


def evidence_bound(model, data, training):
    x, noise = data
    mean, log_variance = ops.split(model.encoder(x), 2, axis=1)
    error = ops.mean((model.decoder(mean + ops.exp(log_variance / 2) * noise) - x) ** 2)
    divergence = ops.mean(mean**2 + ops.exp(log_variance) - log_variance - 1) / 2
    return {"default": error + divergence, "error": error, "divergence": divergence}


def fixed(shape, dtype):
    return ops.cast(np.random.default_rng(shape).normal(0, 0.5, shape), dtype)


class Vae:
    data = X, Y  # The targets serve as its noise.

    @staticmethod
    def model():
        """Its layers are built by the first loss."""
        model = kerasloop.mix_in(keras.Model())
        model.encoder = keras.layers.Dense(4, kernel_initializer=fixed)
        model.decoder = keras.layers.Dense(3, "tanh", kernel_initializer=fixed)
        model.compile({"default": Update(Adam(0.01), loss=evidence_bound)})
        return model

    @staticmethod
    def reference(model):
        optimizer = Adam(0.01)
        model.decoder(model.encoder(X)[:, :2])

        def step(*data):
            found = descend(optimizer, lambda: evidence_bound(model, data, True), "default", model)
            return [(key.replace("default", "default_loss"), value) for key, value in found]

        return with_total(by_hand(step), "default")


class Distiller(kerasloop.CustomFitModel, keras.Model):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = small(3, 1), small(3, 1)
        self.teacher.trainable = False

    def imitation(self, data, training):
        x, y = data
        y_pred = self.student(x, training=training)
        self.compute_metrics(x, y, y_pred)
        return ops.mean((y_pred - self.teacher(x)) ** 2)


class Distillation:
    data = X, Y

    @staticmethod
    def model():
        model = from_numpy(Distiller())
        model.compile({"student": Update(SGD(0.1), loss="imitation")}, metrics=["mae"])
        return model

    @staticmethod
    def reference(model):
        optimizer = SGD(0.1)

        def step(x, y):
            def losses():
                y_pred = model.student(x)
                loss = ops.mean((y_pred - model.teacher(x)) ** 2)
                return {"student_loss": loss, "mae": ops.mean(abs(y_pred - y))}

            return descend(optimizer, losses, "student_loss", model.student)

        return with_total(by_hand(step), "student")


@keras.saving.register_keras_serializable(package="tests")
class Twins(kerasloop.CustomFitModel, keras.Model):
    """A network that learns, and a frozen one that follows it."""

    def __init__(self, outputs=1, **kwargs):
        super().__init__(**kwargs)
        self.learner, self.follower = small(3, outputs), small(3, outputs)
        self.follower.trainable = False

    def get_config(self):
        return super().get_config() | {"outputs": self.learner.output_shape[1]}

    def call(self, x):
        return self.follower(x)

    def consistency(self, data, training):
        (x, y), unlabelled = data["labelled"], data["unlabelled"]
        gap = ops.mean((self.learner(unlabelled) - self.follower(unlabelled)) ** 2)
        return {"learner": ops.mean((self.learner(x) - y) ** 2) + gap, "gap": gap}

    def average(self):
        for mean, weight in zip(self.follower.weights, self.learner.weights, strict=True):
            mean.assign(0.8 * mean + 0.2 * weight)

    def bellman_error(self, data, training):
        state, reward = data
        taken = ops.one_hot(ops.cast(state[:, 0] > 0, "int32"), 2)
        target = reward[:, 0] + 0.9 * ops.max(self.follower(ops.cos(state)), axis=1)
        return ops.mean((ops.sum(self.learner(state) * taken, axis=1) - target) ** 2)


class MeanTeacher:
    data = (Zip({"labelled": (X[:8], Y[:8]), "unlabelled": -X}),)

    @staticmethod
    def model():
        model = from_numpy(Twins())
        update = Update(Adam(0.05), loss="consistency", after=model.average, validate=False)
        model.compile({"learner": update}, "mse", metrics=["mae"])
        return model

    @staticmethod
    def reference(model):
        optimizer, labelled = Adam(0.05), itertools.cycle(batches_of(X[:8], Y[:8]))

        def step(x, _):
            data = {"labelled": list(map(ops.array, next(labelled))), "unlabelled": -x}
            loss = functools.partial(model.consistency, data, True)
            found = dict(descend(optimizer, loss, "learner", model.learner))
            pairs = zip(model.follower.get_weights(), model.learner.get_weights(), strict=True)
            model.follower.set_weights([0.8 * mean + 0.2 * weight for mean, weight in pairs])
            return [("learner_loss", found["learner"]), ("gap", found["gap"])]

        return with_total(by_hand(step), "learner")


@keras.saving.register_keras_serializable(package="tests")
def copy_to_target(model):
    is_due = model.optimizers["learner"].iterations % 4 == 0
    for target, weight in zip(model.follower.weights, model.learner.weights, strict=True):
        target.assign(ops.where(is_due, weight.value, target.value))


class Dqn:
    data = X, Y  # States and rewards.

    @staticmethod
    def model():
        model = from_numpy(Twins(outputs=2))
        model.compile({"learner": Update(Adam(0.05), loss="bellman_error", after=copy_to_target)})
        return model

    @staticmethod
    def reference(model):
        optimizer, steps = Adam(0.05), itertools.count(1)

        def step(*data):
            def loss():
                return {"learner_loss": model.bellman_error(data, True)}

            yield from descend(optimizer, loss, "learner_loss", model.learner)
            if next(steps) % 4 == 0:
                model.follower.set_weights(model.learner.get_weights())

        return with_total(by_hand(step), "learner")


@keras.saving.register_keras_serializable(package="tests")
class ClippedGan(Gan):
    def distance(self, real, training):
        return ops.mean(self.critic(self.fake(real)) - self.critic(real))

    def clip(self):
        for weight in self.critic.weights:
            weight.assign(ops.clip(weight, -0.3, 0.3))


class ClippedWgan:
    data = (X,)

    @staticmethod
    def model():
        model = from_numpy(ClippedGan())
        critic = Update(SGD(0.5), loss="distance", every=2, repeat=3, after="clip")
        model.compile({"critic": critic, "generator": Update(SGD(0.3), loss="generator_loss")})
        return model

    @staticmethod
    def reference(model):
        for_critic, for_generator, steps = SGD(0.5), SGD(0.3), itertools.count()

        def step(real, _):
            def of_critic():
                return {"critic_loss": model.distance(real, True)}

            def of_generator():
                return {"generator_loss": model.generator_loss(real, True)}

            for _ in range(0 if next(steps) % 2 else 3):
                yield from descend(for_critic, of_critic, "critic_loss", model.critic)
                model.critic.set_weights([w.clip(-0.3, 0.3) for w in model.critic.get_weights()])
            yield from descend(for_generator, of_generator, "generator_loss", model.generator)

        return with_total(by_hand(step), "critic", "generator")


WITH_AFTER = [MeanTeacher, Dqn, ClippedWgan]
RECIPES = [FineTuning, SharedPass, WganGp, Vae, Distillation, *WITH_AFTER]


@functools.cache
def expected(recipe):
    model = recipe.model()
    return model, recipe.reference(model)


@functools.cache
def results():
    found = {}
    for recipe in RECIPES:
        model = recipe.model()
        history = model.fit_custom(*recipe.data, **FIT).history
        found[recipe.__name__] = [history, [weight.tolist() for weight in values(model.weights)]]
    return found


def print_results():
    print(json.dumps(results() | {"backend": BACKEND}))
