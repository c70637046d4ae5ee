"""The order of an HSTU sequence's tokens, and the encoding of their places. Nothing here waits for the device."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recbench.data import SequenceBatch, SequenceSchema
from recbench.kernels import JaggedMask

_MAX_POSITIONS = 8192
_MAX_AGE_BUCKET = 2048


class TokenLayout:
    """Each sequence is its contextual tokens, then item₁, action₁, item₂, action₂, and so on.

    What not every model needs is worked out on demand, as a small model's step is bound by its launches.
    """

    def __init__(self, batch: SequenceBatch, schema: SequenceSchema, window: int | None, target_group: int) -> None:
        context, per_item = len(schema.context), schema.tokens_per_item
        self._batch, self._candidates, self._context, self._per_item = batch, schema.candidates, context, per_item
        self._items_alone = per_item == 1 and not context
        host_lengths = batch.host_item_counts * per_item + context
        self._lengths = batch.item_counts if self._items_alone else batch.item_counts * per_item + context
        targets, host_targets = batch.candidate_counts * per_item, (batch.host_candidate_counts * per_item).tolist()
        offsets = _offsets(self._lengths)
        seeing = 0 if schema.causal_context else context
        self.mask = JaggedMask(offsets, targets, host_lengths.tolist(), seeing, window, target_group, host_targets)
        self._sequence, self.places = _enumerate_jagged(offsets, self._lengths, int(host_lengths.sum()))
        """[tokens]: each one's index within its sequence."""

    @cached_property
    def history_ends(self) -> Tensor:
        """[tokens]: the index of its sequence's first target."""
        return (self._lengths - self.mask.targets)[self._sequence]

    @cached_property
    def items(self) -> Tensor:
        """[tokens]: the batch's index of its item."""
        return self._item_offsets[self._sequence] + self._after_context // self._per_item

    @property
    def last_items(self) -> Tensor:
        """[tokens]: the same of its sequence's last item."""
        return self._item_offsets[self._sequence + 1] - 1

    def arrange(self, rows: Tensor) -> Tensor:
        """The tokens, from the rows of the batch's items, then its actions, then each contextual feature."""
        if self._items_alone:
            return rows
        item_count = int(self._batch.host_item_counts.sum())
        contextual = self._per_item * item_count + self.places * len(self._lengths) + self._sequence
        of_items = self.items + self._after_context % self._per_item * item_count
        return distinct_rows(rows, torch.where(self.places < self._context, contextual, of_items))

    def outputs(self, tokens: Tensor) -> Tensor:
        """Those that predictions are made from: the candidates' items, or without candidates all items."""
        batch = self._batch
        if self._candidates:
            kept, host_kept = batch.candidate_counts, batch.host_candidate_counts
        elif self._items_alone:
            return tokens
        else:
            kept, host_kept = batch.item_counts, batch.host_item_counts
        sequence, place = _enumerate_jagged(_offsets(kept), kept, int(host_kept.sum()))
        return distinct_rows(tokens, (self.mask.offsets[1:] - kept * self._per_item)[sequence] + place * self._per_item)

    @cached_property
    def _after_context(self) -> Tensor:
        return (self.places - self._context).clamp(min=0)

    @cached_property
    def _item_offsets(self) -> Tensor:
        return _offsets(self._batch.item_counts)


class PositionEncoding(nn.Module):
    """All targets share one position, so that a candidate's score does not depend on its place in the list."""

    def __init__(self, width: int, max_tokens: int, timed: bool) -> None:
        super().__init__()
        self.positions = _learned_rows(min(max_tokens + 1, _MAX_POSITIONS), width)
        self.ages = _learned_rows(_MAX_AGE_BUCKET + 1, width) if timed else None

    def forward(self, x: Tensor, layout: TokenLayout, timestamps: Tensor | None) -> Tensor:
        x = x * x.shape[1] ** 0.5
        position = torch.minimum(layout.places, layout.history_ends)
        if self.ages is not None:
            assert timestamps is not None
            is_context = layout.places < layout.mask.context
            position = torch.where(is_context, layout.places, layout.history_ends - position + layout.mask.context)
            times = F.pad(timestamps, (0, 1))  # A sequence without items points just outside the batch's.
            age = (times[layout.last_items] - times[layout.items]).clamp(min=0).masked_fill(is_context, 0)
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


def _enumerate_jagged(offsets: Tensor, lengths: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For each of `total` elements, its sequence and its index within it."""
    sequence = torch.repeat_interleave(lengths, output_size=total)
    return sequence, torch.arange(total, device=lengths.device) - offsets[sequence]


def _learned_rows(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, width).uniform_(-(rows**-0.5), rows**-0.5))
