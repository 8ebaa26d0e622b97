"""The JAX backend. `protocol.Backend` says what each of these names does."""

from ..shared.defaults import (
    copies,
    edit_error,
    extension_spec,
    extra_state,
    extra_variables,
    from_components,
    generator_variables,
    lifting_variables,
    losses_of,
    probing,
    random_state,
    replica_count,
    restore_extra_state,
    row_count,
    training_mode,
)
from ..shared.preprocessing import EagerPreprocessor as make_preprocessor
from .building import build_before_fit, build_by_calling, outside_step
from .control import repeat, when
from .ops import (
    apply,
    current_trace,
    gradients,
    input_gradients,
    is_eager,
    is_tracing,
    squared_norms,
)
from .placement import make_cluster
from .runner import JaxRunner as make_runner
from .state import call_step, snapshot
from .tensors import composite_dtype, is_composite, sparse_tensor, to_components

IS_STATELESS = True
KEEPS_FLOAT64 = False
