"""The order of an HSTU sequence's tokens, and the encoding of their places. Nothing here waits for the device."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recbench.data import SequenceBatch, SequenceSchema
from recbench.kernels import JaggedMask, PaddedMask
from recbench.kernels.jagged import enumerate_jagged

_MAX_POSITIONS = 8192
_MAX_AGE_BUCKET = 2048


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


Sequences = SequenceBatch | PaddedSequences


def most_tokens(schema: SequenceSchema) -> int:
    """In one sequence."""
    return max(1, schema.max_items * schema.tokens_per_item + len(schema.context))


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
        self._batch, self._candidates, self._context, self._per_item = batch, schema.candidates, context, per_item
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
        self._item_offsets = offsets
        if not self._items_alone:
            self._item_offsets, self._after_context = _offsets(batch.item_counts), (self.places - context).clamp(min=0)
            self._items = self._item_offsets[self._sequence] + self._after_context // per_item

    def history_ends(self) -> Tensor:
        """[tokens]: the index of its sequence's first target."""
        return (self._lengths - self.mask.targets)[self._sequence]

    def ages(self, timestamps: Tensor) -> Tensor:
        """[tokens]: the time from its item to its sequence's last."""
        times = F.pad(timestamps, (0, 1))  # A sequence without items points just outside the batch's.
        own = timestamps if self._items_alone else times[self._items]
        return times[self._item_offsets[self._sequence + 1] - 1] - own

    def arrange(self, rows: Tensor) -> Tensor:
        """The tokens, from the rows of the batch's items, then its actions, then each contextual feature."""
        if self._items_alone:
            return rows
        sequences, item_count = len(self._lengths), self._item_count(rows)
        contextual = self._per_item * item_count + self.places * sequences + self._sequence
        of_items = self._items + self._after_context % self._per_item * item_count
        return distinct_rows(rows, torch.where(self.places < self._context, contextual, of_items))

    def outputs(self, tokens: Tensor) -> Tensor:
        """Those that predictions are made from: the candidates' items, or without candidates all items."""
        batch = self._batch
        if not self._candidates:
            if self._items_alone:
                return tokens
            return distinct_rows(tokens, self._last_item_tokens(batch.item_counts, self._item_count(tokens)))
        if isinstance(batch, SequenceBatch):
            total = int(batch.host_candidate_counts.sum())
            return distinct_rows(tokens, self._last_item_tokens(batch.candidate_counts, total))
        assert batch.labels is not None
        # The candidates may have more padding than the tokens.
        return tokens.index_select(0, self._last_item_tokens(batch.candidate_counts, len(batch.labels)) % len(tokens))

    def _item_count(self, tokens: Tensor) -> int:
        return (len(tokens) - self._context * len(self._lengths)) // self._per_item

    def _last_item_tokens(self, counts: Tensor, total: int) -> Tensor:
        sequence, place = enumerate_jagged(counts, total)
        return (self.mask.offsets[1:] - counts * self._per_item)[sequence] + place * self._per_item


class PositionEncoding(nn.Module):
    """All targets share one position, so that a candidate's score does not depend on its place in the list."""

    def __init__(self, width: int, max_tokens: int, timed: bool) -> None:
        super().__init__()
        self.positions = _learned_rows(min(max_tokens + 1, _MAX_POSITIONS), width)
        self.ages = _learned_rows(_MAX_AGE_BUCKET + 1, width) if timed else None

    def forward(self, x: Tensor, layout: TokenLayout, timestamps: Tensor | None) -> Tensor:
        x = x * x.shape[1] ** 0.5
        history_ends = layout.history_ends()
        position = torch.minimum(layout.places, history_ends)
        if self.ages is not None:
            assert timestamps is not None
            is_context = layout.places < layout.mask.context
            position = torch.where(is_context, layout.places, history_ends - position + layout.mask.context)
            age = layout.ages(timestamps).clamp(min=0).masked_fill(is_context, 0)
            x = x + self.ages.index_select(0, (age / 60).sqrt().long().clamp(max=_MAX_AGE_BUCKET)).to(x.dtype)
        return x + self.positions.index_select(0, position.clamp(max=len(self.positions) - 1)).to(x.dtype)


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
