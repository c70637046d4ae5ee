"""The rows that tables hand a model, kept in the tensors that their lookups wrote."""

from collections.abc import ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor, KeyedTensor


class Block(NamedTuple):
    """One tensor of a lookup's result: a feature's rows, or the bags of several side by side."""

    features: tuple[str, ...]
    widths: tuple[int, ...]
    values: Tensor

    def parts(self) -> Sequence[Tensor]:
        # Splitting a single part would cost a copy in the backward pass.
        return self.values.split(list(self.widths), dim=1) if len(self.features) > 1 else [self.values]


class Embeddings(Mapping[str, Tensor]):
    """Looked-up rows by feature: [ids, dim] for sequences, [samples, dim] for bags.

    They are awaited on first use, so that whatever a model computes before that overlaps their exchange.
    """

    def __init__(self, pending: list[Any], blanks: KeyedJaggedTensor | None = None) -> None:
        self._pending, self._blanks = pending, blanks
        # Not cached properties, whose lock torch.compile cannot trace.
        self._blocks: list[Block] | None = None
        self._rows: dict[str, Tensor] | None = None

    @classmethod
    def of(cls, blocks: list[Block]) -> Self:
        """Of rows that have arrived."""
        embeddings = cls([])
        embeddings._blocks = blocks
        return embeddings

    def blocks(self) -> list[Block]:
        """A column-wise table may have a slice in each of several."""
        if self._blocks is None:
            blanks = {} if self._blanks is None else self._blanks.to_dict()
            self._blocks = []
            for block in (each for lookup in self._pending for each in blocks_of(lookup.wait())):
                if (is_blank := blanks.get(block.features[0])) is not None:
                    block = block._replace(values=block.values.masked_fill(is_blank.values().bool()[:, None], 0))
                self._blocks.append(block)
        return self._blocks

    def __getitem__(self, feature: str) -> Tensor:
        return self._by_feature()[feature]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_feature())

    def __len__(self) -> int:
        return len(self._by_feature())

    # Mapping's own views cannot be compiled by torch 2.11.
    def keys(self) -> KeysView[str]:
        return self._by_feature().keys()

    def values(self) -> ValuesView[Tensor]:
        return self._by_feature().values()

    def items(self) -> ItemsView[str, Tensor]:
        return self._by_feature().items()

    def _by_feature(self) -> dict[str, Tensor]:
        if self._rows is None:
            slices: dict[str, list[Tensor]] = {}
            for block in self.blocks():
                for name, part in zip(block.features, block.parts(), strict=True):
                    slices.setdefault(name, []).append(part)
            self._rows = {name: parts[0] if len(parts) == 1 else torch.cat(parts, 1) for name, parts in slices.items()}
        return self._rows


def side_by_side(embeddings: Mapping[str, Tensor], features: Sequence[str]) -> list[Tensor]:
    """The fewest tensors that, joined, are those features' columns. A block that has some in that order stays whole."""
    blocks = embeddings.blocks() if isinstance(embeddings, Embeddings) else []
    looked_up = [name for block in blocks for name in block.features]
    whole = {block.features[0]: block for block in blocks if all(looked_up.count(each) == 1 for each in block.features)}
    columns, at = [], 0
    while at < len(features):
        block = whole.get(features[at])
        if block is not None and tuple(features[at : at + len(block.features)]) == block.features:
            columns.append(block.values)
            at += len(block.features)
        else:
            columns.append(embeddings[features[at]])
            at += 1
    return columns


def blocks_of(result: Any) -> list[Block]:
    if isinstance(result, KeyedTensor):
        return [Block(tuple(result.keys()), tuple(result.length_per_key()), result.values())]
    rows = {name: part if isinstance(part, Tensor) else part.values() for name, part in result.items()}
    return [Block((name,), (values.shape[1],), values) for name, values in rows.items()]
