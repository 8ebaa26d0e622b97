"""The blocks of a `Zip`: joining those of its members, and preprocessing each member's part."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kerasloop.data.block import BatchSpec, Block, BlockSlice
from kerasloop.data.buffer import Preprocessor
from kerasloop.data.source import Source
from kerasloop.data.structure import dict_structure


def joined(
    parts: Mapping[str, BlockSlice], first: int, count: int, most_batches: int, leaders: Any
) -> Block:
    """Returns a block of up to `count` dicts. Its columns are views of those of the parts."""
    ordered = [parts[key] for key in sorted(parts)]
    specs = [part.block.spec for part in ordered]
    spec = BatchSpec(
        dict_structure({key: part.block.spec.structure for key, part in parts.items()}),
        tuple(shape for one in specs for shape in one.shapes),
        tuple(dtype for one in specs for dtype in one.dtypes),
        most_batches,
        leaders,
    )
    columns = [c[at : at + spec.capacity] for block, at, _ in ordered for c in block.columns]
    return Block(spec, columns, min(count, spec.capacity), first)


def _split(block: Block) -> dict[str, Block]:
    """Returns the members' blocks that `joined` made this one of."""
    keys = block.spec.structure[1]
    parts = dict(zip(keys, block.children(), strict=True))
    return {key: parts[key] for key in keys.as_written}


@dataclasses.dataclass
class _ZipPreprocessor:
    """A `Preprocessor` that applies one to the batch of each member."""

    _by_member: dict[str, Preprocessor]

    @property
    def is_random(self) -> bool:
        return any(preprocessor.is_random for preprocessor in self._by_member.values())

    def __call__(self, raw: Block, start: int, stop: int) -> Block:
        parts = {}
        for key, part in _split(raw).items():
            block = self._by_member[key](part, start, stop)
            parts[key], stop = BlockSlice(block, 0, block.size), start + block.size
        return joined(
            parts, raw.first + start, stop - start, raw.spec.most_batches, raw.spec.leaders
        )


def preprocessor_for(source: Source, preprocessor: Preprocessor) -> Preprocessor:
    members = source.members.items()
    by_member = {key: preprocessor_for(member.source, preprocessor) for key, member in members}
    return _ZipPreprocessor(by_member) if by_member else preprocessor
