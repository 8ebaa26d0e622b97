"""Checking a validation set against the model, before training and without reading the set."""

from typing import Any

import numpy as np

from kerasloop.backend import backend
from kerasloop.data.block import BatchSpec, Block
from kerasloop.data.resumable import ResumableFeed
from kerasloop.data.structure import describe, is_tuple, leaf_count
from kerasloop.mixin_state import MixinState
from kerasloop.updates.group import has_group
from kerasloop.utils.introspection import is_overridden


def check_set(mixin: MixinState, feed: ResumableFeed, trained: BatchSpec, engine: str) -> None:
    """Tries the test step on zeros, if the set's batches are unlike those of training."""
    specs = [] if feed.buffer.preprocessor else feed.source.possible_specs(trained)
    blocks = [feed.buffer.transformed(Block.of_zeros(spec)) for spec in specs]
    if not blocks or any(_is_like(b.spec, trained) or b.spec in mixin.checked for b in blocks):
        return
    # The trace that validates is made when it is due, as in `fit`.
    with mixin.trying(), mixin.testing(keeps_state=True):
        runner = backend().make_runner(mixin, "test_step", engine, feed.source)

        def error_on(block: Block) -> Exception | None:
            try:
                runner.build(block)
                runner.dry_run(block)
            except Exception as error:
                return error
            mixin.checked.add(block.spec)
            return None

        if runner.runs_python:
            if is_overridden(mixin.model, "test_step"):
                return  # It may keep what it sees.
            # Without a trace, the zeros themselves may be what the model refuses.
            steps_differ = has_group(mixin.model) and mixin.updates().planner.differ
            if not steps_differ and (not trained.stacks or error_on(Block.of_zeros(trained))):
                return
        errors = []
        for block in blocks:
            if (error := error_on(block)) is None:
                return
            errors.append(error)
    raise ValueError(
        f"The model cannot take {feed.source.name}, whose batches are {_text(specs[0])}. Those of "
        f"the training data are {_text(trained)}.\n{errors[0]}"
    ) from errors[0]


def _is_like(spec: BatchSpec, trained: BatchSpec) -> bool:
    """The number of rows does not count, nor the size of a dtype, nor a lack of sample weights."""
    forms = [_form(spec), _form(trained)]
    return forms[0] == forms[1] or (len(forms[0]) == 2 and forms[0] == forms[1][:2])


def _form(spec: BatchSpec) -> list[Any]:
    """Returns a description of each part of a batch."""
    leaves = [
        (len(shape), shape[1:], getattr(dtype, "kind", dtype))
        for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)
    ]
    parts = spec.structure[2] if is_tuple(spec.structure) else [spec.structure]
    return [(part, [leaves.pop(0) for _ in range(leaf_count(part))]) for part in parts]


def _text(spec: BatchSpec) -> str:
    kinds = (
        "string" if dtype == np.dtype(object) else getattr(dtype, "name", "composite")
        for dtype in spec.dtypes
    )
    leaves = (f"{kind}{list(shape)}" for kind, shape in zip(kinds, spec.shapes, strict=True))
    return describe(spec.structure, leaves)
