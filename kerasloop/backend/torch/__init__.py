"""The PyTorch backend. `protocol.Backend` says what each of these names does."""

from ..shared.defaults import (
    call_step,
    copies,
    edit_error,
    extension_spec,
    from_components,
    lifting_variables,
    outside_step,
    random_state,
    replica_count,
    row_count,
)
from ..shared.preprocessing import EagerPreprocessor as make_preprocessor
from .building import build_before_fit, build_by_calling
from .ops import apply, gradients, input_gradients, is_eager, repeat, when
from .runner import TorchRunner as make_runner
from .runner import make_cluster, training_mode
from .state import extra_state, extra_variables, generator_variables, restore_extra_state, snapshot
from .tensors import composite_dtype, is_composite, sparse_tensor, to_components

IS_STATELESS = False
KEEPS_FLOAT64 = False
