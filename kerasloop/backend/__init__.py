"""What a step needs of its backend beyond `keras.ops`, chosen as `keras.backend` is.

`base.py` describes each function. A backend's module replaces those that it does otherwise.
"""

import keras

from kerasloop.backend.base import *

if keras.config.backend() == "tensorflow":
    from kerasloop.backend.tensorflow import *
elif keras.config.backend() == "jax":
    from kerasloop.backend.jax import *
elif keras.config.backend() == "torch":
    from kerasloop.backend.torch import *
