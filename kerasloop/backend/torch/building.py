"""Making a model's variables before its first step."""

from collections.abc import Callable
from typing import Any

import keras

from kerasloop.backend.shared import building
from kerasloop.backend.torch.state import extra_variables, generator_variables
from kerasloop.mixin_state import MixinState
from kerasloop.updates.variables import preserved
from kerasloop.utils.scopes import Scope


def build_by_calling(model: keras.Model, function: Callable, batch: Any) -> None:
    # The scope holds back only what is assigned to Keras's variables.
    with preserved([*generator_variables(model), *extra_variables(model).values()]), Scope():
        function(batch)


def build_before_fit(mixin: MixinState, iterator: Any) -> bool:
    building.build_from_iterator(mixin, iterator)
    return True
