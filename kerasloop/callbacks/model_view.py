"""A model as a callback should see it, with some attributes replaced."""

from collections.abc import Callable
from typing import Any

import keras


class ModelView:
    """Reads each given attribute from its function, and leaves all else to the model."""

    def __init__(self, model: keras.Model, **getters: Callable[[], Any]) -> None:
        vars(self).update(_viewed=model, _getters=getters)

    def __getattr__(self, name: str) -> Any:
        return self._getters[name]() if name in self._getters else getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._viewed(*args, **kwargs)
