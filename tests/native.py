"""Gradients in each backend's own terms, with nothing of kerasloop's."""

import importlib

import keras
from helpers import BACKEND

library = importlib.import_module(BACKEND)


def value_and_gradients(function, key, variables):
    """Returns the dict that `function()` gives, and the gradients of one entry."""
    if BACKEND == "tensorflow":
        with library.GradientTape() as tape:
            found = function()
        return found, tape.gradient(found[key], variables)
    if BACKEND == "torch":
        for variable in variables:
            variable.value.grad = None
        found = function()
        found[key].backward()
        return found, [variable.value.grad for variable in variables]

    def pure(values):
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            found = function()
        return found[key], found

    return library.grad(pure, has_aux=True)([variable.value for variable in variables])[::-1]


def slopes(function, x):
    """Returns the gradient of the function's sum, which can be differentiated again."""
    if BACKEND == "tensorflow":
        with library.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)
    if BACKEND == "torch":
        x = x.detach().requires_grad_()
        return library.autograd.grad(function(x).sum(), x, create_graph=True)[0]
    return library.grad(lambda x: function(x).sum())(x)


class CustomStep(keras.Model):
    """A model whose `train_step` is written as Keras's guide for this backend writes one."""

    scales_loss = True

    def scaled(self, loss):
        return self.optimizer.scale_loss(loss) if self.scales_loss else loss

    def train_step(self, *arguments):
        return getattr(self, f"step_on_{BACKEND}")(*arguments)

    def logs(self, x, y, y_pred, weights, loss):
        return self.compute_metrics(x, y, y_pred, weights) | {
            "loss": keras.ops.mean(loss),
            "own": 1,
        }

    def step_on_tensorflow(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with library.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(x, y, y_pred, weights)
            scaled = self.scaled(loss)
        self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
        return self.logs(x, y, y_pred, weights, loss)

    def step_on_torch(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        self.zero_grad()
        y_pred = self(x, training=True)
        loss = self.compute_loss(x, y, y_pred, weights)
        self.scaled(loss).sum().backward()
        with library.no_grad():
            variables = self.trainable_weights
            self.optimizer.apply([variable.value.grad for variable in variables], variables)
        return self.logs(x, y, y_pred, weights, loss)

    def step_on_jax(self, state, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        trainable, others, optimizer, metrics = state

        def objective(trainable):
            y_pred, moved, added = self.stateless_call(
                trainable, others, x, training=True, return_losses=True
            )
            variables = self.trainable_variables + self.optimizer.variables + self.metrics_variables
            mapping = zip(variables, trainable + optimizer + metrics, strict=True)
            with keras.StatelessScope(list(mapping)):
                loss = self.compute_loss(x, y, y_pred, weights) + sum(added)
                return self.scaled(loss).sum(), (loss, y_pred, moved)

        gradients, (loss, y_pred, others) = library.grad(objective, has_aux=True)(trainable)
        trainable, optimizer = self.optimizer.stateless_apply(optimizer, gradients, trainable)
        with keras.StatelessScope(list(zip(self.metrics_variables, metrics, strict=True))):
            logs = self.logs(x, y, y_pred, weights, loss)
            metrics = [variable.value for variable in self.metrics_variables]
        return logs, (trainable, others, optimizer, metrics)
