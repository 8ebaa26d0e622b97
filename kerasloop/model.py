"""`CustomFitModel`, the mixin: the methods of a Keras model that kerasloop adds or overrides."""

import contextlib
import datetime
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import keras

from kerasloop import _keras, backend
from kerasloop.arguments import Arguments, evaluation_sets
from kerasloop.backend.base import Shard
from kerasloop.callbacks.wrappers import with_adapted_callbacks
from kerasloop.checkpoint.options import Checkpoint
from kerasloop.loop.evaluation import evaluate
from kerasloop.loop.steps import Call
from kerasloop.loop.trainer import Trainer
from kerasloop.mixin_state import state_of
from kerasloop.runners import runner_class
from kerasloop.updates import compiled
from kerasloop.updates.group import OptimizerGroup, has_group, optimizers_by_name
from kerasloop.updates.ownership import DEFAULT
from kerasloop.updates.update import Update
from kerasloop.updates.variables import (
    build_layers_from_config,
    layer_build_configs,
    recurrent_states,
)
from kerasloop.utils.checks import filter_traceback
from kerasloop.utils.introspection import is_overridden
from kerasloop.utils.wrapping import PrivateNameError

_LAYER_BUILDS = "kerasloop_layers"


class _Optimizers:
    """The descriptor of `model.optimizers`. Unlike a property, it lets a user take the name."""

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        if is_overridden(model, "optimizers", below=CustomFitModel):
            return super(CustomFitModel, model).optimizers  # type: ignore[misc]
        return optimizers_by_name(model)


class CustomFitModel:
    """A mixin that adds `fit_custom` to a model, and lets `compile` take a dict of optimizers.

    Put it before `keras.Model` or `keras.Sequential` in the bases. For a model that already
    exists, use `kerasloop.mix_in`.

    Attributes:
        optimizers: The optimizers by name. A single one has the name `"default"`.

    Example:

    ```python
    class Net(kerasloop.CustomFitModel, keras.Sequential):
        pass

    model = Net([keras.layers.Dense(8, name="body"), keras.layers.Dense(1, name="head")])
    model.compile({"body": "adam", "head": "sgd"}, "mse")
    model.optimizers["body"].learning_rate = 1e-4
    ```
    """

    optimizers = _Optimizers()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if keras.Model in order and order.index(keras.Model) < order.index(CustomFitModel):
            base = next(base for base in cls.__bases__ if issubclass(base, keras.Model)).__name__
            base = f"keras.{base}" if hasattr(keras, base) else base
            raise TypeError(
                "`CustomFitModel` must come before the Keras model in the bases: "
                f"`class {cls.__name__}(kerasloop.CustomFitModel, {base})`."
            )

    @filter_traceback
    def fit_custom(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | str = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | Mapping[str, int | None] | None = None,
        validation_batch_size: int | Mapping[str, int | None] | None = None,
        validation_freq: Any = 1,
        *,
        max_steps: int | None = None,
        max_time: float | datetime.timedelta | None = None,
        checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
        engine: str = "auto",
        max_block_steps: int | None = None,
        record_steps: bool | str = False,
    ) -> keras.callbacks.History:
        """Trains the model. Takes every argument of `fit`, in the same order.

        Args:
            x: Anything that `fit` takes, any iterator or iterable of batches, a function that
                returns one and is called again for each pass, or a `kerasloop.Zip` of several.
                An `Update`'s loss or a custom step may do without, given a count of steps.
            y: Targets, if `x` is arrays.
            batch_size: Rows in a batch of arrays. Defaults to 32, or follows from
                `steps_per_epoch`.
            epochs: The epoch before which to stop. Defaults to 1, or to no limit if `max_steps`
                or `max_time` is given.
            verbose: 0 prints nothing, 1 or `"auto"` a live bar and a line an epoch, 2 the lines.
            callbacks: Keras callbacks.
            validation_split: The fraction of the arrays, from their end, to validate on.
            validation_data: Anything that `fit` takes, or `{name: data}`. Each set logs
                `val_<name>_<metric>`, and the first one also `val_<metric>`.
            shuffle: Whether arrays and a `PyDataset` get a new order each pass. `"batch"` keeps
                neighbouring rows in one batch, which is quicker to read from a compressed file.
            class_weight: A dict from class indices to weights, for any kind of `x`.
            sample_weight: Weights of the rows, if `x` is arrays.
            initial_epoch: The epoch to start at. A checkpoint overrides it.
            steps_per_epoch: The exact length of every epoch. The data goes on across epochs and
                restarts when it ends. By default, or with -1, an epoch is one pass.
            validation_steps: The most batches in a validation, or a dict of that by set.
            validation_batch_size: Like `batch_size`, or a dict of that by set.
            validation_freq: Validate every so many epochs, or after those in a list (counted
                from 1), or a dict of either by set.
            max_steps: Stop when the run has made so many steps, those before a resume included.
            max_time: Stop this call after so many seconds, or a `timedelta`.
            checkpoint: A folder or a `kerasloop.Checkpoint`. The run is saved there, and the same
                call goes on from there, exactly.
            engine: `"auto"` or `"eager"`. Also `"xla"` and `"graph"` on TensorFlow, `"xla"` on
                JAX, and `"graph"` and `"compile"` on PyTorch.
            max_block_steps: The most steps in one compiled call. 1 also turns off reading ahead.
            record_steps: Whether `history.steps` gets each step's loss, learning rate and gradient
                norm. `"layers"` adds the gradient norm of each layer.

        Returns:
            A `keras.callbacks.History`. Its `engine` names the engine that ran, its `rows` are a
            dict of logs for each epoch, and its `seconds` say where the time went.

        Example:

        ```python
        model = kerasloop.mix_in(keras.Sequential([keras.layers.Dense(1)]))
        model.compile("adam", "mse")
        x, y = np.ones((64, 4)), np.ones((64, 1))
        model.fit_custom(x, y, max_steps=5, validation_data={"near": (x, y), "far": (x + 1, y)})
        ```
        """
        given = {name: value for name, value in locals().items() if name != "self"}
        with contextlib.ExitStack() as cleanup:
            return Trainer(_open_call(self, "fit_custom", given, cleanup)).run()

    @filter_traceback
    def evaluate_custom(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | Mapping[str, int | None] | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | Mapping[str, int | None] | None = None,
        callbacks: Any = None,
        *,
        engine: str = "auto",
    ) -> dict[str, Any]:
        """Evaluates the model in blocks of steps, as `fit_custom` validates it.

        Args:
            x: Anything that `fit_custom` takes, or `{name: data}` as in its `validation_data`.
            y: Targets, if `x` is arrays.
            batch_size: Rows in a batch of arrays, or a dict of that by set. Defaults to 32, or
                follows from `steps`.
            verbose: 0 prints nothing, 1 or `"auto"` a live bar and a line a set, 2 the lines.
            sample_weight: Weights of the rows, if `x` is arrays.
            steps: The most batches to use, or a dict of that by set. Defaults to one pass.
            callbacks: Keras callbacks. Their test hooks fire once a set.
            engine: As in `fit_custom`.

        Returns:
            What `evaluate(return_dict=True)` does. For named sets the keys are `<name>_<metric>`.

        Example:

        ```python
        model = kerasloop.mix_in(keras.Sequential([keras.layers.Dense(1)]))
        model.compile("adam", "mse")
        x, y = np.ones((64, 4)), np.ones((64, 1))
        model.evaluate_custom({"near": (x, y), "far": (x + 1, y)})["far_loss"]
        ```
        """
        options = {"verbose": verbose, "callbacks": callbacks, "engine": engine}
        sets = evaluation_sets((x, y, sample_weight), steps, batch_size)
        with contextlib.ExitStack() as cleanup:
            return evaluate(_open_call(self, "evaluate_custom", options, cleanup), sets)

    @filter_traceback
    def compile(self: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Keras, but `optimizer` may be an `Update`, or `{name: optimizer or Update}`.

        Args:
            *args: Those of the inherited `compile`, of which the first is `optimizer`. A key of a
                dict names a layer or an attribute, and `"default"` takes all other variables.
            **kwargs: The same by name.

        Example:

        ```python
        model = kerasloop.mix_in(keras.Sequential([keras.layers.Dense(1, name="head")]))
        model.compile({"head": kerasloop.Update("adam", every=2)}, loss="mse")
        ```
        """
        inherited = self._inherited().compile
        call = inspect.signature(inherited).bind(*args, **kwargs)
        named = call.arguments if "optimizer" in call.arguments else kwargs
        given = {**kwargs, **call.arguments}
        optimizer = given.get("optimizer")
        optimizer = {DEFAULT: optimizer} if isinstance(optimizer, Update) else optimizer
        if isinstance(optimizer, Mapping) and "class_name" not in optimizer:
            layers = _keras.all_layers(self)
            is_float16 = any(layer.dtype_policy.name == "mixed_float16" for layer in layers)
            optimizer = OptimizerGroup(optimizer, is_float16 and given.get("auto_scale_loss", True))
            named["optimizer"] = optimizer
        args, kwargs = (args, kwargs) if named is kwargs else (call.args, call.kwargs)
        result = inherited(*args, **kwargs)
        state_of(self).reset(given.get("jit_compile", "auto"))
        if isinstance(optimizer, OptimizerGroup):
            vars(self)["optimizer"] = optimizer  # Not Keras's loss scaler around it.
            optimizer.attach(self)
            if not is_overridden(self, "train_step"):
                with contextlib.suppress(PrivateNameError):  # A saved model still loads.
                    state_of(self).updates().planner.check()
        return result

    @filter_traceback
    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the updates of a dict of optimizers. Otherwise it is the inherited step.

        Args:
            *args: `(data)`, and on JAX `(state, data)`.
            **kwargs: The same by name.

        Example:

        ```python
        class Net(kerasloop.CustomFitModel, keras.Sequential):
            def train_step(self, *args):
                print("Stepping.")
                return super().train_step(*args)

        model = Net([keras.layers.Dense(1)])
        model.compile({"default": "adam"}, "mse", run_eagerly=True)
        model.train_on_batch(np.ones((8, 4)), np.ones((8, 1)))
        ```
        """
        if self._runs_updates("train_step"):
            return backend.call_step(self, state_of(self).updates().train, *args, **kwargs)
        return self._inherited().train_step(*args, **kwargs)

    @filter_traceback
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Calls each validated loss once with `training=False`, or is the inherited step.

        Args:
            *args: As for `train_step`.
            **kwargs: The same by name.

        Example:

        ```python
        model = kerasloop.mix_in(keras.Sequential([keras.layers.Dense(1)]))
        model.compile({"default": "adam"}, "mse")
        model.test_on_batch(np.ones((8, 4)), np.ones((8, 1)))  # Calls `test_step`.
        ```
        """
        if self._runs_updates("test_step"):
            return backend.call_step(self, state_of(self).updates().test, *args, **kwargs)
        return self._inherited().test_step(*args, **kwargs)

    @filter_traceback
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. During `fit_custom`, it leaves training's metrics and seeds alone."""
        return self._testing(self._adapted("evaluate"), *args, **kwargs)

    @filter_traceback
    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. During `fit_custom`, it leaves training's metrics and seeds alone."""
        return self._testing(self._inherited().test_on_batch, *args, **kwargs)

    if not _keras.CALLBACKS_KNOW_SEVERAL_OPTIMIZERS:

        @filter_traceback
        @functools.wraps(keras.Model.fit)
        def fit(self, *args: Any, **kwargs: Any) -> Any:
            return self._adapted("fit")(*args, **kwargs)

        @filter_traceback
        @functools.wraps(keras.Model.predict)
        def predict(self, *args: Any, **kwargs: Any) -> Any:
            return self._adapted("predict")(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        # No property would hear of this: Keras skips a value that the attribute already has.
        if name == "jit_compile":
            state_of(self).jit_compile = value
        super().__setattr__(name, value)

    # Logs

    @property
    def metrics(self) -> list[keras.Metric]:
        # As `super().metrics`, at which `torch.compile` would cut the step into five graphs.
        bases = type(self).__mro__[type(self).__mro__.index(CustomFitModel) + 1 :]
        owner: Any = next(base for base in bases if "metrics" in vars(base))
        metrics, step = owner.metrics.__get__(self), state_of(self).update_step
        return step.listed_metrics(metrics) if step else metrics

    @property
    def metrics_variables(self) -> list[keras.Variable]:
        # On JAX, a step can change only what is listed here.
        return self._inherited().metrics_variables + state_of(self).made_variables()

    def reset_metrics(self) -> None:
        self._inherited().reset_metrics()
        for tracker in state_of(self).trackers():
            tracker.reset_state()

    def get_metrics_result(self) -> dict[str, Any]:
        read, step = self._inherited().get_metrics_result, state_of(self).update_step
        return step.results(read) if step else read()

    def _get_metrics_result_or_logs(self, logs: Any) -> Any:
        """Keras's hook for an epoch's logs. Leaves out those of updates that never ran in it."""
        logs, step = self._inherited()._get_metrics_result_or_logs(logs), state_of(self).update_step
        idle = step.idle_keys() if step else ()
        return {key: value for key, value in logs.items() if key not in idle} if idle else logs

    # Building and saving

    if keras.config.backend() == "jax":

        @property
        def non_trainable_variables(self) -> list[keras.Variable]:
            """Adds the states of stateful RNNs, which Keras's steps would otherwise drop."""
            listed = self._inherited().non_trainable_variables
            known = set(map(id, listed))
            return listed + [state for state in recurrent_states(self) if id(state) not in known]

    if keras.config.backend() == "torch":

        def make_train_function(self: Any, force: bool = False) -> Any:
            is_new = force or self.train_function is None
            result = self._inherited().make_train_function(force)
            if is_new and self.jit_compile:
                self.train_function = backend.in_one_graph(self, self.train_function)
            return result

    def get_compile_config(self) -> dict[str, Any]:
        config = self._inherited().get_compile_config()
        if state_of(self).jit_compile == "auto" and "jit_compile" in (config or {}):
            return {**config, "jit_compile": "auto"}  # So that loading changes no engine.
        return config

    def compile_from_config(self: Any, config: dict[str, Any]) -> None:
        is_custom = is_overridden(self, "compile_from_config", below=CustomFitModel)
        if is_custom or is_overridden(self, "compile"):
            self._inherited().compile_from_config(config)
            return
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_variables)

    def get_build_config(self) -> dict[str, Any] | None:
        config = self._inherited().get_build_config()
        if has_group(self) and not isinstance(self, keras.Sequential | keras.Function):
            return {**(config or {}), _LAYER_BUILDS: layer_build_configs(self)}
        return config

    def build_from_config(self, config: dict[str, Any]) -> None:
        kept = {key: value for key, value in config.items() if key != _LAYER_BUILDS}
        if kept:
            self._inherited().build_from_config(kept)
        if _LAYER_BUILDS in config:
            build_layers_from_config(self, config[_LAYER_BUILDS])

    @filter_traceback
    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras's hook for building before `fit`. It knows only of the compiled loss."""
        if iterator is not None and self._builds_from(iterator):
            return
        if iterator is None and has_group(self) and not is_overridden(self, "train_step"):
            state_of(self).updates().build(data_batch)
            if not state_of(self).updates().planner.has_compiled_loss:
                return
        with compiled.watching(self, Shard(data_batch), []):  # The batch may lack some labels.
            self._inherited()._symbolic_build(iterator, data_batch)

    @filter_traceback
    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """The same on JAX, in the versions of Keras that skip the hook for a built model."""
        if data_batch is not None or not self._builds_from(iterator):
            self._inherited()._maybe_symbolic_build(iterator, data_batch)

    # Helpers

    def _builds_from(self, iterator: Any) -> bool:
        """On TensorFlow, the first trace builds."""
        if builds := has_group(self) and keras.config.backend() != "tensorflow":
            runner_class.build_before_fit(state_of(self), iterator)
        return builds

    def _inherited(self) -> Any:
        return super()

    def _adapted(self, name: str) -> Callable[..., Any]:
        method = getattr(self._inherited(), name)
        return with_adapted_callbacks(method) if has_group(self) else method

    def _runs_updates(self: Any, name: str) -> bool:
        if not has_group(self) or is_overridden(self, name, below=CustomFitModel):
            return state_of(self).replaces_step
        # A step that drives the optimizers itself is bound by no rule on variables or losses.
        drives_itself = name == "test_step" and is_overridden(self, "train_step")
        return not drives_itself or any(update.loss for update in self.optimizer.updates.values())

    def _testing(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        mixin = state_of(self)
        with mixin.testing(keeps_state=mixin.is_training):
            return method(*args, **kwargs)


def _open_call(model: Any, name: str, given: dict[str, Any], cleanup: contextlib.ExitStack) -> Call:
    if not model.compiled:
        raise ValueError(f"You must call `compile()` before `{name}()`.")
    return Call(state_of(model), Arguments(**default_arguments() | given), cleanup)


@functools.cache
def default_arguments() -> dict[str, Any]:
    """Returns those of `fit_custom`, by name."""
    _, *parameters = inspect.signature(CustomFitModel.fit_custom).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters}
