"""The order of an HSTU sequence's tokens, and the encoding of their places. Nothing here waits for the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recbench.data import SequenceBatch, SequenceSchema
from recbench.kernels import JaggedMask, PaddedMask
from recbench.kernels.jagged import enumerate_jagged, joined
from recbench.kernels.layer import Term

_MAX_POSITIONS = 8192
MAX_AGE_BUCKET = 2048


@dataclass(frozen=True)
class PaddedSequences:
    """What the tasks read of a `SequenceBatch`, with zeros after its items and labels. Only the device knows where."""

    item_counts: Tensor
    candidate_counts: Tensor
    timestamps: Tensor | None
    labels: Tensor | None = None
    """For ranking."""
    item_ids: Tensor | None = None
    """For retrieval. Like their rows, they are the items, then the pool, then zeros."""
    pool: int = 0
    """How many ids that has."""
    action_bits: Tensor | None = None
    distinct: None = None
    """How many ids are distinct varies from batch to batch, so a padded one keeps its repeats."""


Sequences = SequenceBatch | PaddedSequences


def most_tokens(schema: SequenceSchema) -> int:
    """In one sequence."""
    return max(1, schema.max_items * schema.tokens_per_item + len(schema.context))


class Lifted(NamedTuple):
    """What an input MLP gave, for a batch's items or its sequences."""

    rows: Tensor
    """[rows, width]"""
    indices: Tensor | None = None
    """Which row is each one's, unless each has its own."""


def distinct_indices(batch: Sequences, groups: int) -> list[Tensor | None]:
    """For each group of features: which of its rows is each item's, unless each has its own."""
    return [None] * groups if batch.distinct is None else [*batch.distinct.long()]


def item_count(batch: Sequences, rows: Tensor) -> int:
    """With any padding, given the rows of the feature `item`."""
    return len(rows) if batch.distinct is None else batch.distinct.shape[1]


def candidate_places(batch: Sequences, ends: Tensor, total: int, stride: int = 1) -> Tensor:
    """Where each candidate starts among `total` places, if the sequences have those `ends` and an item `stride`."""
    if isinstance(batch, SequenceBatch):
        return _last_places(ends, batch.candidate_counts, int(batch.host_candidate_counts.sum()), stride)
    assert batch.labels is not None
    # The candidates may have more padding than the items.
    return _last_places(ends, batch.candidate_counts, len(batch.labels), stride) % total


def _last_places(ends: Tensor, counts: Tensor, total: int, stride: int) -> Tensor:
    sequence, place = enumerate_jagged(counts, total)
    return (ends - counts * stride)[sequence] + place * stride


class TokenLayout:
    """Each sequence is its contextual tokens, then item₁, action₁, item₂, action₂, and so on.

    Padding is laid out as more items of the last sequence, which its mask leaves out. What not every model needs is
    worked out on demand, as a small model's step is bound by its launches.
    """

    def __init__(
        self, batch: Sequences, items: int, schema: SequenceSchema, window: int | None, target_group: int, timed: bool
    ) -> None:
        """`items` includes any padding. If `timed`, the mask has the items' times."""
        context, per_item = len(schema.context), schema.tokens_per_item
        self._batch, self._item_count, self._context, self._per_item = batch, items, context, per_item
        self._items_alone = per_item == 1 and not context
        self._lengths = batch.item_counts if self._items_alone else batch.item_counts * per_item + context
        tokens = items * per_item + context * len(self._lengths)
        offsets, targets = _offsets(self._lengths), batch.candidate_counts * per_item
        rules: dict[str, Any] = {"context": 0 if schema.causal_context else context, "window": window}
        rules |= {"target_group": target_group, "seconds": batch.timestamps if timed else None}
        self.mask: JaggedMask
        if isinstance(batch, PaddedSequences):
            self.mask = PaddedMask(offsets, targets, tokens=tokens, longest=most_tokens(schema), **rules)
        else:
            lengths, host_targets = batch.host_item_counts * per_item + context, batch.host_candidate_counts * per_item
            self.mask = JaggedMask(offsets, targets, lengths.tolist(), host_targets=host_targets.tolist(), **rules)
        self._sequence, self.places = enumerate_jagged(self._lengths, tokens)
        """[tokens]: each one's index within its sequence."""
        self._item_offsets, self._order = offsets, None
        if not self._items_alone:
            self._item_offsets, after_context = _offsets(batch.item_counts), (self.places - context).clamp(min=0)
            self._items = self._item_offsets[self._sequence] + after_context // per_item
            contextual = per_item * items + self.places * len(self._lengths) + self._sequence
            self._order = torch.where(self.places < context, contextual, self._items + after_context % per_item * items)

    def history_ends(self) -> Tensor:
        """[tokens]: the index of its sequence's first target."""
        return (self._lengths - self.mask.targets)[self._sequence]

    def times(self, timestamps: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens]: the time of its item, and that of its sequence's last."""
        times = F.pad(timestamps, (0, 1))  # A sequence without items points just outside the batch's.
        own = timestamps if self._items_alone else times[self._items]
        return own, times[self._item_offsets[self._sequence + 1] - 1]

    def term(self, parts: list[Lifted], scale: float) -> Term:
        """From the part of the items, that of the actions, and the contextual features'. The last may be left out."""
        indices, first = [], 0
        for rows, own in parts:
            if own is None:
                indices.append(torch.arange(first, first + len(rows), device=rows.device))
            else:
                indices.append(first + own if indices else own)
            first = first + len(rows)
        listed = joined(indices)
        if self._order is not None:
            listed = F.pad(listed, (0, len(self._order) - len(listed)), value=-1)[self._order]
        return Term(joined([part.rows for part in parts]), listed, scale)

    def candidates(self) -> Tensor:
        """The tokens of their items."""
        return candidate_places(self._batch, self.mask.offsets[1:], len(self.places), self._per_item)

    def of_candidates(self, tokens: Tensor) -> Tensor:
        repeats = isinstance(self._batch, PaddedSequences)
        return tokens.index_select(0, self.candidates()) if repeats else distinct_rows(tokens, self.candidates())

    def of_items(self, tokens: Tensor) -> Tensor:
        if self._items_alone:
            return tokens
        places = _last_places(self.mask.offsets[1:], self._batch.item_counts, self._item_count, self._per_item)
        return distinct_rows(tokens, places)


class PositionEncoding(nn.Module):
    """All targets share one position, so that a candidate's score does not depend on its place in the list."""

    def __init__(self, width: int, max_tokens: int, timed: bool, last_age: int = MAX_AGE_BUCKET) -> None:
        super().__init__()
        self.positions = _learned_rows(min(max_tokens + 1, _MAX_POSITIONS), width)
        self.ages = _learned_rows(last_age + 1, width) if timed else None

    def forward(self, layout: TokenLayout, timestamps: Tensor | None) -> list[Term]:
        if self.ages is None:
            return [self.position(torch.minimum(layout.places, layout.history_ends()))]
        assert timestamps is not None
        (own, last), context = layout.times(timestamps), layout.mask.context
        age = self.age((last - own).masked_fill(layout.places < context, 0))
        return [age, self.position_from_the_end(layout, context)]

    def position(self, places: Tensor) -> Term:
        return Term(self.positions, places.clamp(max=len(self.positions) - 1))

    def position_from_the_end(self, layout: TokenLayout, context: int) -> Term:
        """The contextual tokens have the first positions. Then come the targets, and the history backwards."""
        before_targets = (layout.history_ends() - layout.places).clamp(min=0)
        return self.position(torch.where(layout.places < context, layout.places, before_targets + context))

    def age(self, seconds: Tensor) -> Term:
        assert self.ages is not None
        return Term(self.ages, (seconds.clamp(min=0) / 60).sqrt().long().clamp(max=len(self.ages) - 1))


def distinct_rows(x: Tensor, indices: Tensor) -> Tensor:
    """`index_select` for indices that never repeat, so that its gradient needs no atomic additions."""
    return _DistinctRows.apply(x, indices)


class _DistinctRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.shape = x.shape
        return x.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.new_zeros(ctx.shape).index_copy_(0, ctx.saved_tensors[0], gradient), None


def _offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def _learned_rows(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, width).uniform_(-(rows**-0.5), rows**-0.5))
