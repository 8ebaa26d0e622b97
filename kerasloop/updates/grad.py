"""`grad`, the gradient of a function by its input, for losses that contain one."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from kerasloop import backend
from kerasloop.utils.checks import error_message


def grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that gives the gradient of `function`'s sum by its first argument.

    The gradient can be differentiated in turn on every backend, by an update or by another `grad`.
    It also works in validation, where PyTorch records no gradients. Layers that the function calls
    move their seeds and statistics once, as in a plain call.

    Args:
        function: A function, layer or model. Its first argument is a float tensor, or a list,
            tuple or dict of them. All that it returns is summed. A variable in the place of a
            tensor counts wherever the function reads it, also through its layer.

    Returns:
        A function of the same arguments, whose result is nested and shaped like the first. An
        input that the sum does not depend on gets zeros.

    Example:

    ```python
    slope = kerasloop.grad(lambda x: x**3)
    slope(2.0), kerasloop.grad(slope)(1.0)  # 12 and 6.
    ```
    """
    if not callable(function):
        raise TypeError(error_message("function", "a function, a layer or a model", function))

    def gradient(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        def total(leaves: list[Any]) -> Any:
            results = tree.flatten(function(tree.pack_sequence_as(x, leaves), *args, **kwargs))
            return sum(map(ops.sum, results[1:]), ops.sum(results[0]))

        inputs = list(map(_float_tensor, tree.flatten(x)))
        return tree.pack_sequence_as(x, backend.input_gradients(total, inputs))

    return gradient


def _float_tensor(value: Any) -> Any:
    is_ready = ops.is_tensor(value) or isinstance(value, keras.Variable)
    tensor = value if is_ready else ops.convert_to_tensor(value)
    if not keras.backend.is_float_dtype(tensor.dtype):
        raise TypeError(
            "`kerasloop.grad` differentiates by the first argument, which must hold floats. "
            f"Received a tensor of {ops.dtype(tensor)}."
        )
    return tensor
