"""The runners, which make the steps of a block. Only that of Keras's backend is imported."""

import keras

from kerasloop.runners.base import Runner

runner_class: type[Runner] = Runner
if keras.config.backend() == "tensorflow":
    from kerasloop.runners.tensorflow import TensorFlowRunner

    runner_class = TensorFlowRunner
elif keras.config.backend() == "jax":
    from kerasloop.runners.jax import JaxRunner

    runner_class = JaxRunner
elif keras.config.backend() == "torch":
    from kerasloop.runners.torch import TorchRunner

    runner_class = TorchRunner
